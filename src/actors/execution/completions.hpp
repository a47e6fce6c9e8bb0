// What a worker does when device work finishes, and the failures that `synchronize` must report.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "actors/execution/timeline.hpp"
#include "core/failure.hpp"

namespace troupe::detail {

/// Where a command stands in its worker's order.
struct Position {
  std::uint64_t sequence = 0;
  int stream = 0;
  bool is_private = false;
};

class Completions {
 public:
  /// Gets null, or the failure of the worker if that came before the work finished.
  using Action = std::function<void(const FailurePtr& fatal)>;

  explicit Completions(Timeline& timeline) : timeline_(timeline) {}

  /// Actions on one lane run in the order they were added, which must be that of their points.
  void after(Point point, Action action);
  /// The same, but it adds no event, so the action may run some work later.
  void after_lazily(Point point, Action action);
  /// Runs after the single-lane actions of these points.
  void after_all(std::vector<Point> points, Action action);
  /// Closes the verdict once its command has finished, and notes a failure. It adds no event.
  /// `abort` fails the verdict only if it was `made_here`, since one that came from an input also
  /// stands for other data.
  void settle_after(Point point, VerdictPtr verdict, Position position, bool made_here);

  /// Runs the actions that are due. True if there were any.
  bool run_due();
  void abort(const FailurePtr& fatal);
  bool empty() const { return count_ == 0 && joint_.empty(); }
  std::size_t joint_count() const { return joint_.size(); }

  /// The command at `position` failed, or was skipped.
  void note(const FailurePtr& failure, Position position);
  /// A future carries this failure now. If the user sees it there, `take` leaves it out.
  void hand_over(const FailurePtr& failure, std::uint64_t sequence);
  /// Forgets the failures before `sequence`, on one stream or on all. Returns the first, and
  /// reports the others as unobserved.
  FailurePtr take(std::uint64_t sequence, std::optional<int> stream);

 private:
  struct Entry {
    std::uint64_t tick;
    VerdictPtr verdict;
    Position position;
    Action action;
    bool made_here = false;
  };
  struct Joint {
    std::vector<Point> points;
    Action action;
  };
  struct Note {
    FailurePtr failure;
    int stream;
    std::uint64_t first, last;
    bool handed_over;
    bool stale() const { return handed_over && failure->observed(); }
  };

  void add(Lane lane, Entry entry);

  Timeline& timeline_;
  std::deque<std::deque<Entry>> by_lane_;
  std::size_t count_ = 0;
  std::vector<Joint> joint_;
  std::vector<Note> notes_;
  /// The latest ones. A command's note may come after a later command has handed its failure over.
  std::deque<std::pair<std::weak_ptr<Failure>, std::uint64_t>> handed_over_;
};

}  // namespace troupe::detail
