// Runs the portable kernels on a GPU.
#include "kernels/cuda/gpu.cuh"
#include "kernels/portable/portable.hpp"

namespace troupe::detail::kernels {

void launch_portable(Queue& queue, const PortableOp& op, std::span<const View> views, Flag* flag) {
  Gpu gpu{queue};
  std::visit([&](const auto& kind) { run(gpu, kind, views, flag); }, op);
}

}  // namespace troupe::detail::kernels
