// The ops that decide whether an optimiser's step counts.
#pragma once

#include "core/ops/operands.hpp"

namespace troupe::detail::op {

/// An f32 scalar, the *latch*, then tensors whose data it ignores. The latch becomes 1 if work that
/// any of them depends on has failed, and otherwise stays as it is. The worker fills in the fields.
struct LatchFailure {
  /// That work's flags. The list is in pinned memory.
  const Flag* const* flags = nullptr;
  Index count = 0;

  static Outputs outputs() { return {.count = 1, .read = true}; }
};

/// Whether an optimiser's step counts, and the scalars that its update needs. As element-wise ops
/// on several types, this would be the longest chain in a small model's step.
struct DecideStep {
  /// Infinite for none.
  float clip_norm = 0;

  static Outputs outputs() { return {.count = 6}; }

  template <class T>
  struct Operands {
    /// A boolean, and f32 [2]: the gradient's factor, and the step's number.
    T &counts, &scalars;
    /// The tallies: i64, i64 [2] for those in all and in a row, f64, and the headers' sums in f64.
    T &steps, &skipped_steps, &mean_norm, &sums;
    /// The same four, which it also reads.
    T &old_steps, &old_skipped_steps, &old_mean_norm, &old_sums;
    /// In f32. The last has the loss, the items, and any further numbers to add up.
    T &norm, &latch, &rate, &header;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next(), next(), next(), next(), next(), next(),
            next(), next(), next(), next(), next(), next(), next()};
  }
};

}  // namespace troupe::detail::op
