// The queue in which a server's requests wait for a batch.
#pragma once

#include <algorithm>
#include <deque>
#include <limits>
#include <map>

#include "serve/request.hpp"

namespace troupe::detail {

/// Orders requests by priority, highest first, and then by arrival. It is not thread-safe.
class RequestQueue {
 public:
  std::int64_t rows() const { return rows_; }
  std::int64_t requests() const { return requests_; }
  bool any_abortable() const { return abortable_ != 0; }

  void push(RequestPtr request) {
    rows_ += request->rows;
    ++requests_;
    abortable_ += request->is_abortable() ? 1 : 0;
    urgent_ += request->is_urgent ? 1 : 0;
    by_priority_[request->options.priority].push_back(std::move(request));
  }

  /// When the request that has waited longest was submitted. One that is urgent has waited for
  /// days.
  ServerClock::time_point oldest() const {
    if (urgent_ != 0) return ServerClock::now() - std::chrono::days(2);
    ServerClock::time_point oldest = ServerClock::time_point::max();
    for (const auto& [priority, level] : by_priority_) {
      if (!level.empty()) oldest = std::min(oldest, level.front()->submitted);
    }
    return oldest;
  }

  /// Moves whole requests from the front to `taken`, up to both limits, and returns the number of
  /// rows moved. None passes one that does not fit, so a long one is never starved.
  std::int64_t take(std::int64_t max_rows, Requests& taken,
                    std::int64_t max_requests = std::numeric_limits<std::int64_t>::max()) {
    const std::int64_t before = rows_;
    for (auto level = by_priority_.begin(); level != by_priority_.end();) {
      for (std::deque<RequestPtr>& queue = level->second; !queue.empty(); queue.pop_front()) {
        if (max_requests-- == 0 || before - rows_ + queue.front()->rows > max_rows)
          return before - rows_;
        move_out(queue.front(), taken);
      }
      // The default priority keeps its empty deque, so that it is not allocated for each batch.
      level = level->first == 0 ? std::next(level) : by_priority_.erase(level);
    }
    return before - rows_;
  }

  /// Moves the requests that are cancelled or past their deadline to `taken`.
  void take_aborted(ServerClock::time_point now, Requests& taken) {
    for (auto& [priority, level] : by_priority_) {
      std::erase_if(level, [&](RequestPtr& request) {
        if (!request->is_aborted(now)) return false;
        move_out(request, taken);
        return true;
      });
    }
    std::erase_if(by_priority_,
                  [](const auto& level) { return level.first != 0 && level.second.empty(); });
  }

 private:
  void move_out(RequestPtr& request, Requests& taken) {
    rows_ -= request->rows;
    --requests_;
    abortable_ -= request->is_abortable() ? 1 : 0;
    urgent_ -= request->is_urgent ? 1 : 0;
    taken.push_back(std::move(request));
  }

  std::map<int, std::deque<RequestPtr>, std::greater<>> by_priority_;
  std::int64_t rows_ = 0, requests_ = 0;
  std::size_t abortable_ = 0;
  std::size_t urgent_ = 0;
};

}  // namespace troupe::detail
