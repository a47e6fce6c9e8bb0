// Records as few events as it can, and issues as few waits.
#include "actors/execution/timeline.hpp"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

namespace troupe::detail {
namespace {

// With one stream, nothing needs an event after each op. One now and then shows what has finished.
constexpr std::uint64_t marker_interval = 32;

}  // namespace

Lane Timeline::add_lane(std::unique_ptr<DeviceStream> stream, std::string name) {
  finished_.push_back(0);
  lanes_.emplace_back().stream = std::move(stream);
  lanes_.back().name = std::move(name);
  return static_cast<Lane>(lanes_.size() - 1);
}

Lane Timeline::lane_of(int stream) {
  if (stream >= 0) {
    reserve(stream + 1, false);
    return user_lanes_[stream];
  }
  if (stream != collective_stream) {
    if (!side_lanes_.contains(stream))
      side_lanes_[stream] = add_lane(device_.make_stream(),
                                     fmt::format("side stream {}", first_side_stream - stream));
    return side_lanes_[stream];
  }
  if (!collective_lane_)
    collective_lane_ = add_lane(device_.make_stream(StreamKind::urgent), "the collectives' stream");
  const Lane lane = *collective_lane_;
  for (const EventRef& event : before_next_collective_) order(lane, event);
  before_next_collective_.clear();
  return lane;
}

void Timeline::reserve(int count, bool blocking) {
  while (std::ssize(user_lanes_) < count) {
    user_lanes_.push_back(
        add_lane(device_.make_stream(blocking ? StreamKind::blocking : StreamKind::plain),
                 fmt::format("stream {}", user_lanes_.size())));
  }
}

std::vector<DeviceStream*> Timeline::streams() const {
  std::vector<DeviceStream*> streams;
  for (const LaneState& state : lanes_) {
    if (state.stream) streams.push_back(state.stream.get());
  }
  return streams;
}

EventRef Timeline::record(Lane lane, bool timed) {
  DeviceEvent* event = nullptr;
  {
    const std::lock_guard lock(free_events_->mutex);
    auto& free_events = free_events_->by_timing[timed ? 1 : 0];
    if (!free_events.empty()) {
      event = free_events.back();
      free_events.pop_back();
    }
  }
  if (event == nullptr) event = events_.emplace_back(device_.make_event(timed)).get();
  device_.record(*event, stream(lane));
  event->lane = lane;
  event->tick = lanes_[lane].issued;
  EventRef lease(event, [free_events = free_events_, timed](DeviceEvent* returned) {
    const std::lock_guard lock(free_events->mutex);
    free_events->by_timing[timed ? 1 : 0].push_back(returned);
  });
  lanes_[lane].markers.push_back({lanes_[lane].issued, lease});
  return lease;
}

Point Timeline::advance(Lane lane, const char* name) {
  LaneState& state = lanes_[lane];
  const Point point{lane, ++state.issued};
  auto& label = state.labels[point.tick % state.labels.size()];
  std::strncpy(label.data(), name, label.size() - 1);
  // An event recorded later, on demand, would also wait for whatever was enqueued in between. So
  // where streams can overlap, every piece of work gets its own.
  if (every_op_ || user_lanes_.size() + side_lanes_.size() > 1 ||
      point.tick % marker_interval == 0) {
    record(lane, false);
  }
  return point;
}

EventRef Timeline::stamp(Lane lane) {
  LaneState& state = lanes_[lane];
  state.labels[++state.issued % state.labels.size()] = {"an event"};
  return record(lane, true);
}

Point Timeline::adopt(const RemotePoint& remote_point) {
  const std::pair key(remote_point.worker, remote_point.lane);
  auto known = foreign_lanes_.find(key);
  if (known == foreign_lanes_.end())
    known = foreign_lanes_
                .emplace(key, add_lane(nullptr, fmt::format("worker {}", remote_point.worker)))
                .first;
  LaneState& state = lanes_[known->second];
  state.markers.push_back({++state.issued, remote_point.event});
  return tail(known->second);
}

std::vector<Point> Timeline::tails() const {
  std::vector<Point> points;
  for (Lane lane = 0; lane < lanes_.size(); ++lane) {
    if (in_flight(lane) != 0) points.push_back(tail(lane));
  }
  return points;
}

bool Timeline::order(Lane lane, Point point) {
  if (point.lane == lane || finished(point)) return false;
  std::vector<std::uint64_t>& follows = lanes_[lane].follows;
  follows.resize(lanes_.size());
  if (follows[point.lane] >= point.tick) return false;
  order(lane, watch(point));
  follows[point.lane] = point.tick;
  return true;
}

void Timeline::order(Lane lane, const EventRef& event) {
  LaneState& state = lanes_[lane];
  // Another worker often offers an event that this one has given it, or has just had from it.
  const std::tuple where(event->owner().worker, event->lane, event->tick);
  if (event->tick != 0 && (std::exchange(state.last_awaited, where) == where ||
                           (event->owner().worker == worker_ && event->lane == lane)))
    return;
  // Small collectives in a row share an event, but none may come to depend on this wait.
  if (lane == collective_lane_) watch_collectives();
  device_.wait(stream(lane), *event);
  if (on_wait) on_wait(lane, *event);
}

std::string Timeline::describe(Lane lane) const {
  const LaneState& state = lanes_[lane];
  if (!is_own(lane))
    return fmt::format("{} of its buffers' uses by {}", in_flight(lane), state.name);
  const auto label = [&](std::uint64_t tick) {
    return state.issued - tick < state.labels.size()
               ? state.labels[tick % state.labels.size()].data()
               : "an op";
  };
  if (in_flight(lane) == 1) return fmt::format("{} on {}", label(state.issued), state.name);
  return fmt::format("{} ops on {}, from {} to {}", in_flight(lane), state.name,
                     label(finished_[lane] + 1), label(state.issued));
}

std::optional<Lane> Timeline::stalled_for(std::chrono::duration<double> limit,
                                          std::chrono::steady_clock::time_point now) {
  for (Lane lane = 0; lane < lanes_.size(); ++lane) {
    if (lanes_[lane].markers.empty()) watch(tail(lane));
    if (lanes_[lane].markers.empty()) continue;
    auto& first_seen = lanes_[lane].markers.front().first_seen;
    if (!first_seen) first_seen = now;
    if (now - *first_seen > limit) return lane;
  }
  return std::nullopt;
}

EventRef Timeline::watch(Point point) {
  if (finished(point)) return nullptr;
  const std::deque<Marker>& markers = lanes_[point.lane].markers;
  const auto first = std::ranges::lower_bound(markers, point.tick, {}, &Marker::tick);
  return first != markers.end() ? first->event : record(point.lane, false);
}

void Timeline::watch_all() {
  for (Lane lane = 0; lane < lanes_.size(); ++lane) watch(tail(lane));
}

bool Timeline::poll() {
  const auto has_passed = [&](const Marker& marker) { return device_.finished(*marker.event); };
  bool news = false;
  for (Lane lane = 0; lane < lanes_.size(); ++lane) {
    std::deque<Marker>& markers = lanes_[lane].markers;
    if (markers.empty() || !has_passed(markers.front())) continue;
    // A lane's events pass in order, and each question takes a lock in the driver.
    const auto end = markers.size() == 1 || has_passed(markers.back())
                         ? markers.end()
                         : std::partition_point(markers.begin() + 1, markers.end() - 1, has_passed);
    finished_[lane] = std::prev(end)->tick;
    markers.erase(markers.begin(), end);
    news = true;
  }
  return news;
}

bool Timeline::idle() const {
  for (Lane lane = 0; lane < lanes_.size(); ++lane) {
    if (in_flight(lane) != 0) return false;
  }
  return true;
}

}  // namespace troupe::detail
