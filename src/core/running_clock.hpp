// Time-outs that leave out the time for which the process was stopped.
#pragma once

#include <algorithm>
#include <utility>

#include "core/threads.hpp"

namespace troupe::detail {

/// A clock for one thread that reads it often. A long gap between two readings means that the
/// process was suspended, so that nothing else could make progress either. It counts as a short
/// one.
class RunningClock {
 public:
  /// `limit` is the time-out that it is for.
  Clock::time_point now(std::chrono::duration<double> limit) {
    const Clock::time_point real = Clock::now();
    const std::chrono::duration<double> gap = real - std::exchange(last_reading_, real);
    return now_ +=
           std::chrono::duration_cast<Clock::duration>(std::min<std::chrono::duration<double>>(
               gap,
               std::max<std::chrono::duration<double>>(limit / 8, std::chrono::milliseconds(20))));
  }

 private:
  Clock::time_point last_reading_ = Clock::now();
  Clock::time_point now_{};
};

/// Counts from its construction, on a `RunningClock`.
class TimeOut {
 public:
  explicit TimeOut(std::chrono::duration<double> limit) : limit_(limit) {}

  bool has_passed() { return clock_.now(limit_).time_since_epoch() > limit_; }

  /// As a condition variable's `wait_for`.
  template <class Condition, class Lock, class Done>
  bool wait(Condition& condition, Lock& lock, const Done& done) {
    const auto slice = std::clamp<std::chrono::duration<double>>(
        limit_ / 16, std::chrono::milliseconds(1), std::chrono::seconds(10));
    while (!condition.wait_for(lock, slice, done)) {
      if (has_passed()) return false;
    }
    return true;
  }

 private:
  std::chrono::duration<double> limit_;
  RunningClock clock_;
};

}  // namespace troupe::detail
