// One shape of attention, as cuDNN has planned it.
#pragma once

#include <memory>
#include <vector>

#include "device/cuda/stream.hpp"

namespace troupe::detail {

/// Whether this build has it.
bool has_cudnn();

/// Made at its first use, which takes a tenth of a second.
using CudnnHandle = std::shared_ptr<void>;

struct CudnnProblem {
  double scale;
  bool causal;
  /// Those of an `op::Attention`, or of an `op::AttentionGrad`, with no lengths.
  std::vector<View> views;
};

class CudnnPlan {
 public:
  /// Null if cuDNN has no kernel for it that repeats exactly and fits the workspace.
  static std::shared_ptr<const CudnnPlan> make(CudnnHandle& handle, const CudnnProblem& problem,
                                               std::size_t most_workspace);

  CudnnPlan() = default;
  CudnnPlan(const CudnnPlan&) = delete;
  CudnnPlan& operator=(const CudnnPlan&) = delete;
  virtual ~CudnnPlan() = default;

  virtual std::size_t workspace_bytes() const = 0;
  virtual void run(const CudnnHandle& handle, cudaStream_t stream, std::span<const View> views,
                   std::byte* workspace) const = 0;
};

}  // namespace troupe::detail
