// Read-after-write, write-after-read and write-after-write, by byte range.
#include "schedule/hazards.hpp"

namespace troupe::detail {

void add_point(std::vector<Point>& points, Point point) {
  const auto same = std::ranges::find(points, point.lane, &Point::lane);
  if (same == points.end()) {
    points.push_back(point);
  } else {
    same->tick = std::max(same->tick, point.tick);
  }
}

void AccessLog::conflicts(Range range, bool writes, std::vector<Point>& points) const {
  entries_.for_each(range, [&](const Entry& entry) {
    if (writes || entry.writes) add_point(points, entry.point);
  });
}

void AccessLog::add(Range range, bool writes, Point point) {
  if (range.empty()) return;
  // An entry can go where whatever conflicts with it conflicts with the new one, which follows it.
  entries_.cut(range, [&](const Entry& entry) {
    return writes || (!entry.writes && entry.point.lane == point.lane);
  });
  entries_.insert({range, point, writes});
}

void AccessLog::forget(std::span<const std::uint64_t> finished) {
  entries_.sweep(
      [&](const Entry& entry) { return entry.point.tick <= finished[entry.point.lane]; });
}

}  // namespace troupe::detail
