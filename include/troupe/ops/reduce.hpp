// Reductions over one axis or over everything. Their results repeat exactly from run to run.
//
// For a half type, the output may be f32: `sum(x, 0, into(wide))`. The result is then never rounded
// to the half type.
#pragma once

#include <troupe/core/reduce_op.hpp>
#include <troupe/tensor.hpp>

namespace troupe {

/// The axis to reduce. The result loses it.
struct Axis {
  Axis(int index) : index(index) {}
  int index;
  bool kept = false;
};

/// An axis that stays in the result, with size 1: `sub(x, max(x, keep(1)))`.
inline Axis keep(int index) {
  Axis axis(index);
  axis.kept = true;
  return axis;
}

/// Integers and bool sum to i64. The half types accumulate in f32.
Tensor sum(const Tensor& x, Axis axis, const Into& out = {});
Tensor sum(const Tensor& x, const Into& out = {});
/// For floating types. NaN if there are no elements.
Tensor mean(const Tensor& x, Axis axis, const Into& out = {});
Tensor mean(const Tensor& x, const Into& out = {});
/// The Euclidean norm, for floating types.
Tensor norm(const Tensor& x, Axis axis, const Into& out = {});
Tensor norm(const Tensor& x, const Into& out = {});

/// The running sums along an axis, in the type that `sum` would give.
Tensor cumsum(const Tensor& x, int axis = -1, const Into& out = {});

/// One row for each sequence of a floating `x`, whose first axis has their tokens end to end.
/// `starts` is as for `attention`. Padding is never read, and an empty sequence gives zeros.
Tensor pool_sequences(const Tensor& x, const Tensor& starts, Pooling kind = Pooling::mean,
                      const Into& out = {});

// NaN beats every number, ties go to the lowest position, and an empty axis throws. Positions are
// i64; over everything, they count in row-major order.

Tensor max(const Tensor& x, Axis axis, const Into& out = {});
Tensor max(const Tensor& x, const Into& out = {});
Tensor min(const Tensor& x, Axis axis, const Into& out = {});
Tensor min(const Tensor& x, const Into& out = {});
Tensor argmax(const Tensor& x, Axis axis, const Into& out = {});
Tensor argmax(const Tensor& x, const Into& out = {});
Tensor argmin(const Tensor& x, Axis axis, const Into& out = {});
Tensor argmin(const Tensor& x, const Into& out = {});

struct Ranked {
  Tensor values;
  Tensor positions;
};

/// `max` and `argmax` in one pass.
Ranked max_with_position(const Tensor& x, Axis axis, const Into& values = {},
                         const Into& positions = {});

/// The `k` greatest along an axis, greatest first, by the same rules as `max`.
Ranked top_k(const Tensor& x, std::int64_t k, int axis = -1, const Into& values = {},
             const Into& positions = {});

}  // namespace troupe
