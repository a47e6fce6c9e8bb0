// What a caller can ask of a worker, other than device work.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <troupe/core/device.hpp>

#include "actors/shared/task.hpp"
#include "device/resource.hpp"

namespace troupe::detail {

class WorkerResources;
struct EventState;

/// A function that runs on the worker's thread, in order with its commands. The future of a stuck
/// worker fails before the function has run, so it must not refer to the caller's stack.
template <class Answer>
struct WorkerRequest {
  std::function<Answer(WorkerResources&)> run;
  /// The worker first lets all its device work finish.
  bool when_idle = false;
};

/// No operands. If the function throws, the signal fails.
TaskPtr make_request(WorkerRequest<void> request, SignalPtr signal);

namespace requests {

WorkerRequest<MemoryInfo> memory_info();
WorkerRequest<void> reset_peak_memory();
WorkerRequest<void> release_cached_memory();
WorkerRequest<void> set_soft_limit(std::size_t bytes);
WorkerRequest<void> set_profiling(bool on);
WorkerRequest<std::vector<OpTime>> take_profile();
/// `count` includes stream 0.
WorkerRequest<void> reserve_streams(int count, bool blocking);
WorkerRequest<double> seconds_between(std::shared_ptr<EventState> start,
                                      std::shared_ptr<EventState> end);
/// The first begins a `Region` on the stream, and the second ends it.
std::pair<WorkerRequest<void>, WorkerRequest<void>> region(std::string name, int stream);

}  // namespace requests

}  // namespace troupe::detail
