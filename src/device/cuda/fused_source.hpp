// A run of fused ops as CUDA source, and that source as machine code. Neither needs a GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/compiled_job.hpp"
#include "kernels/map_plan.hpp"

namespace troupe::detail {

/// What decides a kernel's code. Sizes, addresses and constants are its arguments.
struct KernelForm {
  /// Empty if such a kernel cannot take these ops.
  static std::optional<KernelForm> of(const op::Fused& fused, const kernels::FusedPlan& plan);

  /// Equal for forms that have the same source, and much quicker to make.
  std::string key() const;
  /// It defines the kernel `fused`.
  std::string source() const;
  kernels::CompiledJob job() const;

  const op::Fused& fused;
  const kernels::FusedPlan& plan;
  /// Elements in a pack.
  int width;
  std::array<kernels::Reach, op::Fused::max_places> reaches;
};

/// Whether NVRTC gives the same bits as the compiler that built the other kernels, on a GPU of this
/// architecture, such as 90.
bool can_compile(int architecture);
/// Returns a cubin. It takes a good part of a second.
std::vector<char> compile_kernel(const std::string& source, int architecture);

}  // namespace troupe::detail
