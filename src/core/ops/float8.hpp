// The only ops that see 8-bit floats as numbers.
#pragma once

#include "core/ops/operands.hpp"

namespace troupe::detail::op {

/// Both are contiguous, and have one shape. At least one is an 8-bit float.
struct Float8Cast {
  static Outputs outputs() { return {.count = 1}; }

  template <class T>
  struct Operands {
    T &out, &in;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next()};
  }
};

/// Divides rows by a scale that makes `largest`, their greatest magnitude, the type's greatest.
/// `scale` is an f32 scalar. `values` are like `in`, and `transposed` is [columns, rows or more],
/// filled up with zeros. Both are contiguous, and there is at least one.
struct Quantize {
  bool has_values = true, has_transposed = false;

  Outputs outputs() const { return {.count = has_values && has_transposed ? 3 : 2}; }

  template <class T>
  struct Operands {
    T &scale, *values, *transposed, &in, &largest;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(), next(has_values), next(has_transposed), next(), next()};
  }
};

/// A `Matmul` of 8-bit floats with one batch, times two f32 scalars. a is contiguous, and so is the
/// transpose of b. out has a half type or f32, and a bias has its type.
struct ScaledMatmul {
  /// The product is added to what out holds.
  bool adds = false;

  Outputs outputs() const { return {.count = 1, .read = adds}; }

  template <class T>
  struct Operands {
    T &out, &a, &b, *bias, &scale_a, &scale_b;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next(), next(), next(next.rest().size() == 3), next(), next()};
  }
};

}  // namespace troupe::detail::op
