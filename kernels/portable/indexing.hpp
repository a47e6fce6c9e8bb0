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
/// an unsigned integer of the type's size, and every place fits an `Offset`.
template <class T, class Offset>
struct GatherElements {
  static constexpr int each = 8, apart = 32;

  /// Along the outer, the indexed and the inner axis.
  struct Triple {
    TROUPE_SHARED Offset times(const Triple& strides) const {
      return (outer * strides.outer) + (along * strides.along) + (inner * strides.inner);
    }
    Offset outer, along, inner;
  };
  static Triple strides_of(const View& view) {
    return {static_cast<Offset>(view.stride(0)), static_cast<Offset>(view.stride(1)),
            static_cast<Offset>(view.stride(2))};
  }

  GatherElements(const op::ViewsOf<op::GatherAlong>& views, Flag* flag)
      : out(views.out.as<T>()),
        in(views.in.as<T>()),
        indices(views.indices, views.in.size(1), flag),
        of_in(strides_of(views.in)),
        of_indices(strides_of(views.indices)),
        total(static_cast<Offset>(views.out.layout.count())),
        count(static_cast<Offset>(views.out.size(1))),
        inner(static_cast<Offset>(views.out.size(2))),
        step(place_of(apart)) {
    indices.stride = 1;
  }
  Index jobs() const { return divide_up(static_cast<Index>(total), each * apart) * apart; }

  TROUPE_SHARED Triple place_of(Offset at) const {
    const Offset line = at / inner;
    return {line / count, line % count, at % inner};
  }

  TROUPE_SHARED void operator()(Index job) const {
    const auto first = static_cast<Offset>((job / apart * apart * each) + (job % apart));
    const auto exists = [&](int k) { return first + (k * apart) < total; };
    std::array<Offset, each> places, offsets;
    Triple at = place_of(first);
    TROUPE_UNROLL
    for (int k = 0; k < each; ++k) {
      places[k] = exists(k) ? at.times(of_indices) : 0;
      offsets[k] = Triple{at.outer, 0, at.inner}.times(of_in);
      at = {at.outer + step.outer, at.along + step.along, at.inner + step.inner};
      if (at.inner >= inner) at = {at.outer, at.along + 1, at.inner - inner};
      if (at.along >= count) at = {at.outer + 1, at.along - count, at.inner};
    }
    const std::array<Index, each> chosen = indices_at(places);
    std::array<T, each> values{};
    TROUPE_UNROLL
    for (int k = 0; k < each; ++k) {
      if (exists(k) && indices.accept(chosen[k]))
        values[k] = in[offsets[k] + (static_cast<Offset>(chosen[k]) * of_in.along)];
    }
    TROUPE_UNROLL
    for (int k = 0; k < each; ++k) {
      if (exists(k)) out[first + (k * apart)] = values[k];
    }
  }

  // The usual type is told from the others once for all.
  TROUPE_SHARED std::array<Index, each> indices_at(const std::array<Offset, each>& places) const {
    std::array<Index, each> chosen;
    if (indices.type == DType::i64) {
      TROUPE_UNROLL
      for (int k = 0; k < each; ++k) chosen[k] = static_cast<const Index*>(indices.data)[places[k]];
    } else {
      TROUPE_UNROLL
      for (int k = 0; k < each; ++k) chosen[k] = indices[places[k]];
    }
    return chosen;
  }

  T* out;
  const T* in;
  Indices indices;
  Triple of_in, of_indices;
  Offset total, count, inner;
  Triple step;
};

template <class Machine>
void run(Machine& machine, const op::GatherAlong& gather, Views views, Flag* flag) {
  const auto own = named(gather, views);
  const bool is_small = std::ranges::all_of(views, [](const View& view) {
    Index reach = 0;
    for (int axis = 0; axis < 3; ++axis) reach += view.size(axis) * view.stride(axis);
    return reach < Index{1} << 31;
  });
  with_bits(own.out.type, [&]<class T>(T) {
    const auto each = [&](const auto& job) { machine.each(job.jobs(), job); };
    is_small ? each(GatherElements<T, std::uint32_t>(own, flag))
             : each(GatherElements<T, std::uint64_t>(own, flag));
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
