// Plain descriptions of back ends, devices, their memory and their time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace troupe {

enum class Backend : std::uint8_t {
  automatic,  ///< CUDA if there is a GPU, the host if not.
  cuda,
  host,
};

/// "auto", "cuda" or "host".
std::string_view to_string(Backend backend);

/// What a GPU is and can do. The host back end fills in `name`, `sm_count` (its cores),
/// `global_memory` and the booleans, and leaves the rest at zero.
struct DeviceProperties {
  std::string name{};
  int compute_major = 0;
  int compute_minor = 0;
  int sm_count = 0;
  int clock_khz = 0;
  int warp_size = 0;
  int max_threads_per_block = 0;
  int registers_per_block = 0;
  std::size_t shared_memory_per_block = 0;
  std::size_t global_memory = 0;
  std::size_t constant_memory = 0;
  std::size_t max_pitch = 0;
  std::size_t max_texture_1d = 0;
  std::size_t max_texture_1d_linear = 0;
  std::size_t texture_alignment = 0;
  int pci_domain = 0;
  int pci_bus = 0;
  int pci_device = 0;
  int compute_mode = 0;  ///< A `cudaComputeMode`.
  bool integrated = false;
  bool can_map_host_memory = false;
  bool copies_overlap_compute = false;
  bool kernels_time_out = false;
};

/// In bytes.
struct MemoryInfo {
  std::size_t free = 0;    ///< On the whole device, as its driver sees it.
  std::size_t total = 0;   ///< Likewise.
  std::size_t in_use = 0;  ///< Held by this worker's live tensors, pinned ones aside.
  std::size_t cached = 0;  ///< Dropped, and kept by this worker for its next tensors.
  std::size_t pinned = 0;  ///< Pinned host memory that this worker holds, in use or cached.
  /// The most that `in_use` has been, since the start or `Worker::reset_peak_memory`.
  std::size_t peak = 0;
  /// Likewise for what a GPU's kernels and libraries work in. It is not part of the other figures.
  std::size_t peak_scratch = 0;
};

/// Device time spent in the ops of one name.
struct OpTime {
  std::string name;
  std::uint64_t calls = 0;
  double seconds = 0;
};

}  // namespace troupe
