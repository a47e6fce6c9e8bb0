// One shape of attention or convolution, as cuDNN has planned it.
#pragma once

#include <memory>
#include <vector>

#include "device/cuda/stream.hpp"

namespace troupe::detail {

/// That of the library that is loaded, as cuDNN counts: 9.18.1 is 91801. 0 in a build without it.
std::size_t cudnn_version();
/// Its attention needs sm_80. On sm_120 it has given wrong results before 9.18.1.
constexpr bool cudnn_suits(int compute_major, std::size_t version) {
  return version != 0 && compute_major >= 8 && (compute_major < 12 || version >= 91'801);
}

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
  /// Null if cuDNN has no kernel for it that repeats exactly.
  static std::shared_ptr<const CudnnPlan> make(CudnnHandle& handle, const CudnnProblem& problem);
  static std::shared_ptr<const CudnnPlan> make(CudnnHandle& handle, const op::Convolve& convolve,
                                               std::span<const View> views);

  CudnnPlan() = default;
  CudnnPlan(const CudnnPlan&) = delete;
  CudnnPlan& operator=(const CudnnPlan&) = delete;
  virtual ~CudnnPlan() = default;

  virtual std::size_t workspace_bytes() const = 0;
  virtual void run(const CudnnHandle& handle, cudaStream_t stream, std::span<const View> views,
                   std::byte* workspace) const = 0;
};

}  // namespace troupe::detail
