// Convolutions through cuDNN, and attention for the shapes on which its kernels are the fastest.
#pragma once

#include <vector>

#include "core/lru_cache.hpp"
#include "device/cuda/branches.hpp"
#include "device/cuda/cudnn_plan.hpp"
#include "device/cudnn_attention.hpp"

namespace troupe::detail {

/// Whether it takes an op depends on the op alone, and never on the plans that it has.
class Cudnn {
 public:
  Cudnn(bool is_wanted, bool has_hopper_kernels)
      : is_on_(is_wanted), has_hopper_kernels_(has_hopper_kernels) {}

  bool try_forward(CudaQueue& queue, const op::Attention& attention, std::span<const View> views);
  /// `workspace` may be null.
  bool try_backward(CudaQueue& queue, const op::AttentionGrad& grad, std::span<const View> views,
                    const View* workspace);

  bool try_convolve(CudaQueue& queue, const op::Convolve& convolve, std::span<const View> views);

 private:
  static constexpr std::size_t max_plans = 1024;

  bool suits(const op::AttentionMask& mask, bool plans_any_length,
             const op::ViewsOf<op::Attention>& forward, std::span<const View> views) const;
  /// Null if cuDNN has none.
  std::shared_ptr<const CudnnPlan> plan_for(const CudnnProblem& problem);
  std::shared_ptr<const CudnnPlan> plan_for(const op::Convolve& convolve,
                                            std::span<const View> views);
  bool try_run(CudaQueue& queue, const CudnnProblem& whole, const CudnnCalls& share,
               const View* lent);

  bool is_on_, has_hopper_kernels_;
  CudnnHandle handle_;
  Branches branches_;
  LruCache<std::vector<Index>, std::shared_ptr<const CudnnPlan>> plans_{max_plans};
};

}  // namespace troupe::detail
