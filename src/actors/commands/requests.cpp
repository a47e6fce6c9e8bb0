// What a worker does for each request.
#include "actors/commands/requests.hpp"

#include "actors/commands/tasks.hpp"
#include "actors/execution/executor.hpp"

namespace troupe::detail {
namespace {

class RequestTask final : public Task {
 public:
  RequestTask(WorkerRequest<void> request, SignalPtr signal)
      : Task(std::move(signal)), request_(std::move(request)) {}

  Step advance(Executor& executor, const Command& command) override {
    if (request_.when_idle && !executor.resources().idle()) return Step::needs_device;
    try {
      request_.run(executor.resources());
      signal()->complete(nullptr);
    } catch (...) {
      signal()->complete(executor.current_failure(command, ErrorCode::device));
    }
    return Step::done;
  }

 private:
  WorkerRequest<void> request_;
};

}  // namespace

TaskPtr make_request(WorkerRequest<void> request, SignalPtr signal) {
  return std::make_shared<RequestTask>(std::move(request), std::move(signal));
}

namespace requests {

WorkerRequest<MemoryInfo> memory_info() {
  return {[](WorkerResources& own) { return own.buffers().info(); }};
}

WorkerRequest<void> reset_peak_memory() {
  return {[](WorkerResources& own) { own.buffers().reset_peak(); }};
}

WorkerRequest<void> release_cached_memory() {
  return {.run = [](WorkerResources& own) { own.buffers().release_cached(); }, .when_idle = true};
}

WorkerRequest<void> set_soft_limit(std::size_t bytes) {
  return {[bytes](WorkerResources& own) { own.memory().set_soft_limit(bytes); }};
}

WorkerRequest<void> set_profiling(bool on) {
  return {[on](WorkerResources& own) { own.tracer().set_profiling(on); }};
}

WorkerRequest<std::vector<OpTime>> take_profile() {
  return {.run = [](WorkerResources& own) { return own.tracer().take_profile(); },
          .when_idle = true};
}

WorkerRequest<void> reserve_streams(int count, bool blocking) {
  return {[=](WorkerResources& own) { own.timeline().reserve(count, blocking); }};
}

WorkerRequest<double> seconds_between(std::shared_ptr<EventState> start,
                                      std::shared_ptr<EventState> end) {
  return {[start = std::move(start), end = std::move(end)](WorkerResources& own) {
    return own.device().seconds_between(*start->event, *end->event);
  }};
}

std::pair<WorkerRequest<void>, WorkerRequest<void>> region(std::string name, int stream) {
  const auto open = std::make_shared<OpenRegion>(OpenRegion{std::move(name)});
  return {
      {[=](WorkerResources& own) { own.tracer().begin(*open, own.timeline().lane_of(stream)); }},
      {[=](WorkerResources& own) { own.tracer().end(*open); }}};
}

}  // namespace requests

}  // namespace troupe::detail
