// What the compiler knows of the runtime and its devices.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace troupe::detail {

struct CompileOptions {
  /// False leaves every op as it is.
  bool fuse = true;
  /// As `Options::skipped_passes`.
  std::vector<std::string> skipped{};
  /// The devices can run an `op::Region`.
  bool has_regions = true;
  bool is_on_gpu = false, has_cudnn = false, has_hopper_kernels = false;
  /// The program runs with no further call of its function, so no other shapes follow.
  bool is_frozen = true;
  int sm_count = 1;
  /// What one worker may use.
  std::size_t memory_bytes = SIZE_MAX;
};

}  // namespace troupe::detail
