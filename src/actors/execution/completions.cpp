// Runs completion actions in order, and keeps the list of unreported failures short.
#include "actors/execution/completions.hpp"

#include <algorithm>
#include <utility>

namespace troupe::detail {
namespace {

// `synchronize` throws only the first. A failure that gets no note is still reported when its last
// holder goes, unless somebody has seen it by then.
constexpr std::ptrdiff_t max_notes_per_stream = 16;

}  // namespace

void Completions::add(Lane lane, Entry entry) {
  if (lane >= by_lane_.size()) by_lane_.resize(lane + 1);
  by_lane_[lane].push_back(std::move(entry));
  ++count_;
}

void Completions::after_lazily(Point point, Action action) {
  add(point.lane, {point.tick, nullptr, {}, std::move(action)});
}

void Completions::after(Point point, Action action) {
  after_lazily(point, std::move(action));
  timeline_.watch(point);
}

void Completions::after_all(std::vector<Point> points, Action action) {
  joint_.push_back({std::move(points), std::move(action)});
  for (const Point point : joint_.back().points) timeline_.watch(point);
}

void Completions::settle_after(Point point, VerdictPtr verdict, Position position, bool made_here) {
  add(point.lane, {point.tick, std::move(verdict), position, nullptr, made_here});
}

bool Completions::run_due() {
  bool ran = false;
  for (Lane lane = 0; count_ != 0 && lane < by_lane_.size(); ++lane) {
    std::deque<Entry>& entries = by_lane_[lane];
    while (!entries.empty() && timeline_.finished({lane, entries.front().tick})) {
      // The entry stays listed while it runs, so that `abort` finds it if it throws.
      const Entry& entry = entries.front();
      if (entry.action) {
        entry.action(nullptr);
      } else if (const FailurePtr failure = entry.verdict->settle()) {
        note(failure, entry.position);
      }
      entries.pop_front();
      --count_;
      ran = true;
    }
  }
  for (std::size_t i = 0; i < joint_.size();) {
    if (std::ranges::all_of(joint_[i].points, [&](Point at) { return timeline_.finished(at); })) {
      joint_[i].action(nullptr);
      joint_.erase(joint_.begin() + static_cast<std::ptrdiff_t>(i));
      ran = true;
    } else {
      ++i;
    }
  }
  return ran;
}

void Completions::abort(const FailurePtr& fatal) {
  count_ = 0;
  for (const std::deque<Entry>& entries : std::exchange(by_lane_, {})) {
    for (const Entry& entry : entries) {
      if (entry.action) {
        entry.action(fatal);
      } else if (entry.made_here) {
        entry.verdict->fail(fatal);
      }
    }
  }
  for (const Joint& joint : std::exchange(joint_, {})) joint.action(fatal);
}

void Completions::note(const FailurePtr& failure, Position position) {
  if (position.is_private) return;
  std::erase_if(notes_, [](const Note& note) { return note.stale(); });
  const bool handed_over = std::ranges::any_of(handed_over_, [&](const auto& each) {
    return position.sequence <= each.second && each.first.lock() == failure;
  });
  const auto known = std::ranges::find_if(notes_, [&](const Note& note) {
    return note.failure == failure && note.stream == position.stream;
  });
  if (known != notes_.end()) {
    known->first = std::min(known->first, position.sequence);
    known->handed_over = position.sequence <= known->last ? known->handed_over : handed_over;
    known->last = std::max(known->last, position.sequence);
    return;
  }
  if (std::ranges::count(notes_, position.stream, &Note::stream) == max_notes_per_stream) {
    const auto seen = std::find_if(notes_.rbegin(), notes_.rend(), [&](const Note& note) {
      return note.stream == position.stream && note.failure->observed();
    });
    if (seen == notes_.rend()) return;
    notes_.erase(std::next(seen).base());
  }
  notes_.push_back({failure, position.stream, position.sequence, position.sequence, handed_over});
}

void Completions::hand_over(const FailurePtr& failure, std::uint64_t sequence) {
  if (std::ssize(handed_over_) == max_notes_per_stream) handed_over_.pop_front();
  handed_over_.emplace_back(failure, sequence);
  for (Note& note : notes_) {
    if (note.failure == failure && note.last <= sequence) note.handed_over = true;
  }
}

FailurePtr Completions::take(std::uint64_t sequence, std::optional<int> stream) {
  std::erase_if(notes_, [](const Note& note) { return note.stale(); });
  std::ranges::sort(notes_, {}, &Note::first);
  FailurePtr first;
  for (Note& note : notes_) {
    if (note.first >= sequence || (stream && note.stream != *stream)) continue;
    if (!first) first = note.failure;
    // A future that carries a failure will report it, or else let go of it.
    if (note.failure != first && !note.handed_over) note.failure->report();
    note.first = sequence;
  }
  std::erase_if(notes_, [](const Note& note) { return note.last < note.first; });
  return first;
}

}  // namespace troupe::detail
