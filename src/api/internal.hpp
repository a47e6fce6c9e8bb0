// What training and serving need of the runtime beyond its public API.
#pragma once

#include <troupe/collectives.hpp>
#include <troupe/program.hpp>
#include <troupe/stream.hpp>

namespace troupe::detail {

/// Sets the f32 scalar `latch` to 1 if work that the tensors depend on turns out to have failed on
/// the device, as with a bad index. Otherwise it leaves it alone. The host does not wait for that
/// work, and `latch` fails with it as any output would.
void latch_failure(const Tensor& latch, const Tensors& tensors);

/// A function for `Worker::launch` that fails as `cause` did. It keeps only the code and the text,
/// since the caller may still be using the exception.
std::function<void(LaunchContext&)> failing_with(const std::exception_ptr& cause);

/// See `op::DecideStep`, which has them in this order.
struct StepTallies {
  Tensor steps, skipped_steps, gradient_norm, loss_sums;
};
struct StepInputs {
  Tensor norm, latch, rate, header;
  double clip_norm = 0;
};
struct StepScalars {
  Tensor counts, factor, number;
};
StepScalars decide_step(const StepTallies& tallies, const StepInputs& inputs);

/// An all-reduce of tensors that nobody needs if it fails, so it keeps no copy of them.
void sum_gradients(const Group& group, const Tensors& tensors);
/// A reduce-scatter and an all-gather, which keep no copy of `out` either. In a recording, one that
/// `floats` moves to where the gradients are complete, or to where the weights are first used.
void scatter_gradients(const Group& group, const Tensors& tensors, const Tensors& out,
                       bool floats = false);
void gather_weights(const Group& group, const Tensors& tensors, const Tensors& out,
                    bool floats = false);

/// Zero, as an i64 scalar. If the boolean `fails` is true, it fails on the device instead, as with
/// a bad index. Its error starts with `why`, which must be a literal.
Tensor zero_unless(const Tensor& fails, const char* why);

bool is_recording();
/// The thread records a program that will run with no further call of its function.
bool is_freezing();
/// Calls it once this thread's ops so far have been sent: at once, or after a held call, or if they
/// are frozen, never.
void when_sent(std::function<void()> function);

/// A view that ops refuse to write. Their error says that the output is `what`, a literal.
Tensor read_only(const Tensor& tensor, const char* what);
/// A program may keep temporaries in the tensor's storage until it overwrites that, since nobody
/// needs the old values even if it fails.
void offer_as_scratch(const Tensor& tensor);
/// Whether their ranges in one storage meet.
bool is_same_memory(const Tensor& a, const Tensor& b);
/// Whether this process holds none of its elements.
bool is_empty_here(const Tensor& tensor);
/// Whether any other handle refers to its storage.
bool is_shared(const Tensor& tensor);
/// Counts the writes that are sent to a tensor's storage.
class WriteCount {
 public:
  explicit WriteCount(Tensor tensor);
  WriteCount(WriteCount&& other) noexcept = default;
  WriteCount& operator=(WriteCount&&) = delete;
  ~WriteCount();

  /// Since `reset`.
  bool has_grown() const;
  /// Another library has had the memory's address.
  bool may_miss_some() const;
  void reset();

 private:
  Tensor tensor_;
  std::uint32_t version_ = 0;
};

/// For a call that reads several tensors one after another, and needs them as they were at one
/// time.
class Snapshot {
 public:
  void add(const Tensor& tensor) {
    for (const Tensor& part : tensor.parts()) counts_.emplace_back(part);
  }
  /// Throws if another thread has written one since it was added.
  void require_unchanged(const std::string& who) const;

 private:
  std::vector<WriteCount> counts_;
};

/// While it lives, `synchronize` will not report the failures of what this thread sends.
class PrivateFailures {
 public:
  PrivateFailures();
  PrivateFailures(const PrivateFailures&) = delete;
  PrivateFailures& operator=(const PrivateFailures&) = delete;
  ~PrivateFailures();

 private:
  bool previous_;
};

/// Downloads each contiguous tensor to its address, which `owner` keeps alive. For `make_future`.
std::shared_ptr<Signal> download_all(const std::vector<std::pair<Tensor, void*>>& places,
                                     const std::shared_ptr<void>& owner);

/// A download of a few i64 whose failure counts as seen only if `get` throws it. Unlike a future,
/// it may be awaited while the thread records.
class Glance {
 public:
  using Values = std::vector<std::int64_t>;
  /// Unless it fails, `use` gets the values, as a callback.
  Glance(const Tensor& values, std::function<void(const Values&)> use);

  bool ready() const;
  const Values& get() const;

 private:
  std::shared_ptr<Values> values_;
  std::shared_ptr<Signal> signal_;
};

/// The runtime calls it as it is destroyed, if it is still alive then. It may send, but not throw.
void call_before_end(const Worker& worker,
                     const std::shared_ptr<const std::function<void()>>& function);

/// Moves the calling thread, if a worker of this one's runtime last spun on its core.
void leave_workers_cores(const Worker& worker);

/// The worker's runtime was made before a `fork`, and this is the child. No thread from then exists
/// here, so whatever would wait for one must be leaked.
bool is_in_forked_child(const Worker& worker);

}  // namespace troupe::detail
