// Adding, splitting and clearing marks.
#include "schedule/marks.hpp"

#include <algorithm>

namespace troupe::detail {

namespace {

// The ranges of interleaved views all overlap, so a look at every mark would cost too much.
constexpr int most_compared = 64;

}  // namespace

Footprint::Footprint(const Layout& layout, DType type)
    : layout(layout),
      type(type),
      range(layout.range(type)),
      solid(range.end - range.begin == layout.count() * size_of(type)) {}

void MarkSet::collect(Range range, Upstream& upstream) {
  marks_.sweep([](const Mark& mark) { return mark.verdict->good(); });
  const Mark* first_failed = nullptr;
  int failures = 0;
  marks_.any_of(range, [&](const Mark& mark) {
    if (mark.verdict->open()) {
      upstream.add(mark.verdict);
    } else if (mark.verdict->failure()) {
      if (first_failed == nullptr || mark.number < first_failed->number) first_failed = &mark;
      ++failures;
    }
    return failures == most_compared;
  });
  if (first_failed != nullptr) upstream.add(first_failed->verdict);
}

void MarkSet::add(const Footprint& where, const VerdictPtr& verdict, bool intact) {
  if (where.range.empty()) return;
  // A loop that keeps failing must not pile up marks. The first cause is the one worth keeping.
  bool known = false;
  int compared = 0;
  marks_.any_of({where.range.begin, where.range.begin + 1}, [&](const Mark& mark) {
    known = mark.range == where.range && mark.verdict->failure() && (intact || !mark.intact) &&
            (!mark.pattern || mark.pattern->layout.same_places(where.layout));
    return known || ++compared == most_compared;
  });
  if (known) return;
  marks_.insert(
      {where.range, verdict, intact, ++added_,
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
  marks_.sweep([](const Mark& mark) { return mark.verdict->good(); });
  if (where.solid) {
    marks_.cut(where.range, [](const Mark& /*any*/) { return true; });
  } else {
    marks_.erase_if(where.range, [&](const Mark& mark) { return covers(where, mark); });
  }
}

MarkSet::Cleared MarkSet::clear(const Footprint& where) {
  Cleared cleared;
  std::uint64_t first = UINT64_MAX;
  marks_.for_each(where.range, [&](const Mark& mark) {
    const FailurePtr failure = mark.verdict->settle();
    if (!failure) return;
    if (mark.number < first) cleared.failure = failure;
    first = std::min(first, mark.number);
    cleared.intact = cleared.intact && mark.intact;
  });
  overwrite(where);
  return cleared;
}

}  // namespace troupe::detail
