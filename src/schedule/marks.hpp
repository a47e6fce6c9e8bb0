// Which bytes of a buffer hold the result of a failed command, or of one that may yet fail.
#pragma once

#include <memory>
#include <vector>

#include "core/failure.hpp"
#include "schedule/range_set.hpp"

namespace troupe::detail {

/// The elements that a view covers.
struct Footprint {
  Footprint(const Layout& layout, DType type);

  const Layout& layout;
  DType type;
  Range range;
  /// It covers every byte of its range.
  bool solid;
};

class MarkSet {
 public:
  struct Cleared {
    FailurePtr failure;
    /// Every failed command was skipped, so the data is what it was before them.
    bool intact = true;
  };

  bool empty() const { return marks_.empty(); }
  /// Adds the failures and open verdicts on `range` to `upstream`.
  void collect(Range range, Upstream& upstream);
  /// Marks the elements with `verdict`. `intact` says that the command never ran.
  void add(const Footprint& where, const VerdictPtr& verdict, bool intact);
  /// For a command that replaces or `updates` the elements, but puts them back if `parts.undone`
  /// fails. `had_data` says whether there was anything to put back.
  void add_undoable(const Footprint& where, bool updates, bool had_data,
                    const Verdict::Undoing& parts);
  /// The elements have been replaced. A view with gaps clears only marks on elements of its own.
  void overwrite(const Footprint& where);
  /// Returns the elements' failure, and clears marks as `overwrite` does. The commands that wrote
  /// them must have finished.
  Cleared clear(const Footprint& where);

 private:
  struct Pattern {
    Layout layout;
    DType type;
  };
  struct Mark {
    Range range;
    VerdictPtr verdict;
    bool intact;
    /// Earlier marks have lower numbers. Theirs is the cause that is reported.
    std::uint64_t number;
    /// Set if the view had gaps.
    std::shared_ptr<const Pattern> pattern;
  };

  static bool covers(const Footprint& where, const Mark& mark);

  RangeSet<Mark> marks_;
  std::uint64_t added_ = 0;
};

}  // namespace troupe::detail
