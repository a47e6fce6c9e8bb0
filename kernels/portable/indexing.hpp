// Kernels that fetch rows or elements by index, or make rows from an index.
#pragma once

#include <bit>

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// Rows of any type.
struct ByteRows {
  explicit ByteRows(const View& view)
      : data(view.data),
        count(view.size(0)),
        bytes(view.size(1) * static_cast<Index>(size_of(view.type))),
        stride(view.stride(0) * static_cast<Index>(size_of(view.type))) {}
  // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): it takes a skipped row for a null view.
  TROUPE_SHARED std::byte* operator[](Index row) const { return data + (row * stride); }
  /// For `RowMoves`.
  std::uintptr_t address_bits() const {
    return reinterpret_cast<std::uintptr_t>(data) | stride | bytes;
  }

  std::byte* data;
  Index count, bytes, stride;
};

struct GatherRow {
  ByteRows out, table;
  Indices indices;

  TROUPE_SHARED RowMove operator()(Index row) const {
    const Index index = indices[row];
    return {out[row], indices.accept(index) ? table[index] : nullptr};
  }
};

template <class Machine>
void run(Machine& machine, const op::GatherRows& gather, Views views, Flag* flag) {
  const auto own = named(gather, views);
  const ByteRows out(own.out), table(own.table);
  machine.move_rows({out.count, out.bytes, out.address_bits() | table.address_bits()},
                    GatherRow{out, table, Indices(own.indices, table.count, flag)});
}

/// A job takes several elements, a warp's width apart, and has their loads in flight together. T is
/// an unsigned integer of the type's size.
template <class T>
struct GatherElements {
  static constexpr int each = 8, apart = 32;

  /// Along the outer, the indexed and the inner axis.
  struct Triple {
    Index outer, along, inner;
  };
  static Triple strides_of(const View& view) {
    return {view.stride(0), view.stride(1), view.stride(2)};
  }
  TROUPE_SHARED Triple place_of(Index at) const {
    const Index line = at / inner;
    return {line / count, line % count, at % inner};
  }

  TROUPE_SHARED void operator()(Index job) const {
    const Index first = (job / apart * apart * each) + (job % apart);
    const auto left = static_cast<int>(lesser_of<Index>(total - first, apart * each));
    std::array<Index, each> chosen, offsets;
    Triple at = place_of(first);
    TROUPE_UNROLL
    for (int k = 0; k < each; ++k) {
      const Index place = (at.outer * of_indices.outer) + (at.along * of_indices.along) +
                          (at.inner * of_indices.inner);
      chosen[k] = k * apart < left ? indices[place] : 0;
      offsets[k] = (at.outer * of_in.outer) + (at.inner * of_in.inner);
      advance(at);
    }
    std::array<T, each> values{};
    TROUPE_UNROLL
    for (int k = 0; k < each; ++k) {
      if (k * apart < left && indices.accept(chosen[k]))
        values[k] = in[offsets[k] + (chosen[k] * of_in.along)];
    }
    TROUPE_UNROLL
    for (int k = 0; k < each; ++k) {
      if (k * apart < left) out[first + (k * apart)] = values[k];
    }
  }

  TROUPE_SHARED void advance(Triple& at) const {
    at = {at.outer + step.outer, at.along + step.along, at.inner + step.inner};
    if (at.inner >= inner) at = {at.outer, at.along + 1, at.inner - inner};
    if (at.along >= count) at = {at.outer + 1, at.along - count, at.inner};
  }

  T* out;
  const T* in;
  /// With a stride of 1.
  Indices indices;
  Triple of_in, of_indices;
  Index total, count, inner;
  Triple step = place_of(apart);
};

template <class Machine>
void run(Machine& machine, const op::GatherAlong& gather, Views views, Flag* flag) {
  const auto own = named(gather, views);
  const View &out = own.out, &in = own.in;
  Indices indices(own.indices, in.size(1), flag);
  indices.stride = 1;
  with_bits(out.type, [&]<class T>(T) {
    using Job = GatherElements<T>;
    const Index total = out.layout.count();
    machine.each(divide_up(total, Job::each * Job::apart) * Job::apart,
                 Job{out.as<T>(), in.as<T>(), indices, Job::strides_of(in),
                     Job::strides_of(own.indices), total, out.size(1), out.size(2)});
  });
}

/// One frame of one row's context.
struct ExpandFrame {
  ByteRows out, in;
  Index frames;

  TROUPE_SHARED RowMove operator()(Index job) const {
    const Index row = job / frames;
    const Index frame = job % frames;
    return {out[row] + (frame * in.bytes),
            in[lesser_of(greater_of(row + frame - (frames / 2), Index{0}), in.count - 1)]};
  }
};

template <class Machine>
void run(Machine& machine, const op::ExpandFrames& expand, Views views, Flag* /*flag*/) {
  const auto own = named(expand, views);
  const ByteRows out(own.out), in(own.in);
  const Index frames = out.bytes / in.bytes;
  machine.move_rows({in.count * frames, in.bytes, out.address_bits() | in.address_bits()},
                    ExpandFrame{out, in, frames});
}

/// A pack may run on into the next rows. T is an unsigned integer of the type's size.
template <class T>
struct OneHotPack {
  static constexpr int n = pack_size<T>;
  Indices labels;
  Index rows;
  T one;

  TROUPE_SHARED Pack<T, n> operator()(Index number) const {
    unsigned ones = 0;
    Index row = number * n / labels.limit;
    // Where the row starts, from the pack's first element.
    for (Index start = (row * labels.limit) - (number * n); start < n && row < rows;
         start += labels.limit) {
      const Index label = labels[row++];
      if (labels.accept(label) && start + label >= 0 && start + label < n)
        ones |= 1U << (start + label);
    }
    Pack<T, n> pack;
    TROUPE_UNROLL
    for (int j = 0; j < n; ++j) pack.at[j] = (ones >> j & 1) != 0 ? one : T{};
    return pack;
  }
};

template <class Machine>
void run(Machine& machine, const op::OneHot& one_hot, Views views, Flag* flag) {
  const auto own = named(one_hot, views);
  const View& out = own.out;
  with_bits(out.type, [&]<class T>(T one) {
    with_type(out.type, [&]<class Own>(Own) {
      if constexpr (sizeof(Own) == sizeof(T)) one = std::bit_cast<T>(narrow<Own>(1));
    });
    machine.generate(out.as<T>(), out.layout.count(),
                     OneHotPack<T>{Indices(own.indices, out.size(1), flag), out.size(0), one});
  });
}

}  // namespace troupe::detail::kernels
