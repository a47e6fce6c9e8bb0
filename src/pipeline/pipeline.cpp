// One thread sends every pass after those that it needs, so no order of events can deadlock. The
// stages overlap because their workers run ahead of that thread's waits.
#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "pipeline/order.hpp"
#include "pipeline/stopwatch.hpp"

namespace troupe {

namespace {

[[noreturn]] void reject_pipeline(const std::string& why) {
  throw Error(ErrorCode::invalid_argument, "Pipeline: " + why);
}

void check_defined(const Tensors& tensors, const char* what) {
  if (!std::ranges::all_of(tensors, &Tensor::defined))
    reject_pipeline(fmt::format("one of the {} is undefined", what));
}

std::vector<Stage> checked(std::vector<Stage> stages, const PipelineOptions& options) {
  if (stages.empty()) reject_pipeline("there are no stages");
  if (options.queue_capacity < 1)
    reject_pipeline(fmt::format("queue_capacity is {}; use 1 or more", options.queue_capacity));
  for (const Stage& stage : stages) {
    const auto number = &stage - stages.data();
    if (!stage.forward) reject_pipeline(fmt::format("stage {} has no forward function", number));
    if (std::ssize(stage.place.workers()) != stage.place.size())
      reject_pipeline(fmt::format(
          "stage {} has workers in another process; use Group::send and receive to reach those",
          number));
  }
  return stages;
}

}  // namespace

class Pipeline::State {
 public:
  State(std::vector<Stage> stages, const PipelineOptions& options)
      : stages_(checked(std::move(stages), options)),
        capacity_(options.queue_capacity),
        starts_(stages_.size()),
        stopwatch_(home(0), stages_.size()) {}

  Future<Tensors> submit(const Tensors& inputs) {
    if (inputs.empty()) reject_pipeline("a micro-batch needs at least one input");
    check_defined(inputs, "inputs");
    const Turn turn(*this);
    if (starts_[0].size() == capacity_) starts_[0].front().wait();
    MicroBatchState progress{.tensors = inputs};
    for (int stage = 0; stage < count() && !progress.failed; ++stage) {
      // Its result needs a place in the next queue.
      if (stage + 1 < count() && starts_[stage + 1].size() == capacity_)
        stream(stage).wait(starts_[stage + 1].front());
      MicroBatch micro_batch{.index = submitted_};
      starts_[stage].push_back(send_pass(stage, false, micro_batch, progress));
      if (starts_[stage].size() > capacity_) starts_[stage].pop_front();
    }
    ++submitted_;
    stopwatch_.pause();
    return when_ready(std::move(progress.outputs));
  }

  std::vector<Future<Tensors>> train(const std::vector<Tensors>& inputs,
                                     const std::vector<Tensors>& targets,
                                     const AnySchedule& schedule) {
    if (!targets.empty() && targets.size() != inputs.size())
      reject_pipeline(fmt::format("there are {} micro-batches, but targets for {}", inputs.size(),
                                  targets.size()));
    for (int stage = 0; stage < count(); ++stage) {
      if (!stages_[stage].backward)
        reject_pipeline(fmt::format("stage {} has no backward function", stage));
    }
    std::vector<MicroBatchState> states;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const MicroBatchState& progress =
          states.emplace_back(MicroBatchState{inputs[i], targets.empty() ? Tensors{} : targets[i]});
      if (progress.tensors.empty()) reject_pipeline("a micro-batch needs at least one input");
      check_defined(progress.tensors, "inputs");
      check_defined(progress.targets, "targets");
    }

    const detail::PassOrder order = order_for(schedule, static_cast<int>(inputs.size()));

    const Turn turn(*this);
    std::vector held(inputs.size(), std::vector<MicroBatch>(stages_.size()));
    for (const detail::Pass& pass : order.passes) {
      if (pass.kind == PassKind::weight_gradients) continue;
      const int stage = pass.stage, index = pass.micro_batch;
      const bool backward = !pass.is_forward();
      MicroBatch& micro_batch = held[index][stage];
      micro_batch.index = index;
      if (!states[index].failed) send_pass(stage, backward, micro_batch, states[index]);
      if (backward) micro_batch = {};
    }
    stopwatch_.pause();
    std::vector<Future<Tensors>> futures;
    futures.reserve(states.size());
    for (MicroBatchState& progress : states)
      futures.push_back(when_ready(std::move(progress.outputs)));
    return futures;
  }

  PipelineReport take_report() {
    const Turn turn(*this);
    return stopwatch_.take();
  }

 private:
  /// Holds the mutex. A stage's function runs under it, and so must not come here.
  class Turn {
   public:
    explicit Turn(State& state) : state_(state) {
      if (state.holder_ == std::this_thread::get_id())
        throw Error(ErrorCode::wrong_thread,
                    "Pipeline: a stage must not call its own pipeline; do that before or after");
      state.mutex_.lock();
      state.holder_ = std::this_thread::get_id();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      state_.holder_ = std::thread::id();
      state_.mutex_.unlock();
    }

   private:
    State& state_;
  };

  struct MicroBatchState {
    /// What the latest pass has returned.
    Tensors tensors{};
    Tensors targets{};
    /// The last stage's, or a tensor that carries the failure.
    Tensors outputs{};
    bool failed = false;
  };

  int count() const { return static_cast<int>(stages_.size()); }
  const Worker& home(int stage) const { return stages_[stage].place.workers()[0]; }
  Stream stream(int stage) const { return home(stage).stream(current_stream()); }

  detail::PassOrder order_for(const AnySchedule& schedule, int micro_batches) const {
    detail::PassOrder order("Pipeline", detail::schedule_for(schedule, count(), micro_batches));
    if (order.micro_batches != micro_batches || (order.stages() != count() && micro_batches != 0))
      reject_pipeline(fmt::format(
          "the schedule has {} micro-batches and {} chunks in all, but there are {} and {} stages",
          order.micro_batches, order.stages(), micro_batches, count()));
    return order;
  }

  Tensors fetch(int stage, Tensors tensors) const {
    const StreamGuard guard(home(stage).side_stream(0));
    for (Tensor& tensor : tensors) {
      if (tensor.worker() != home(stage) || tensor.is_pinned()) tensor = tensor.to(home(stage));
    }
    return tensors;
  }

  // Returns the event at its start.
  Event send_pass(int stage, bool backward, MicroBatch& micro_batch, MicroBatchState& progress) {
    const bool last = stage + 1 == count();
    const Tensors arrived = fetch(stage, std::move(progress.tensors));
    if (last && !backward) micro_batch.targets = fetch(stage, std::move(progress.targets));
    // So that waiting for the copies does not count as being busy.
    stream(stage).wait({home(stage).side_stream(0)});
    Event start = stream(stage).record();
    try {
      if (!backward) micro_batch.inputs = arrived;
      progress.tensors = backward ? stages_[stage].backward(micro_batch, arrived)
                                  : stages_[stage].forward(micro_batch);
      if ((!backward || stage > 0) && progress.tensors.empty())
        reject_pipeline("the function returned no tensor");
      check_defined(progress.tensors, "tensors that it returned");
      if (last && !backward) progress.outputs = std::exchange(progress.tensors, {});
    } catch (...) {
      // As a failure on the worker, it is reported even if nobody looks at the future.
      progress = {.outputs = {home(stage).empty({})}, .failed = true};
      home(stage).launch(
          {.name = fmt::format("stage {}, micro-batch {},", stage, micro_batch.index),
           .overwrites = progress.outputs},
          detail::failing_with(std::current_exception()));
    }
    stopwatch_.add(stage, start, stream(stage).record());
    return start;
  }

  std::vector<Stage> stages_;
  std::size_t capacity_;
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  std::int64_t submitted_ = 0;
  /// By stage, the events at which it has begun its latest micro-batches.
  std::vector<std::deque<Event>> starts_;
  detail::Stopwatch stopwatch_;
};

Pipeline::Pipeline(std::vector<Stage> stages, const PipelineOptions& options)
    : state_(std::make_unique<State>(std::move(stages), options)) {}
Pipeline::Pipeline(Pipeline&& other) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&& other) noexcept = default;
Pipeline::~Pipeline() = default;

Pipeline::State& Pipeline::state() const {
  if (!state_) reject_pipeline("it has been moved from");
  return *state_;
}

Future<Tensors> Pipeline::submit(const Tensors& inputs) { return state().submit(inputs); }

std::vector<Future<Tensors>> Pipeline::train(const std::vector<Tensors>& inputs,
                                             const std::vector<Tensors>& targets,
                                             const AnySchedule& schedule) {
  return state().train(inputs, targets, schedule);
}

PipelineReport Pipeline::take_report() { return state().take_report(); }

}  // namespace troupe
