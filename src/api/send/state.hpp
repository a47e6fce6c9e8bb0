// What stands behind the public handles.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include <troupe/collectives.hpp>
#include <troupe/tensor.hpp>
#include <troupe/worker.hpp>

#include "actors/shared/shared_state.hpp"
#include "api/send/local_sends.hpp"
#include "api/send/wrapped_memory.hpp"
#include "core/operand.hpp"

namespace troupe::detail {

/// The part of a runtime that callers read and change without asking a worker.
class RuntimeState {
 public:
  explicit RuntimeState(Options options);

  /// Throws if the runtime has been destroyed, or this is a forked child.
  void check_running(const char* name) const;
  /// Advances `generator`, or the worker's own, by `counters`. Returns its state before that.
  Generator take_counters(int worker, Generator* generator, std::uint64_t counters);
  std::atomic<bool>& peer_access(int from, int to) {
    return peer_access_[(static_cast<std::size_t>(from) * shared.worker_count()) + to];
  }
  bool can_access_peer(int from, int to) const;

  SharedState shared;
  LocalSends local_sends{shared.options()};
  WrappedMemory wrapped;
  const ForkMark fork_mark;
  std::atomic<bool> stopped{false};
  std::atomic<int> streams{1};
  std::atomic<int> blas_handles{1};
  std::atomic<bool> peer_kernels{false};
  alignas(128) std::atomic<BufferId> next_buffer{1};

  /// A draw takes its counters at the call, so that it needs no round trip to the worker.
  std::mutex generators_mutex;
  std::vector<Generator> generators;
  /// Called as the runtime is destroyed, while it still takes commands, if they are alive then.
  std::vector<std::weak_ptr<const std::function<void()>>> before_end;
  std::mutex before_end_mutex;
  /// Held while the number of streams changes.
  std::mutex reserve_mutex;

 private:
  std::vector<std::atomic<bool>> peer_access_;
};

using RuntimePtr = std::shared_ptr<RuntimeState>;

/// A storage's elements in e4m3, and what they are to be multiplied by.
struct Narrowed {
  Tensor values;
  double scale;
};

/// See api/ops/float8_copy.hpp.
struct Float8Copy;

/// Users' handles are the only references to this. Commands name it by its id.
struct Storage {
  Storage(RuntimePtr runtime, const BufferSpec& spec) : runtime(std::move(runtime)), spec(spec) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() {
    if (runtime->fork_mark.in_child()) {
      // A thread that the child lacks may hold the lock.
      std::ignore = wrapped.release();
    } else if (named.load(std::memory_order_relaxed)) {
      runtime->shared.inbox(spec.worker).drop(spec.id);
    }
  }

  void note_named() const {
    // Many threads may be reading this tensor, and a store would take its cache line from them.
    if (!named.load(std::memory_order_relaxed)) named.store(true, std::memory_order_relaxed);
  }

  RuntimePtr runtime;
  BufferSpec spec;
  /// A command has named it, so its worker may know of it.
  mutable std::atomic<bool> named{false};
  /// Wrapped memory that other GPUs may be unable to address, even with peer access. `wrap` sets
  /// this before it hands out the tensor.
  mutable bool closed_to_peers = false;
  /// Null unless the memory is wrapped. It is set as early.
  mutable std::unique_ptr<WrappedMemory::Range> wrapped;
  /// If this is set, the storage itself holds nothing. See api/ops/narrowed.hpp.
  mutable std::unique_ptr<const Narrowed> narrowed;
  /// Set before anything reads the storage, which nothing writes after that.
  mutable std::weak_ptr<const Float8Copy> float8_copy;
  /// How many tapes have saved a part of it. While any has, each write raises the version.
  mutable std::atomic<int> watchers{0};
  mutable std::atomic<std::uint32_t> version{0};
  /// The `TraceMark` of the latest call that has differentiated its values.
  mutable std::atomic<std::uint64_t> trace{0};
  /// The ops that make it are being held back by some thread, so it has no values yet.
  mutable std::atomic<bool> is_held{false};
  /// Another library has had its address, and may write it unseen.
  mutable std::atomic<bool> was_lent{false};
  /// See `TrainedTensors::add_copy`. 0 if it is none.
  mutable std::atomic<std::uint64_t> copied_from_trainer{0};
  /// See `offer_as_scratch`.
  mutable std::atomic<bool> is_scratch{false};
  /// troupe has chosen the order of its axes. See api/ops/channel_order.hpp.
  mutable std::atomic<bool> is_reordered{false};
};

struct TensorState {
  /// Null if this is a `GroupTensor`.
  const Storage* storage;
  DType type;
  Layout layout;
  /// For a view, the tensor that holds the storage. Null for that one itself.
  std::shared_ptr<const TensorState> base;
  /// Views inherit it. A tape takes the views of one storage under different aliases for different
  /// tensors, as an input and its `stop_gradient` are.
  std::uint64_t alias = 0;
  /// Views inherit these too. The `TraceMark` of the call that made the alias.
  std::uint64_t trace = 0;
  /// If ops may not write through it, why not, and what to do instead.
  const char* read_only = nullptr;

  int worker() const { return storage->spec.worker; }
};

/// The way into and out of the handles' private parts.
struct Handles {
  /// Throws if the tensor is undefined.
  static const TensorState& of_any(const Tensor& tensor, const char* name = "Tensor") {
    if (!tensor.state_) throw_undefined(name);
    return *tensor.state_;
  }
  /// It also throws for one on a group. So whatever has no rule for those refuses them.
  static const TensorState& of(const Tensor& tensor, const char* name = "Tensor") {
    if (of_any(tensor, name).storage == nullptr) throw_on_group(name, tensor);
    return *tensor.state_;
  }
  static bool is_on_group(const Tensor& tensor) {
    return tensor.state_ && tensor.state_->storage == nullptr;
  }
  /// Throws if the handle has been moved from.
  static const RuntimePtr& of(const Worker& worker);
  static const GroupState& of(const Group& group) { return group.state(); }
  /// A contiguous tensor with a storage of its own.
  static Tensor tensor(const RuntimePtr& runtime, const BufferSpec& spec, DType type,
                       const Shape& shape);
  static Tensor tensor(std::shared_ptr<const TensorState> state) {
    return Tensor(std::move(state));
  }
  static Tensor view(const Tensor& tensor, const Layout& layout);
  /// The same view, under an alias that is new.
  static Tensor alias(const Tensor& tensor, std::uint64_t trace);
  /// The same view, with another `TensorState::read_only`.
  static Tensor protect(const Tensor& tensor, const char* read_only);
  /// The state that holds the tensor's storage, and that all its views refer to.
  static const std::shared_ptr<const TensorState>& whole(const Tensor& tensor) {
    return of_any(tensor).base ? tensor.state_->base : tensor.state_;
  }
  /// How many handles refer to the tensor's storage, or for one on a group, to itself.
  static std::int64_t count_of(const Tensor& tensor) {
    return whole(tensor).use_count() + (tensor.state_->base ? tensor.state_.use_count() - 1 : 0);
  }
  static Worker worker(RuntimePtr runtime, int index) { return {std::move(runtime), index}; }
  /// As `Worker::upload`, but it keeps the array and makes no copy.
  static Tensor upload(const Worker& worker, const std::shared_ptr<const HostArray>& array) {
    return worker.send_upload(array->bytes().data(), array->shape().count(), array, array->shape(),
                              array->dtype());
  }

  [[noreturn]] static void throw_undefined(const char* name);
  [[noreturn]] static void throw_on_group(const char* name, const Tensor& tensor);
};

inline const Layout& layout_of(const Tensor& tensor) { return Handles::of(tensor).layout; }

/// Another layout over the same storage.
inline Tensor view_of(const Tensor& tensor, const Layout& layout) {
  return Handles::view(tensor, layout);
}

class ModelWatch;
class Observer;
class Recorder;

/// The calling thread's guards.
struct ThreadChoices {
  int stream = 0;
  int blas_handle = 0;
  int worker = 0;
  Recorder* recorder = nullptr;
  /// The tape, from the start of a traced call to the end of its backward pass.
  Observer* observer = nullptr;
  /// Public ops go on that tape. It is false inside one, and in the backward pass.
  bool is_tracing = false;
  /// The `TraceMark` of the forward pass that it is in, or 0.
  std::uint64_t trace = 0;
  /// Set during a trainer's step.
  ModelWatch* model = nullptr;
  /// As in `Command`.
  bool is_private = false;
};
ThreadChoices& thread_choices();

}  // namespace troupe::detail
