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
  for (const Entry& entry : entries_) {
    if ((writes || entry.writes) && entry.range.overlaps(range)) add_point(points, entry.point);
  }
}

void AccessLog::add(Range range, bool writes, Point point) {
  if (range.empty()) return;
  // An entry can go if whatever conflicts with it conflicts with the new one, which follows it.
  std::erase_if(entries_, [&](const Entry& entry) {
    return range.contains(entry.range) &&
           (writes || (!entry.writes && entry.point.lane == point.lane));
  });
  entries_.push_back({range, point, writes});
}

void AccessLog::forget(std::span<const std::uint64_t> finished) {
  std::erase_if(entries_,
                [&](const Entry& entry) { return entry.point.tick <= finished[entry.point.lane]; });
}

}  // namespace troupe::detail
