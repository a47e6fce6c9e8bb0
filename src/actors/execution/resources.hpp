// Everything that one worker owns on its device, from the start of the runtime to its end.
#pragma once

#include <functional>
#include <typeindex>
#include <unordered_map>

#include "actors/execution/buffers.hpp"
#include "actors/execution/completions.hpp"
#include "actors/execution/connections.hpp"
#include "actors/execution/flags.hpp"
#include "actors/execution/memory_policy.hpp"
#include "actors/execution/timeline.hpp"
#include "actors/execution/tracer.hpp"
#include "actors/shared/shared_state.hpp"

namespace troupe::detail {

/// Make, use and destroy it on the worker's thread.
class WorkerResources {
 public:
  /// Opens the device. `collect_drops` is for `MemoryPolicy`.
  WorkerResources(SharedState& shared, int worker, std::function<void()> collect_drops);
  WorkerResources(const WorkerResources&) = delete;
  WorkerResources& operator=(const WorkerResources&) = delete;
  /// Blocks until its streams have ended.
  ~WorkerResources();

  SharedState& shared() { return shared_; }
  Device& device() { return *device_; }
  Timeline& timeline() { return timeline_; }
  Buffers& buffers() { return buffers_; }
  MemoryPolicy& memory() { return memory_; }
  Completions& completions() { return completions_; }
  Flags& flags() { return flags_; }
  Tracer& tracer() { return tracer_; }
  Connections& connections() { return connections_; }

  /// What a recorded program, or an arena, keeps here. It is destroyed after the storage `token` is
  /// dropped.
  std::shared_ptr<void>& program_state(BufferId token) { return programs_[token]; }
  /// See `LaunchContext::state`.
  void* user_state(std::type_index type, const std::function<std::shared_ptr<void>()>& make);

  /// These storages have lost their last handle. It empties the list.
  void drop(Drops& drops) {
    while (drops.count != 0) drop(drops.ids[--drops.count]);
  }
  void drop(BufferId id);

  /// Looks for finished work and acts on it. True if there was any.
  bool poll();
  /// Whether anything is waiting for `poll` to see the device's progress.
  bool awaits_device() const {
    return !fatal_ && (!completions_.empty() || buffers_.over_budget());
  }
  /// Records the events that `poll` needs in order to see all of the work so far finish.
  void watch_all();
  bool idle() const { return fatal_ || (timeline_.idle() && completions_.empty()); }

  /// The worker can no longer use its device. What it has begun fails, and so does all later work.
  void fail(const Error& cause);
  /// Null unless it has failed.
  const FailurePtr& fatal() const { return fatal_; }
  /// For a failed worker that is about to end. False if its streams are still busy at `deadline`.
  bool await_streams(Clock::time_point deadline);

 private:
  SharedState& shared_;
  const std::unique_ptr<Device> device_;
  Timeline timeline_;
  Buffers buffers_;
  MemoryPolicy memory_;
  Completions completions_;
  Flags flags_;
  Tracer tracer_;
  std::unordered_map<BufferId, std::shared_ptr<void>> programs_;
  Connections connections_;
  /// Oldest first.
  std::vector<std::pair<std::type_index, std::shared_ptr<void>>> user_states_;
  FailurePtr fatal_;
};

}  // namespace troupe::detail
