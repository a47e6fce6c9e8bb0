// A server's queue, and the threads that take batches from it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "serve/metrics.hpp"
#include "serve/tray.hpp"

namespace troupe::detail {

/// There is no dispatching thread. Whoever changes the state hands out the batches that can start,
/// to trays that each have a thread.
class Batcher {
 public:
  Batcher(std::deque<ServedCopy>& copies, const std::vector<ServerInput>& ports,
          const Server::Model& model, const ServerOptions& options);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  void submit(RequestPtr request);
  void close(bool drain);
  ServerStats stats();

 private:
  struct Waiter;
  struct Crew {
    ServedCopy* copy = nullptr;
    /// The last to come back is on top, since it may still be spinning.
    std::vector<Waiter*> idle{};
    /// On the device.
    int batches = 0;
    std::int64_t rows = 0;
    std::optional<Error> failure{};
    /// See `linger`. While it lasts, the count of accepted requests that ends it early.
    std::atomic<std::uint64_t> awaited{0};
    ServerClock::time_point linger_end{};
    int batches_without_lingering = 0;
  };
  struct Waiter {
    Crew* crew;
    Tray tray;
    Requests batch{};
    std::int64_t rows = 0;
    std::atomic<bool> called{false};
    std::condition_variable bell{};
    std::thread thread{};
  };

  std::unique_lock<std::mutex> take_lock();
  void serve(Waiter& waiter);
  /// The clients of a batch often ask again at once. If the next batch waits for them, all go
  /// together from then on, and not as two groups that wait for each other.
  void linger(Crew& crew);
  /// Ends what has lapsed, and starts what has been delayed.
  void keep_time();
  /// Counts the requests, and keeps their promises.
  void deliver(Requests& requests);
  Error lapse_of(const Request& request) const;

  // These need the mutex.
  void await_room(std::unique_lock<std::mutex>& lock, const Request& request);
  /// Why no request can be served any more.
  std::optional<Error> dead_end();
  bool may_start(const Crew& crew) const;
  void hand_out();

  const ServerOptions& options_;
  const bool spins_;
  std::deque<Crew> crews_;
  std::vector<std::unique_ptr<Waiter>> waiters_;

  std::mutex mutex_;
  std::condition_variable room_, timer_, quiet_;
  RequestQueue queue_;
  ServerStats stats_;
  LatencyHistogram latencies_;
  /// Accepted, and not yet delivered.
  std::uint64_t open_ = 0;
  bool timing_ = false;
  bool closed_ = false;
  bool ending_ = false;
  std::thread timekeeper_;
};

}  // namespace troupe::detail
