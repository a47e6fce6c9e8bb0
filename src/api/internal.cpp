// Each is a few lines on top of `Call`.
#include "api/internal.hpp"

#include <troupe/ops/views.hpp>

#include "actors/commands/tasks.hpp"
#include "actors/shared/worker_health.hpp"
#include "api/groups/group.hpp"
#include "api/programs/program_state.hpp"

namespace troupe::detail {

void latch_failure(const Tensor& latch, const Tensors& tensors) {
  std::vector<OpTensor> operands{latch};
  operands.insert(operands.end(), tensors.begin(), tensors.end());
  Call("step", {&latch}).run(op::LatchFailure{}, operands);
}

StepScalars decide_step(const StepTallies& tallies, const StepInputs& inputs) {
  const auto& [steps, skipped, norm, sums] = tallies;
  const Call call("step", {&steps});
  const Tensor counts = call.make({}, DType::boolean), scalars = call.make({3}, DType::f32);
  call.run(op::DecideStep{static_cast<float>(inputs.clip_norm), inputs.beta1, inputs.beta2},
           {counts, scalars, steps, skipped, norm, sums, steps, skipped, norm, sums, inputs.norm,
            inputs.latch, inputs.rate, inputs.loss_and_items});
  return {counts, select(scalars, 0, 0), select(scalars, 0, 1), select(scalars, 0, 2)};
}

void sum_gradients(const Group& group, const Tensors& tensors) {
  send_collective(
      Handles::of(group),
      {.name = "all_reduce", .kind = Collective::Kind::all_reduce, .keeps_outputs = false},
      tensors);
}

void scatter_gradients(const Group& group, const Tensors& tensors, const Tensors& out) {
  send_collective(
      Handles::of(group),
      {.name = "reduce_scatter", .kind = Collective::Kind::reduce_scatter, .keeps_outputs = false},
      tensors, out);
}

void gather_weights(const Group& group, const Tensors& tensors, const Tensors& out) {
  send_collective(
      Handles::of(group),
      {.name = "all_gather", .kind = Collective::Kind::all_gather, .keeps_outputs = false}, tensors,
      out);
}

bool is_recording() { return thread_choices().recorder != nullptr; }
void draw_in_step_with_workers() {
  if (Recorder* recorder = thread_choices().recorder) recorder->draws_follow_workers = true;
}
std::size_t op_count(const Program& program) { return ProgramState::op_count(program); }

PrivateFailures::PrivateFailures() : previous_(std::exchange(thread_choices().is_private, true)) {}
PrivateFailures::~PrivateFailures() { thread_choices().is_private = previous_; }

SignalPtr download_all(const std::vector<std::pair<Tensor, void*>>& places,
                       const std::shared_ptr<void>& owner) {
  SignalPtr signal = Handles::of(places.at(0).first)
                         .storage->runtime->shared.make_signal(static_cast<int>(places.size()));
  for (const auto& [tensor, address] : places) {
    Call("download", {&tensor})
        .send(make_download(static_cast<std::byte*>(address), owner, Signal::part_of(signal)),
              reading(tensor));
  }
  return signal;
}

void peek(const Tensor& scalar, std::function<void(std::int64_t)> use) {
  const PrivateFailures quiet;
  const auto value = std::make_shared<std::int64_t>();
  const SignalPtr signal = download_all({{scalar, value.get()}}, value);
  signal->then([signal, value, use = std::move(use)] {
    if (!signal->failure()) use(*value);
  });
}

void leave_workers_cores(const Worker& worker) {
  SharedState& shared = Handles::of(worker)->shared;
  if (!shared.spin().cores_to_spare) return;
  leave_cores([&](int core) {
    for (int each = 0; each < shared.platform().workers; ++each) {
      if (shared.health(each).core() == core) return true;
    }
    return false;
  });
}

bool is_in_forked_child(const Worker& worker) { return Handles::of(worker)->fork_mark.in_child(); }

}  // namespace troupe::detail
