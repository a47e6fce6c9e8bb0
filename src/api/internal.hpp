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

/// See `op::DecideStep`, which has them in this order.
struct StepTallies {
  Tensor steps, skipped_steps, gradient_norm, loss_sums;
};
struct StepInputs {
  Tensor norm, latch, rate, loss_and_items;
  double clip_norm = 0, beta1 = 0, beta2 = 0;
};
struct StepScalars {
  Tensor counts, factor, size, second_scale;
};
StepScalars decide_step(const StepTallies& tallies, const StepInputs& inputs);

/// An all-reduce of tensors that nobody needs if it fails, so it keeps no copy of them.
void sum_gradients(const Group& group, const Tensors& tensors);
/// A reduce-scatter and an all-gather, which keep no copy of `out` either.
void scatter_gradients(const Group& group, const Tensors& tensors, const Tensors& out);
void gather_weights(const Group& group, const Tensors& tensors, const Tensors& out);

bool is_recording();
/// For the program that this thread is recording: its draws from a `Generator` of the user's take
/// their counters from their worker's generator. So whatever restores that one repeats them too.
void draw_in_step_with_workers();
/// As it was recorded.
std::size_t op_count(const Program& program);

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
/// Calls `use` with the i64 scalar, as a callback, unless it has failed. That does not count as
/// seeing the failure.
void peek(const Tensor& scalar, std::function<void(std::int64_t)> use);

/// Moves the calling thread, if a worker of this one's runtime last spun on its core.
void leave_workers_cores(const Worker& worker);

/// The worker's runtime was made before a `fork`, and this is the child. No thread from then exists
/// here, so whatever would wait for one must be leaked.
bool is_in_forked_child(const Worker& worker);

}  // namespace troupe::detail
