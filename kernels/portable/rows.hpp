// What portable kernels are written against.
//
// A portable kernel is one function for both back ends. It gets a `Machine`, which offers:
//   each(n, body)               calls body(i) for i in [0, n), in any order
//   rows(n, columns, body)      calls body(team, row) on every thread of one team for each row
//   each_row(body)              runs a body of row_op.hpp
//   generate(out, n, make)      fills n adjacent elements with the packs make(i)
//   move_rows(moves, locate)    copies the row that locate(i) gives, for each i
//   scratch(bytes)              space for this op. A second call may move it
//   sorted(n, bits, make, more) the `SortPair`s make(i) by the low `bits` of their keys, and
//   stably,
//                               in scratch space. `make` may read the result of a call just like it
// A team has `lane` and `size`, and `sum(x)`, `max(x)`, `reduce(x, merge)` and `synchronize()` over
// its threads. On the host, a team is one thread.
#pragma once

#include <span>

#include "core/op.hpp"
#include "kernels/pack.hpp"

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

/// [batch, tokens, heads, size], with adjacent elements in each head.
template <class T>
struct Heads {
  explicit Heads(const View& view)
      : data(view.as<T>()),
        batch_stride(view.stride(0)),
        token_stride(view.stride(1)),
        head_stride(view.stride(2)) {}
  TROUPE_SHARED T* at(Index batch, Index token, Index head) const {
    return data + (batch * batch_stride) + (token * token_stride) + (head * head_stride);
  }

  T* data;
  Index batch_stride, token_stride, head_stride;
};

/// An element of a contiguous tensor of four axes, from the sizes of the last three.
struct PlaneElement {
  TROUPE_SHARED PlaneElement(Index at, Index height, Index width, Index depth)
      : outer(at / depth / width / height),
        y(at / depth / width % height),
        x(at / depth % width),
        inner(at % depth) {}

  Index outer, y, x, inner;
};

/// Whether every run along the last axis is made of whole, aligned packs of `n`.
inline bool is_in_packs(const View& view, int n) {
  Index steps = view.size(view.layout.rank() - 1);
  for (int axis = 0; axis + 1 < view.layout.rank(); ++axis)
    steps |= view.size(axis) > 1 ? view.stride(axis) : 0;
  return packs_align(view.data, view.type, steps, n);
}

/// A team of one. A GPU adds a long row up as a tree. One thread needs `ExtraBits` to be as
/// accurate.
template <bool ExtraBits>
struct LoneThread {
  template <class W>
  using Total =
      std::conditional_t<!ExtraBits, W,
                         std::conditional_t<std::is_same_v<W, double>, long double, double>>;
  static constexpr int lane = 0;
  static constexpr int size = 1;

  TROUPE_SHARED void synchronize() const {}
  template <class S, class Merge>
  TROUPE_SHARED S reduce(S value, const Merge& /*merge*/) const {
    return value;
  }
  template <class W>
  TROUPE_SHARED W sum(W value) const {
    return value;
  }
  template <class W>
  TROUPE_SHARED W max(W value) const {
    return value;
  }
};

struct SortPair {
  std::uint64_t key;
  Index value;
};

struct Sorted {
  const std::uint64_t* keys;
  const Index* values;
  /// The scratch space that was asked for besides.
  std::byte* more;
};

struct RowMoves {
  Index count, bytes;
  /// Every row's address is a multiple of the lowest bit of this.
  std::uintptr_t address_bits;
};

/// A row that has no `from` becomes zeros, and one that has no `to` is left out.
struct RowMove {
  std::byte* to;
  const std::byte* from;
};

/// A vector of indices of any integer type, each of which must be below `limit`.
struct Indices {
  Indices() = default;
  Indices(const View& view, Index limit, Flag* flag)
      : data(view.data), type(view.type), stride(view.stride(0)), limit(limit), flag(flag) {}

  TROUPE_SHARED Index operator[](Index at) const { return load<Index>(data, type, at * stride); }
  /// Raises the flag if `index` is out of range. A device-side assert would kill the process.
  TROUPE_SHARED bool accept(Index index, Index cause = Flag::bad_index) const {
    if (index >= 0 && index < limit) return true;
    refuse(index, cause);
    return false;
  }
  TROUPE_SHARED void refuse(Index index, Index cause) const {
    flag->value = index;
    flag->raised = cause;
  }

  const void* data = nullptr;
  DType type = DType::i64;
  Index stride = 0, limit = 0;
  Flag* flag = nullptr;
};

}  // namespace troupe::detail::kernels
