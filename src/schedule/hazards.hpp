// Which earlier work a new access to a buffer must follow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "schedule/range_set.hpp"

namespace troupe::detail {

/// One in-order sequence of device work, as one worker numbers them: a stream of its own, or
/// another worker's.
using Lane = std::uint32_t;

/// The moment at which a lane finishes its `tick`-th piece of work.
struct Point {
  Lane lane = 0;
  std::uint64_t tick = 0;
  friend bool operator==(Point, Point) = default;
};

/// Adds `point` to a set that keeps only the latest point of each lane.
void add_point(std::vector<Point>& points, Point point);

/// The accesses to one buffer that may not have finished.
class AccessLog {
 public:
  /// Adds to `points` every access that conflicts with this one.
  void conflicts(Range range, bool writes, std::vector<Point>& points) const;
  /// The access must have been ordered after its `conflicts`.
  void add(Range range, bool writes, Point point);
  /// `finished[lane]` is the last tick of that lane that is known to be over. A long log may keep
  /// such accesses for a while.
  void forget(std::span<const std::uint64_t> finished);
  bool touches(Range range) const {
    return entries_.any_of(range, [](const Entry& /*any*/) { return true; });
  }
  std::size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    Range range;
    Point point;
    bool writes;
  };
  RangeSet<Entry> entries_;
};

}  // namespace troupe::detail
