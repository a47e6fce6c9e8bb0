// Each is a few lines on top of `Call`.
#include "api/internal.hpp"

#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>

#include "actors/commands/tasks.hpp"
#include "actors/shared/worker_health.hpp"
#include "api/groups/group.hpp"
#include "api/programs/program_state.hpp"
#include "core/threads.hpp"

namespace troupe::detail {

void latch_failure(const Tensor& latch, const Tensors& tensors) {
  std::vector<OpTensor> operands{latch};
  operands.insert(operands.end(), tensors.begin(), tensors.end());
  Call("step", {&latch}).run(op::LatchFailure{}, operands);
}

std::function<void(LaunchContext&)> failing_with(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (...) {
    const Error error = current_error("", ErrorCode::user_function);
    return [code = error.code(), text = std::string(error.what())](LaunchContext& /*context*/) {
      throw Error(code, text);
    };
  }
}

StepScalars decide_step(const StepTallies& tallies, const StepInputs& inputs) {
  const auto& [steps, skipped, norm, sums] = tallies;
  const Call call("step", {&steps});
  const Tensor counts = call.make({}, DType::boolean), scalars = call.make({2}, DType::f32);
  call.run(op::DecideStep{static_cast<float>(inputs.clip_norm)},
           {counts, scalars, steps, skipped, norm, sums, steps, skipped, norm, sums, inputs.norm,
            inputs.latch, inputs.rate, inputs.header});
  return {counts, select(scalars, 0, 0), select(scalars, 0, 1)};
}

void sum_gradients(const Group& group, const Tensors& tensors) {
  send_collective(
      Handles::of(group),
      {.name = "all_reduce", .kind = Collective::Kind::all_reduce, .keeps_outputs = false},
      tensors);
}

void scatter_gradients(const Group& group, const Tensors& tensors, const Tensors& out,
                       bool floats) {
  send_collective(
      Handles::of(group),
      {.name = "reduce_scatter",
       .kind = Collective::Kind::reduce_scatter,
       .keeps_outputs = false,
       .timing = floats ? Collective::Timing::as_early_as_possible : Collective::Timing::fixed},
      tensors, out);
}

void gather_weights(const Group& group, const Tensors& tensors, const Tensors& out, bool floats) {
  send_collective(
      Handles::of(group),
      {.name = "all_gather",
       .kind = Collective::Kind::all_gather,
       .keeps_outputs = false,
       .timing = floats ? Collective::Timing::as_late_as_possible : Collective::Timing::fixed},
      tensors, out);
}

Tensor zero_unless(const Tensor& fails, const char* why) {
  if (fails.is_on_group())
    return map_parts(fails, [why](const Tensor& part) { return zero_unless(part, why); });
  const Call call(why, {&fails});
  const Tensor zero = call.make({1, 1}, DType::i64);
  call.run(op::GatherRows{},
           {zero, fails.worker().zeros({1, 1}, DType::i64), reshape(cast(fails, DType::i64), {1})},
           /*index_limit=*/1);
  return reshape(zero, {});
}

bool is_recording() { return thread_choices().recorder != nullptr; }
bool is_freezing() { return is_recording() && !thread_choices().recorder->holds(); }

void when_sent(std::function<void()> function) {
  if (!is_recording()) return function();
  if (!is_freezing()) thread_choices().recorder->when_sent.push_back(std::move(function));
}

Tensor read_only(const Tensor& tensor, const char* what) {
  return map_parts(tensor, [what](const Tensor& part) { return Handles::protect(part, what); });
}
void offer_as_scratch(const Tensor& tensor) { Handles::of(tensor).storage->is_scratch = true; }

bool is_same_memory(const Tensor& a, const Tensor& b) {
  return std::ranges::any_of(parts_of(a), [&](const Tensor& own) {
    return std::ranges::any_of(parts_of(b), std::bind_front(may_overlap, own));
  });
}
bool is_empty_here(const Tensor& tensor) {
  return std::ranges::all_of(parts_of(tensor), [](const Tensor& own) { return own.count() == 0; });
}
bool is_shared(const Tensor& tensor) { return Handles::count_of(tensor) > 1; }

WriteCount::WriteCount(Tensor tensor) : tensor_(std::move(tensor)) {
  ++Handles::of(tensor_).storage->watchers;
  reset();
}
// NOLINTNEXTLINE(bugprone-exception-escape): the tensor is defined.
WriteCount::~WriteCount() {
  if (tensor_.defined()) --Handles::of(tensor_).storage->watchers;
}
bool WriteCount::has_grown() const { return Handles::of(tensor_).storage->version != version_; }
bool WriteCount::may_miss_some() const { return Handles::of(tensor_).storage->was_lent; }
void WriteCount::reset() { version_ = Handles::of(tensor_).storage->version; }

void Snapshot::require_unchanged(const std::string& who) const {
  if (std::ranges::none_of(counts_, &WriteCount::has_grown)) return;
  throw Error(
      ErrorCode::invalid_argument,
      who +
          ": another thread has written the tensors meanwhile, so they would mix old and new "
          "values; call it between that thread's steps, or pass clones that it has made");
}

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

Glance::Glance(const Tensor& values, std::function<void(const Values&)> use)
    : values_(std::make_shared<Values>(values.count())) {
  const PrivateFailures quiet;
  signal_ = download_all({{values, values_->data()}}, values_);
  if (!use) return;
  signal_->then([signal = signal_, own = values_, use = std::move(use)] {
    if (!signal->failure()) use(*own);
  });
}

bool Glance::ready() const { return signal_->ready(); }

const Glance::Values& Glance::get() const {
  signal_->get();
  return *values_;
}

void call_before_end(const Worker& worker,
                     const std::shared_ptr<const std::function<void()>>& function) {
  RuntimeState& runtime = *Handles::of(worker);
  const std::lock_guard lock(runtime.before_end_mutex);
  std::erase_if(runtime.before_end, [](const auto& each) { return each.expired(); });
  runtime.before_end.push_back(function);
}

void leave_workers_cores(const Worker& worker) {
  SharedState& shared = Handles::of(worker)->shared;
  if (!shared.spin().cores_to_spare) return;
  leave_cores([&](int core) {
    for (int each = 0; each < shared.worker_count(); ++each) {
      if (shared.health(each).core() == core) return true;
    }
    return false;
  });
}

bool is_in_forked_child(const Worker& worker) { return Handles::of(worker)->fork_mark.in_child(); }

}  // namespace troupe::detail
