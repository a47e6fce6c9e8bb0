// For a build without cuDNN.
#include "device/cuda/cudnn_plan.hpp"

namespace troupe::detail {

bool has_cudnn() { return false; }

std::shared_ptr<const CudnnPlan> CudnnPlan::make(CudnnHandle& /*handle*/,
                                                 const CudnnProblem& /*problem*/,
                                                 std::size_t /*most_workspace*/) {
  return nullptr;
}

}  // namespace troupe::detail
