// What other threads may know of a worker: whether it has failed, and what it is doing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/failure.hpp"
#include "core/threads.hpp"

namespace troupe::detail {

class WorkerHealth {
 public:
  using Seconds = std::chrono::duration<double>;

  /// While it lives, the worker's thread is inside the user's function of this name.
  class Inside {
   public:
    Inside(WorkerHealth& health, const std::string& name) : health_(health) {
      health.set_function(&name);
    }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;
    ~Inside() { health_.set_function(nullptr); }

   private:
    WorkerHealth& health_;
  };

  /// While it lives, the worker's thread is blocked until other workers have done something.
  class Waiting {
   public:
    explicit Waiting(WorkerHealth& health) : health_(health) { health.set_waiting(true); }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { health_.set_waiting(false); }

   private:
    WorkerHealth& health_;
  };

  explicit WorkerHealth(Seconds watchdog = {}) : thread_limit_(watchdog), stream_limit_(watchdog) {}

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  std::optional<Error> failure() const { return failed() ? failure_ : std::nullopt; }
  void throw_if_failed() const {
    if (const std::optional<Error> error = failure()) throw Error(*error);
  }
  /// Returns false, and keeps the first cause, if the worker had failed already.
  bool fail(const Error& error);
  /// The one `Failure` that all of a failed worker's work fails with, so that the user hears of it
  /// only once. `sink` gets it if nobody sees it.
  FailurePtr shared_failure(const Failure::Sink& sink);

  /// How long the watchdog lets the thread, or a stream, go without progress. Both start as
  /// `Options::watchdog`. A test shortens one of them once it has made that part stall.
  Seconds thread_limit() const { return thread_limit_.load(std::memory_order_relaxed); }
  Seconds stream_limit() const { return stream_limit_.load(std::memory_order_relaxed); }
  void set_thread_limit(Seconds limit) { thread_limit_ = limit; }
  void set_stream_limit(Seconds limit) { stream_limit_ = limit; }

  /// The worker calls this as it begins and ends each round of work, so an odd count that stands
  /// still means that its thread is stuck.
  void heartbeat() { heartbeats_.store(heartbeats() + 1, std::memory_order_relaxed); }
  std::uint64_t heartbeats() const { return heartbeats_.load(std::memory_order_relaxed); }
  /// Read it before `heartbeats`, which has moved by the time that this changes.
  bool waiting() const { return waiting_; }
  void set_waiting(bool waiting);
  /// The core on which the thread last spun, or -1.
  int core() const { return core_.load(std::memory_order_relaxed); }
  void note_core() {
    if (const int now = current_core(); now != core()) core_.store(now, std::memory_order_relaxed);
  }
  /// Where the thread is, in words, for a thread that does not answer.
  std::string activity();

  // For `Runtime::status`: another thread asks, notifies the worker, and waits for its answer.
  void ask();
  bool asked() const { return asked_; }
  void answer(std::string status);
  std::optional<std::string> await_answer(Clock::time_point deadline);

  /// Another worker has failed, so this one should check that its own device still works.
  void request_probe() { probe_ = true; }
  bool take_probe_request() { return probe_ && probe_.exchange(false); }

 private:
  void set_function(const std::string* name);

  std::atomic<bool> failed_{false};

  std::atomic<bool> asked_{false};
  std::atomic<bool> probe_{false};
  std::atomic<int> core_{-1};
  std::atomic<Seconds> thread_limit_, stream_limit_;
  std::optional<Error> failure_;
  std::weak_ptr<Failure> shared_failure_;
  std::mutex mutex_;
  std::condition_variable answered_;
  std::string status_;
  const std::string* function_ = nullptr;
  alignas(128) std::atomic<std::uint64_t> heartbeats_{0};
  std::atomic<bool> waiting_{false};
};

}  // namespace troupe::detail
