// For a build without cuDNN.
#include "device/cuda/cudnn_plan.hpp"

namespace troupe::detail {

std::size_t cudnn_version() { return 0; }

std::shared_ptr<const CudnnPlan> CudnnPlan::make(CudnnHandle& /*handle*/,
                                                 const CudnnProblem& /*problem*/) {
  return nullptr;
}

std::shared_ptr<const CudnnPlan> CudnnPlan::make(CudnnHandle& /*handle*/,
                                                 const op::Convolve& /*convolve*/,
                                                 std::span<const View> /*views*/) {
  return nullptr;
}

}  // namespace troupe::detail
