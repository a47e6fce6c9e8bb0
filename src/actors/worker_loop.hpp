// The worker actor's loop: take commands, execute them, poll the device, and spin a little before
// going to sleep.
#pragma once

#include <optional>

#include "actors/commands/fuser.hpp"
#include "actors/shared/worker_health.hpp"
#include "core/running_clock.hpp"

namespace troupe::detail {

class WorkerLoop {
 public:
  /// Why `run` returned.
  struct Pause {
    /// The inbox is closed, and all work has finished.
    bool drained = false;
    /// Except for a stream that the worker has given up waiting for.
    bool has_endless_stream = false;
    /// Run again after this long, even if the inbox wakes nobody.
    std::optional<Clock::duration> timer{};
  };

  /// Opens the device. Make, use and destroy the loop on one thread.
  WorkerLoop(SharedState& shared, int worker);

  Pause run();

 private:
  /// One round of work. True if anything happened.
  bool work(bool about_to_sleep);
  bool dispatch();
  bool should_poll(bool has_dispatched) const;
  /// Works on the first command, and on any that fuse with it.
  Step advance();
  bool wants_commands() const { return window_.empty(); }
  bool awaits_device() const;
  /// Answers other threads' questions, and throws if the worker has failed or a stream has stalled.
  void check_health(bool about_to_sleep);
  /// Throws if the supervisor marked this worker as stuck, and its thread has come back since.
  void throw_if_given_up();
  bool is_watched() const { return shared_.options().watchdog.count() > 0 && !resources_.fatal(); }
  std::string status();
  Pause finish();

  SharedState& shared_;
  int worker_;
  Inbox& inbox_;
  WorkerHealth& health_;
  LaunchGate::User gate_user_;
  Window window_;
  WorkerResources resources_;
  Executor executor_;
  Fuser fuser_;
  /// The executor has begun on the first command.
  bool executing_ = false;
  bool holding_ = false;
  Step step_ = Step::done;
  bool closing_ = false;
  bool finished_ = false;
  unsigned rounds_ = 0;
  RunningClock watchdog_clock_;
  /// The end of the latest round.
  Clock::time_point now_ = Clock::now();
  Clock::time_point last_progress_ = now_;
  Clock::time_point last_poll_ = now_;
};

}  // namespace troupe::detail
