// Choosing a back end, and what it knows before any worker starts.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/collective_order.hpp"
#include "device/device.hpp"

namespace troupe::detail {

struct Gpu {
  /// CUDA's number for it, or the simulated GPU's.
  int ordinal = 0;
  DeviceProperties properties{};
  /// The same in every process that sees it.
  std::string identity{};
  /// Whether it can address each GPU's memory, its own included.
  std::vector<bool> reaches{};
  std::shared_ptr<CollectiveOrder> order{};
};

/// The job's processes on this machine.
struct Neighbours {
  int count = 1;
  /// There are other processes, here or elsewhere.
  bool in_job = false;
};

struct Platform {
  Backend backend = Backend::host;
  /// Why this back end was chosen.
  std::string reason{};
  int workers = 0;
  /// Off, no GPU is given access to another's memory. NCCL still uses the links, for its own
  /// buffers.
  bool peer_access = true;
  /// Only those that have a worker.
  std::vector<Gpu> gpus{};
  Neighbours neighbours{};
  /// Set in the checking mode.
  std::shared_ptr<Checker> checker{};

  Owner owner_of(int worker) const { return {worker, worker % static_cast<int>(gpus.size())}; }
  /// For each GPU, whether this one may use its memory.
  std::vector<bool> usable_from(int gpu) const;
  /// Binds the calling thread to the worker's device.
  std::unique_ptr<Device> open(int worker, const Options& options) const;
};

/// Throws if the options are invalid, or ask for what this machine or build lacks. Unless they name
/// the GPUs, it takes the ordinals in `share`, or all if that is empty.
Platform choose_platform(const Options& options, Neighbours neighbours = {},
                         std::span<const int> share = {});

/// The identities of the GPUs that the options name, or else of all visible ones, by ordinal.
std::vector<std::string> identify_candidate_gpus(const Options& options);

// Each back end provides these. In a host-only build, the CUDA ones find no GPU.

struct GpuCount {
  int usable = 0;
  std::string why_none{};
  /// The machine has a driver, but it does not work with this build.
  bool is_misconfigured = false;
};
GpuCount count_cuda_gpus();
std::string identify_cuda_gpu(int ordinal);
std::vector<Gpu> describe_cuda_gpus(const std::vector<int>& ordinals);
/// Turns peer access on. A link that fails a test copy is taken out of `reaches`, with a warning.
void connect_cuda_gpus(std::vector<Gpu>& gpus);
std::unique_ptr<Device> open_cuda_device(const Platform& platform, Owner owner,
                                         const Options& options);
/// Whether kernels can be compiled for this GPU at run time, and whether it can use cuDNN.
bool can_compile_for(const DeviceProperties& gpu);
bool has_cudnn_for(const DeviceProperties& gpu);
bool has_hopper_kernels_for(const DeviceProperties& gpu);
/// These four are for any thread. The streams are of other code, on the GPU with this ordinal.
std::shared_ptr<const DeviceEvent> record_on_foreign_stream(int ordinal, void* stream);
void make_foreign_stream_wait(int ordinal, void* stream, const DeviceEvent& event);
bool is_reachable_from_gpu(int ordinal, const void* data, Memory memory);
/// Whether peer access covers this device memory. Another library's pool or virtual mapping is
/// closed to other GPUs unless that library opens it.
bool is_open_to_peers(int ordinal, const void* data);

std::vector<Gpu> describe_host_gpus(int count);
std::unique_ptr<Device> open_host_device(const Platform& platform, Owner owner,
                                         const Options& options);

}  // namespace troupe::detail
