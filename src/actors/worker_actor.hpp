// The worker actor, which owns one device, and every message that it takes.
//
// Work reaches it as *commands* (core/command.hpp), through its `Inbox` and not through CAF:
//
//   a built-in op          core/op.hpp
//   a transfer or a wait   commands/tasks.hpp, as are copies between workers and barriers
//   a request              commands/requests.hpp
//   a user's function      commands/launch.hpp
//   a program's run        commands/run.hpp
//   a collective           collectives/collective.hpp
//
// CAF's mailbox carries the control messages below, which have no payload. A worker's life is
//
//   Start -> Ready,  any number of Wake and Tick,  Drained,  Stop -> CAF's down_msg
//
// No worker is stopped until all have drained, since until then one may still be using another's
// events and buffers.
#pragma once

#include <exception>
#include <memory>

#include <caf/event_based_actor.hpp>

#include "actors/shared/shared_state.hpp"

namespace troupe::detail {

namespace messages {

/// From the supervisor: open the device.
using Start = caf::atom_constant<caf::atom("start")>;
/// From the inbox, or from the worker itself after a long busy spell: run the loop.
using Wake = caf::atom_constant<caf::atom("wake")>;
/// From the worker's own timer, while it waits for the device: run the loop.
using Tick = caf::atom_constant<caf::atom("tick")>;
/// From the supervisor: release the device, and end.
using Stop = caf::atom_constant<caf::atom("stop")>;

/// To the supervisor: the device is open, or `WorkerActor::error` says why not.
using Ready = caf::atom_constant<caf::atom("ready")>;
/// To the supervisor: the inbox is closed, and all work has ended.
using Drained = caf::atom_constant<caf::atom("drained")>;

}  // namespace messages

class WorkerLoop;

/// The actor's state and handlers. CAF constructs and destroys actors on other threads than the one
/// that runs them, so the loop, which owns the device, is made and destroyed in handlers.
class WorkerActor {
 public:
  WorkerActor(SharedState& shared, int index);
  ~WorkerActor();

  caf::behavior behavior(caf::event_based_actor* self, const caf::actor& supervisor);

  /// Why the worker could not start. Read it after `Ready`.
  std::exception_ptr error() const { return error_; }
  /// One of its streams never ended, and may yet touch any worker's memory. Read it after
  /// `Drained`.
  bool has_endless_stream() const { return drained_ && has_endless_stream_; }
  /// Whether `Stop` must free nothing. Call it between `Drained` and `Stop`.
  void set_leaks(bool leaks) { leaks_ = leaks; }

 private:
  void start();
  void run(caf::event_based_actor* self, const caf::actor& supervisor);
  void stop();

  SharedState& shared_;
  int index_;
  std::unique_ptr<WorkerLoop> loop_;
  std::exception_ptr error_;
  bool tick_pending_ = false;
  std::atomic<bool> has_endless_stream_{false};
  // The supervisor always reads the one and writes the other. That shows ThreadSanitizer, which
  // cannot see into CAF, that every worker's work comes before any worker's frees.
  std::atomic<bool> drained_{false}, leaks_{false};
};

}  // namespace troupe::detail
