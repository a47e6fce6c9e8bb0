// What portable kernels are written against.
//
// A portable kernel is one function for both back ends. It gets a `Machine`, which offers:
//   each(n, body)              calls body(i) for i in [0, n), in any order
//   rows(n, columns, body)     calls body(team, row) on every thread of one team for each row
//   sorted(n, make)            an array of the `SortItem`s make(i), in rising order
// A team has `lane` and `size`, and `sum(x)`, `max(x)` and `reduce(x, merge)` over its threads. On
// the host, a team is one thread.
#pragma once

#include <span>

#include "core/op.hpp"
#include "kernels/numeric.hpp"

namespace troupe::detail::kernels {

using Views = std::span<const View>;

/// A matrix with adjacent columns.
template <class T>
struct Rows {
  explicit Rows(const View& view)
      : data(view.as<T>()), count(view.size(0)), columns(view.size(1)), stride(view.stride(0)) {}
  TROUPE_SHARED T* operator[](Index row) const { return data + (row * stride); }

  T* data;
  Index count, columns, stride;
};

/// A vector with any stride.
template <class T>
struct Strided {
  explicit Strided(const View& view) : data(view.as<T>()), stride(view.stride(0)) {}
  TROUPE_SHARED T& operator[](Index at) const { return data[at * stride]; }

  T* data;
  Index stride;
};

/// Ordered by its fields in turn. The position makes the order total, so a sort repeats exactly.
struct SortItem {
  Index group;
  std::uint64_t key;
  Index position;

  friend TROUPE_SHARED bool operator<(const SortItem& a, const SortItem& b) {
    if (a.group != b.group) return a.group < b.group;
    return a.key != b.key ? a.key < b.key : a.position < b.position;
  }
};

/// A vector of indices of any integer type, each of which must be below `limit`.
struct Indices {
  Indices(const View& view, Index limit, Flag* flag)
      : data(view.data), type(view.type), stride(view.stride(0)), limit(limit), flag(flag) {}

  TROUPE_SHARED Index operator[](Index at) const { return load<Index>(data, type, at * stride); }
  /// Raises the flag if `index` is out of range. A device-side assert would kill the process.
  TROUPE_SHARED bool accept(Index index) const {
    if (index >= 0 && index < limit) return true;
    flag->value = index;
    flag->raised = 1;
    return false;
  }

  const void* data;
  DType type;
  Index stride, limit;
  Flag* flag;
};

}  // namespace troupe::detail::kernels
