// Everything that is fixed when a runtime starts.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <troupe/core/bootstrap.hpp>
#include <troupe/core/device.hpp>
#include <troupe/core/error.hpp>

namespace troupe {

/// Back-pressure, per worker. A sender blocks while the inbox is full, and the worker stops taking
/// from it while too much is in flight. One command larger than a byte limit passes alone.
struct Limits {
  std::size_t inbox_commands = 2048;
  /// Host memory that queued uploads and downloads hold.
  std::size_t inbox_bytes = std::size_t{256} << 20;
  /// Launched and not finished, per stream. Fused ops count as one, and so does a graph.
  std::size_t flight_commands = 256;
  /// Memory that only unfinished work still holds: transfer staging and dropped tensors.
  std::size_t flight_bytes = std::size_t{256} << 20;
  /// Device memory for tensors, cached ones included. An op that needs more fails as out of memory.
  std::size_t memory_bytes = SIZE_MAX;
};

/// A worker's source of device memory, in place of troupe's pool. It is made, used and destroyed on
/// that worker's thread, with the GPU current. `stream` is a `cudaStream_t`, or null on the host.
class Allocator {
 public:
  virtual ~Allocator() = default;
  /// Memory aligned to 256 bytes that `stream` may use from now on, or null if there is none left.
  virtual void* allocate(std::size_t bytes, void* stream) = 0;
  /// Called only once all work on the memory has ended.
  virtual void deallocate(void* data, std::size_t bytes, void* stream) noexcept = 0;
};

struct MemoryPressure {
  int worker = 0;
  std::size_t requested = 0;
  std::size_t in_use = 0;
  /// True if an allocation failed, false if it is about to pass `Worker::set_soft_limit`.
  bool out_of_memory = false;
};

/// When a GPU's fused ops on large tensors get a kernel of their own, which runs at memory speed.
/// The results are the same either way. A recorded program waits for its kernels that also reduce
/// rows or columns, and has none of those with `never`.
enum class Compilation : std::uint8_t {
  background,  ///< On another thread. Meanwhile, a general kernel runs them.
  at_once,     ///< The worker waits for it, for a good part of a second.
  never,
};

/// The host back end's checking mode. An op fails, with both ops' names, if it races with another,
/// or touches memory that is freed or was never written.
struct Checking {
  /// Decides which ready stream goes next, and which fall behind.
  std::uint64_t seed = 0;
  /// Pairs of simulated GPUs, of which the first cannot reach the second's memory.
  std::vector<std::pair<int, int>> unreachable{};
};

enum class DeviceCall : std::uint8_t { allocate, launch, event, collective };

enum class Fault : std::uint8_t {
  none,
  fail,    ///< This call fails. For an allocation, there is no memory.
  sticky,  ///< This call and all of the worker's later ones fail, as after an illegal access.
  stall,   ///< The call's stream stands still until the runtime ends. It needs the watchdog.
};

struct Options {
  /// In this process. 0 means one per GPU; on the host two, or one in a job of several processes.
  /// Workers go round-robin over the GPUs.
  int workers = 0;
  Backend backend = Backend::automatic;
  /// CUDA ordinals of the GPUs to use. Empty means all that are visible, or in a job, this
  /// process's share of them.
  std::vector<int> gpus{};
  /// Gives each of the workers on a GPU an equal number of SMs of its own.
  bool split_sms = false;
  /// The host back end arranges its workers as this many GPUs, to rehearse a larger machine.
  int simulated_gpus = 1;
  /// False behaves as if no worker could reach another's memory: copies go through the host.
  bool peer_access = true;
  /// Lets f32 products round their inputs to TF32, unless a product says otherwise.
  bool tf32 = false;
  /// False returns every dropped buffer to the device's pool at once.
  bool cache_buffers = true;
  /// False launches every op by itself, also in recorded programs.
  bool fuse = true;
  Compilation compile = Compilation::background;
  /// False uses no graphs: not for recorded programs, and not for products that repeat.
  bool graphs = true;
  /// Times cuBLASLt's algorithms for each new kind of product that it does, and keeps the
  /// fastest. That holds up the worker, and the rounding may differ from one start to the next.
  bool tune_products = false;
  Limits limits{};

  /// Joins the other processes through MPI, if they were started by `mpirun` or `srun`, or if the
  /// program has initialised MPI. All must then make their runtimes in the same order.
  bool mpi = true;
  /// If set, joins them through this instead.
  std::shared_ptr<Bootstrap> bootstrap{};
  /// How long a collective, a `receive`, the start and the end wait for the other side.
  std::chrono::duration<double> peer_timeout = std::chrono::minutes(5);
  /// A worker fails if one of its streams, or its thread, makes no progress for this long. Progress
  /// is seen every 32 ops, or after each if this is under a minute. 0 turns it off.
  std::chrono::duration<double> watchdog = std::chrono::minutes(10);
  /// Called once for a worker that fails, on the thread of the callbacks. See `Worker::failure`.
  std::function<void(int worker, const Error&)> on_worker_failure{};

  /// Turns the checking mode on, and chooses the host back end.
  std::optional<Checking> check{};
  /// For tests. It is asked before each of a worker's calls to its device, on that worker's thread.
  std::function<Fault(int worker, DeviceCall)> inject_fault{};
  /// A file that gets a trace of every op, for Perfetto. By default, what TROUPE_TRACE names.
  std::string trace{};

  /// Called once for each worker.
  std::function<std::unique_ptr<Allocator>(int worker)> make_allocator{};
  /// A chance to drop tensors before the allocation is tried once more. It runs on the worker's
  /// thread, where a call that would send or wait throws. The worker stands still while it runs.
  std::function<void(const MemoryPressure&)> on_memory_pressure{};
  /// Gets each failure that no `get()` or `synchronize()` throws, at the latest when the runtime
  /// and its futures are gone. It never runs on a worker's thread. The default prints to stderr.
  std::function<void(const Error&)> on_unobserved_error{};

  /// False keeps a recorded program's collectives between its graphs, where they are slower.
  bool collectives_in_graphs = true;
  /// False leaves every attention and convolution to troupe's own kernels, which take no time to
  /// plan. Its convolutions are far slower.
  bool cudnn = true;
  /// Passes of the compiler that recorded programs do without, by the names in docs/compiler.md.
  std::vector<std::string> skipped_passes{};
  /// False leaves small collectives to NCCL too, also among one process's GPUs that NVLink joins.
  bool peer_collectives = true;
};

}  // namespace troupe
