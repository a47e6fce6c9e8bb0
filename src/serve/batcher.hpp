// A server's queue, and the threads that take batches from it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "serve/lobby.hpp"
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
    /// Lingering in vain stops it for some batches, and for more each time.
    int pause = 0;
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
  /// False if the server is ending.
  bool await_call(Waiter& waiter);
  /// The device is through with a batch. If the crew is to linger, this returns until when.
  std::optional<ServerClock::time_point> come_back(Waiter& waiter, std::size_t requests,
                                                   std::int64_t rows,
                                                   ServerClock::time_point start);
  /// The clients of a batch often ask again at once. If the next batch waits for them, all go
  /// together from then on, and not as two groups that wait for each other.
  void linger(Crew& crew, ServerClock::time_point end);
  /// Ends what has lapsed, and starts what has been delayed.
  void keep_time();
  /// Counts the requests, and keeps their promises.
  void deliver(const Requests& requests);
  /// Frees requests that have been delivered.
  void retire(Requests& requests);
  /// Whether it is one that the lobby's seats are counted for.
  bool is_plain(const Request& request) const;
  Error lapse_of(const Request& request) const;

  // These need the mutex.
  void await_room(std::unique_lock<std::mutex>& lock, const Request& request);
  /// Why no request can be served any more.
  std::optional<Error> dead_end();
  bool may_start(const Crew& crew) const;
  /// How many more rows can come before one of them could start a batch, or fill the queue.
  std::int64_t quiet_rows() const;
  /// Makes the queue and the counts whole. `hand_out` opens the lobby again.
  void close_lobby();
  void end_lingering(Crew& crew) const;
  void hand_out();

  const ServerOptions& options_;
  const bool spins_;
  std::deque<Crew> crews_;
  std::vector<std::unique_ptr<Waiter>> waiters_;

  Lobby lobby_;
  std::mutex mutex_;
  RequestQueue queue_;
  /// Accepted, and not yet retired.
  std::uint64_t open_ = 0;
  bool timing_ = false;
  bool closed_ = false;
  bool ending_ = false;
  std::condition_variable room_, timer_, quiet_;
  ServerStats stats_;
  LatencyHistogram latencies_;
  std::thread timekeeper_;
};

}  // namespace troupe::detail
