// A worker's streams and events: how far each lane has come, and making one wait for another.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include "core/streams.hpp"
#include "device/device.hpp"
#include "schedule/hazards.hpp"

namespace troupe::detail {

/// A point on one worker's lane, in the form in which another worker can wait for it.
struct RemotePoint {
  EventRef event;
  int worker = 0;
  Lane lane = 0;
};

class Timeline {
 public:
  /// With `every_op`, each piece of work gets an event.
  Timeline(Device& device, int worker, bool every_op)
      : device_(device), worker_(worker), every_op_(every_op) {}

  /// The lane of one of this worker's streams, which is made on first use.
  Lane lane_of(int stream);
  /// Empty until a collective has used it.
  std::optional<Lane> collective_lane() const { return collective_lane_; }
  /// Makes the collectives' stream wait for `events`, but only when it is next used. They must
  /// follow any that were given here before.
  void order_next_collective(std::vector<EventRef> events) {
    before_next_collective_ = std::move(events);
  }
  /// Records an event after the latest collectives, if they have none yet.
  void watch_collectives() {
    if (collective_lane_) watch(tail(*collective_lane_));
  }
  /// Makes the user's streams up to `count`.
  void reserve(int count, bool blocking);
  DeviceStream& stream(Lane lane) { return *lanes_[lane].stream; }
  bool is_own(Lane lane) const { return lanes_[lane].stream != nullptr; }
  std::vector<DeviceStream*> streams() const;

  /// Call this after enqueueing a piece of work on one's own lane.
  Point advance(Lane lane, const char* name = "a wait");
  /// Registers a point of another worker's, so that this one can wait for it. Those of one lane
  /// must come in order.
  Point adopt(const RemotePoint& remote_point);
  Point tail(Lane lane) const { return {lane, lanes_[lane].issued}; }
  /// The end of every lane that has unfinished work.
  std::vector<Point> tails() const;

  /// Makes later work on `lane` follow `point`. Issues a wait, and returns true, only if that is
  /// not already so.
  bool order(Lane lane, Point point);
  void order(Lane lane, const EventRef& event);
  /// An event at or soon after `point`, so that `poll` will see it pass. Null if it has.
  EventRef watch(Point point);
  /// Watches the end of every lane.
  void watch_all();
  RemotePoint remote_point(Point point) { return {watch(point), worker_, point.lane}; }
  /// Records a timed event as a piece of work of its own.
  EventRef stamp(Lane lane);

  /// Asks the device what has finished. True if there is news.
  bool poll();
  bool finished(Point point) const { return point.tick <= finished_[point.lane]; }
  std::span<const std::uint64_t> finished_ticks() const { return finished_; }
  std::uint64_t in_flight(Lane lane) const { return lanes_[lane].issued - finished_[lane]; }
  bool idle() const;

  /// "stream 0", or for another worker's lane, "worker 1".
  const std::string& name_of(Lane lane) const { return lanes_[lane].name; }
  /// "3 ops on stream 0, from matmul to add".
  std::string describe(Lane lane) const;
  /// A lane whose oldest event has been pending for longer than `limit`. Call it now and then: an
  /// event counts from the first call that sees it.
  std::optional<Lane> stalled_for(std::chrono::duration<double> limit,
                                  std::chrono::steady_clock::time_point now);

  /// If set, it is told of each wait, for a trace.
  std::function<void(Lane, const DeviceEvent&)> on_wait;

 private:
  struct Marker {
    std::uint64_t tick;
    EventRef event;
    std::optional<std::chrono::steady_clock::time_point> first_seen{};
  };
  struct LaneState {
    std::string name;
    /// Null for another worker's lane.
    std::unique_ptr<DeviceStream> stream;
    std::uint64_t issued = 0;
    std::deque<Marker> markers;
    /// For each other lane, the latest tick that this one has waited for.
    std::vector<std::uint64_t> follows;
    /// The worker, lane and tick of the latest event that it has waited for.
    std::tuple<int, Lane, std::uint64_t> last_awaited;
    /// The beginnings of the latest ops' names, by tick.
    std::array<std::array<char, 32>, 512> labels{};
  };
  struct FreeEvents {
    std::mutex mutex;
    std::array<std::vector<DeviceEvent*>, 2> by_timing;
  };

  Lane add_lane(std::unique_ptr<DeviceStream> stream, std::string name);
  EventRef record(Lane lane, bool timed);

  Device& device_;
  int worker_;
  bool every_op_;
  std::vector<std::unique_ptr<DeviceEvent>> events_;
  std::shared_ptr<FreeEvents> free_events_ = std::make_shared<FreeEvents>();
  std::deque<LaneState> lanes_;
  std::vector<std::uint64_t> finished_;
  std::vector<Lane> user_lanes_;
  std::optional<Lane> collective_lane_;
  std::vector<EventRef> before_next_collective_;
  std::map<int, Lane> side_lanes_;
  std::map<std::pair<int, Lane>, Lane> foreign_lanes_;
};

}  // namespace troupe::detail
