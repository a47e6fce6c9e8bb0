// A request on its way through a server, and the queue that it waits in.
#pragma once

#include <deque>
#include <map>

#include <troupe/promise.hpp>
#include <troupe/server.hpp>

namespace troupe::detail {

using ServerClock = std::chrono::steady_clock;

struct Request {
  bool can_lapse() const { return options.deadline || options.cancel.stop_possible(); }
  bool has_lapsed(ServerClock::time_point now) const {
    return options.cancel.stop_requested() || (options.deadline && now > *options.deadline);
  }

  HostArrays inputs;
  std::int64_t rows;
  RequestOptions options;
  Promise<HostArrays> promise;
  ServerClock::time_point submitted;
  /// The sender makes room for the answer, since it is the one that will free it.
  HostArrays outputs{};
  bool answered = false;
  std::optional<Error> error{};
};

using RequestPtr = std::unique_ptr<Request>;
using Requests = std::vector<RequestPtr>;

/// By priority, and then by arrival.
class RequestQueue {
 public:
  std::int64_t rows() const { return rows_; }
  bool any_can_lapse() const { return lapsable_ != 0; }

  void push(RequestPtr request) {
    rows_ += request->rows;
    lapsable_ += request->can_lapse() ? 1 : 0;
    lines_[request->options.priority].push_back(std::move(request));
  }

  ServerClock::time_point oldest() const {
    ServerClock::time_point oldest = ServerClock::time_point::max();
    for (const auto& [priority, line] : lines_) {
      if (!line.empty()) oldest = std::min(oldest, line.front()->submitted);
    }
    return oldest;
  }

  /// Moves requests from the front, up to this many rows, and returns their rows.
  std::int64_t take(std::int64_t most, Requests& taken) {
    const std::int64_t before = rows_;
    for (auto line = lines_.begin(); line != lines_.end();) {
      for (std::deque<RequestPtr>& queue = line->second; !queue.empty(); queue.pop_front()) {
        if (before - rows_ + queue.front()->rows > most) return before - rows_;
        move_out(queue.front(), taken);
      }
      // The usual priority keeps its line, so that it is not made anew for each batch.
      line = line->first == 0 ? std::next(line) : lines_.erase(line);
    }
    return before - rows_;
  }

  void take_lapsed(ServerClock::time_point now, Requests& taken) {
    for (auto& [priority, line] : lines_) {
      std::erase_if(line, [&](RequestPtr& request) {
        if (!request->has_lapsed(now)) return false;
        move_out(request, taken);
        return true;
      });
    }
    std::erase_if(lines_, [](const auto& line) { return line.first != 0 && line.second.empty(); });
  }

 private:
  void move_out(RequestPtr& request, Requests& taken) {
    rows_ -= request->rows;
    lapsable_ -= request->can_lapse() ? 1 : 0;
    taken.push_back(std::move(request));
  }

  std::map<int, std::deque<RequestPtr>, std::greater<>> lines_;
  std::int64_t rows_ = 0;
  std::size_t lapsable_ = 0;
};

}  // namespace troupe::detail
