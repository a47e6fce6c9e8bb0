// The tasks that move no data, and answer through a future.
#include "actors/commands/tasks.hpp"
#include "actors/execution/executor.hpp"

namespace troupe::detail {
namespace {

/// Runs `body` until it says that it is done.
template <class Body>
class Answered final : public Task {
 public:
  Answered(SignalPtr signal, Body body) : Task(std::move(signal)), body_(std::move(body)) {}

  Step advance(Executor& executor, const Command& command) override {
    return body_(executor, command, signal()) ? Step::done : Step::needs_device;
  }

 private:
  Body body_;
};

template <class Body>
TaskPtr answered(SignalPtr signal, Body body) {
  return std::make_shared<Answered<Body>>(std::move(signal), std::move(body));
}

}  // namespace

TaskPtr make_fence(std::optional<int> stream, SignalPtr signal) {
  return answered(std::move(signal), [stream](Executor& executor, const Command& command,
                                              const SignalPtr& done) {
    Timeline& timeline = executor.timeline();
    executor.resources().completions().after_all(
        stream ? std::vector{timeline.tail(timeline.lane_of(*stream))} : timeline.tails(),
        [&executor, stream, done, at = executor.position(command)](const FailurePtr& fatal) {
          done->complete(fatal ? fatal
                               : executor.resources().completions().take(at.sequence, stream));
        });
    return true;
  });
}

TaskPtr make_host_access(std::function<void(std::byte*)> function, SignalPtr signal) {
  return answered(std::move(signal), [function = std::move(function)](Executor& executor,
                                                                      const Command& command,
                                                                      const SignalPtr& done) {
    if (executor.resources().completions().joint_count() >=
            executor.shared().options().limits.flight_commands ||
        !executor.claim(command, executor.timeline().lane_of(command.stream))) {
      return false;
    }
    const Claim& claim = executor.claimed();
    if (function) claim.buffers[0]->written = true;
    executor.resources().completions().after_all(
        claim.after, [&executor, function, done, view = claim.views[0], upstream = claim.upstream,
                      at = executor.position(command)](FailurePtr failure) {
          if (!failure) failure = upstream.failure;
          for (const VerdictPtr& verdict : upstream.open) {
            if (!failure) failure = verdict->settle();
          }
          if (failure) {
            executor.resources().completions().hand_over(failure, at.sequence);
          } else if (function) {
            executor.resources().device().note_host_touch("host_data", {view, false, true});
            function(view.data);
          }
          done->complete(failure);
        });
    return true;
  });
}

TaskPtr make_verdict_wait() {
  return answered(nullptr,
                  [](Executor& executor, const Command& command, const SignalPtr& /*none*/) {
                    if (!executor.claim(command, executor.timeline().lane_of(command.stream)))
                      return false;
                    Upstream& upstream = executor.claimed().upstream;
                    return upstream.resolve() || upstream.can_fail_only_with_job();
                  });
}

TaskPtr make_marking(const Error& error) {
  const auto verdict = std::make_shared<Verdict>(std::make_shared<Failure>(error, nullptr));
  return answered(nullptr,
                  [verdict](Executor& executor, const Command& command, const SignalPtr& /*none*/) {
                    std::vector<Operand> operands;
                    command.operands.unpack(operands);
                    for (const Operand& operand : operands)
                      executor.resources().buffers()[operand.buffer.id].marks.add(
                          {operand.layout, operand.type}, verdict, false);
                    return true;
                  });
}

TaskPtr make_clear_error(std::function<void(const Error*, bool)> function, SignalPtr signal) {
  return answered(
      std::move(signal), [function = std::move(function)](
                             Executor& executor, const Command& command, const SignalPtr& done) {
        std::vector<Operand> operands;
        command.operands.unpack(operands);
        Buffer& buffer = executor.resources().buffers()[operands[0].buffer.id];
        const Range range = operands[0].layout.range(operands[0].type);
        // Later commands must see the marks gone, so the worker waits here until they are settled.
        std::vector<Point> writers;
        buffer.accesses.conflicts(range, false, writers);
        const auto finished = [&](Point point) { return executor.timeline().finished(point); };
        if (!buffer.marks.empty() && !std::ranges::all_of(writers, finished)) return false;

        const MarkSet::Cleared cleared = buffer.marks.clear({operands[0].layout, operands[0].type});
        if (cleared.failure) {
          executor.resources().completions().hand_over(cleared.failure,
                                                       executor.position(command).sequence);
        }
        function(cleared.failure ? &cleared.failure->observe() : nullptr, cleared.intact);
        done->complete(nullptr);
        return true;
      });
}

TaskPtr make_record(std::shared_ptr<EventState> state) {
  SignalPtr passed = state->passed;
  return answered(std::move(passed), [state = std::move(state)](Executor& executor,
                                                                const Command& command,
                                                                const SignalPtr& done) {
    const Lane lane = executor.timeline().lane_of(command.stream);
    if (!executor.has_room(lane)) return false;
    state->event = executor.timeline().stamp(lane);
    executor.resources().completions().after(
        executor.timeline().tail(lane), [done](const FailurePtr& fatal) { done->complete(fatal); });
    return true;
  });
}

}  // namespace troupe::detail
