// Streams, events, barriers, and the calling thread's current choices.
//
// Results never depend on any of these: troupe orders work by the data it touches. Streams let
// independent work overlap, and waits add order that troupe cannot see, such as for timing.
#pragma once

#include <memory>
#include <vector>

#include <troupe/worker.hpp>

namespace troupe {

namespace detail {
struct EventState;
}

/// A point in a stream. A cheap, thread-safe handle.
class Event {
 public:
  /// Whether the stream has passed it.
  bool ready() const;
  /// Blocks until it has.
  void wait() const;
  /// The same for at most `timeout`. Returns `ready()`.
  bool wait_for(std::chrono::duration<double> timeout) const;

 private:
  friend class Stream;
  friend double seconds_between(const Event& start, const Event& end);
  Event(Worker worker, std::shared_ptr<detail::EventState> state)
      : worker_(std::move(worker)), state_(std::move(state)) {}

  Worker worker_;
  std::shared_ptr<detail::EventState> state_;
};

/// Blocks until both have passed, and returns the device time between them. They must be of one
/// worker.
double seconds_between(const Event& start, const Event& end);

/// One of a worker's streams. A cheap, thread-safe handle; only `synchronize` blocks.
class Stream {
 public:
  const Worker& worker() const { return worker_; }
  /// Negative for a side stream.
  int index() const { return index_; }

  /// Marks the end of the work sent to this stream so far.
  Event record() const;
  /// Later work on this stream follows the event, which may be of any worker.
  void wait(const Event& event) const;
  /// Later work on this stream follows the work so far on all of `streams`, of any workers.
  void wait(const std::vector<Stream>& streams) const;
  /// `Worker::synchronize`, for this stream's work alone.
  void synchronize() const;
  Future<void> when_done() const;

  friend bool operator==(const Stream&, const Stream&) = default;

 private:
  friend class Worker;
  Stream(Worker worker, int index) : worker_(std::move(worker)), index_(index) {}

  Worker worker_;
  int index_;
};

/// Later work on each stream follows the work so far on all. It does not block the caller.
void barrier(const std::vector<Stream>& streams);
/// The same for every stream of these workers, and their collectives.
void barrier(const std::vector<Worker>& workers);

namespace detail {

/// Sets one of the calling thread's choices, and restores it at the end of the scope.
class Guard {
 public:
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard() { choice_ = previous_; }

 protected:
  Guard(int& choice, int value) : choice_(choice), previous_(choice) { choice = value; }

 private:
  int& choice_;
  int previous_;
};

}  // namespace detail

/// While it lives, the calling thread's ops go to the stream with this index, on whichever worker
/// they run.
class StreamGuard : detail::Guard {
 public:
  [[nodiscard]] explicit StreamGuard(const Stream& stream);
};

/// Likewise for the BLAS handle that products and `launch` use. `worker` serves to check the index.
class BlasGuard : detail::Guard {
 public:
  [[nodiscard]] BlasGuard(const Worker& worker, int handle);
};

/// Likewise for `Runtime::current_worker`. Ops always run where their tensors live.
class WorkerGuard : detail::Guard {
 public:
  [[nodiscard]] explicit WorkerGuard(const Worker& worker);
};

/// The calling thread's choices. Both are 0 outside any guard.
int current_stream();
int current_blas_handle();

}  // namespace troupe
