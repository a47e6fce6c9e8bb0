// A way into a server's queue that takes no lock. Clients that all ask at once would otherwise pass
// the lock one by one, at a microsecond of cache misses each.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>
#include <utility>

#include "core/prefetch.hpp"
#include "serve/request.hpp"

namespace troupe::detail {

/// One thread at a time opens and closes it. Any thread may enter.
class Lobby {
 public:
  static constexpr std::int64_t most_seats = 256;

  /// It must be closed.
  void open(std::int64_t seats) {
    seats_ = std::clamp<std::int64_t>(seats, 0, most_seats);
    if (seats_ != 0) free_.store(seats_, std::memory_order_release);
  }

  /// False, and the request stays with the caller, if there is no free seat.
  bool enter(RequestPtr& request) {
    const std::int64_t free = free_.fetch_sub(1, std::memory_order_acquire);
    if (free > 0) seated_[free - 1].store(request.release(), std::memory_order_release);
    return free > 0;
  }

  /// Moves the requests to `queue` in the order in which they came, and returns their number.
  std::int64_t close(RequestQueue& queue) {
    if (seats_ == 0) return 0;
    const std::int64_t last = std::max<std::int64_t>(free_.exchange(0), 0);
    const std::int64_t first = std::exchange(seats_, 0) - 1;
    for (std::int64_t seat = first; seat >= last; --seat) {
      // Its client is between the two steps of `enter`.
      while (seated_[seat].load(std::memory_order_acquire) == nullptr) std::this_thread::yield();
      prefetch_for_reading(seated_[seat], sizeof(Request));
    }
    for (std::int64_t seat = first; seat >= last; --seat) {
      queue.push(RequestPtr(seated_[seat]));
      seated_[seat].store(nullptr, std::memory_order_relaxed);
    }
    return first + 1 - last;
  }

 private:
  std::int64_t seats_ = 0;
  /// Each refusal takes it further below 0.
  alignas(128) std::atomic<std::int64_t> free_{0};
  alignas(128) std::array<std::atomic<Request*>, most_seats> seated_{};
};

}  // namespace troupe::detail
