// Adding, splitting and clearing marks.
#include "schedule/marks.hpp"

#include <algorithm>

namespace troupe::detail {

Footprint::Footprint(const Layout& layout, DType type)
    : layout(layout),
      type(type),
      range(layout.range(type)),
      solid(range.end - range.begin == layout.count() * size_of(type)) {}

void MarkSet::collect(Range range, Upstream& upstream) {
  std::erase_if(marks_, [](const Mark& mark) { return mark.verdict->good(); });
  for (const Mark& mark : marks_) {
    if (mark.range.overlaps(range)) upstream.add(mark.verdict);
  }
}

void MarkSet::add(const Footprint& where, const VerdictPtr& verdict, bool intact) {
  if (where.range.empty()) return;
  // A loop that keeps failing must not pile up marks. The first cause is the one worth keeping.
  const bool known = std::ranges::any_of(marks_, [&](const Mark& mark) {
    return mark.range == where.range && mark.verdict->failure() && (intact || !mark.intact) &&
           (!mark.pattern || mark.pattern->layout.same_places(where.layout));
  });
  if (known) return;
  marks_.push_back(
      {where.range, verdict, intact,
       where.solid ? nullptr : std::make_shared<const Pattern>(Pattern{where.layout, where.type})});
}

void MarkSet::add_undoable(const Footprint& where, bool updates, bool had_data,
                           const Verdict::Undoing& parts) {
  Upstream before;
  collect(where.range, before);
  // The old marks describe the data that is put back. They can stay if the command fails with them.
  const bool keeps_marks = updates || (!before.failure && before.can_fail_only_with_job());
  if (!keeps_marks) overwrite(where);
  add(where, parts.other, false);
  add(where, parts.undone, keeps_marks && had_data);
}

bool MarkSet::covers(const Footprint& where, const Mark& mark) {
  if (mark.pattern) {
    return mark.pattern->type == where.type && where.layout.includes(mark.pattern->layout);
  }
  const auto size = static_cast<Index>(size_of(where.type));
  const auto begin = static_cast<Index>(mark.range.begin);
  const auto end = static_cast<Index>(mark.range.end);
  const Index first = begin / size;
  return where.layout.includes(Layout::row_major({divide_up(end, size) - first}, first));
}

void MarkSet::overwrite(const Footprint& where) {
  if (where.solid) {
    cut(where.range);
  } else {
    std::erase_if(marks_,
                  [&](const Mark& mark) { return mark.verdict->good() || covers(where, mark); });
  }
}

MarkSet::Cleared MarkSet::clear(const Footprint& where) {
  Cleared cleared;
  for (const Mark& mark : marks_) {
    if (!mark.range.overlaps(where.range)) continue;
    if (const FailurePtr failure = mark.verdict->settle()) {
      if (!cleared.failure) cleared.failure = failure;
      cleared.intact = cleared.intact && mark.intact;
    }
  }
  overwrite(where);
  return cleared;
}

void MarkSet::cut(Range range) {
  for (std::size_t i = 0, count = marks_.size(); i < count; ++i) {
    const Range whole = marks_[i].range;
    if (!whole.overlaps(range)) continue;
    if (range.end < whole.end) {
      marks_.push_back(marks_[i]);
      marks_.back().range.begin = range.end;
    }
    marks_[i].range.end = range.begin;
  }
  std::erase_if(marks_,
                [](const Mark& mark) { return mark.range.empty() || mark.verdict->good(); });
}

}  // namespace troupe::detail
