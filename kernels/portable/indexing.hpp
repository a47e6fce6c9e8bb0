// Kernels that move whole rows.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

template <class T>
struct GatherRow {
  Rows<T> out, table;
  Indices indices;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const Index index = indices[row];
    const bool valid = indices.accept(index);
    for (Index j = team.lane; j < out.columns; j += team.size) {
      out[row][j] = valid ? table[index][j] : T{};
    }
  }
};

struct alignas(16) Chunk {
  std::uint64_t low, high;
};

inline bool splits_into_chunks(const View& rows) {
  const auto bytes = static_cast<Index>(size_of(rows.type));
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(rows.data));
  return (address | (rows.size(1) * bytes) | (rows.stride(0) * bytes)) % sizeof(Chunk) == 0;
}

/// The same bytes, counted in units of T.
template <class T>
Rows<T> rows_in_units(const View& view) {
  Rows<T> rows(view);
  const auto bytes = static_cast<Index>(size_of(view.type));
  rows.columns = rows.columns * bytes / Index{sizeof(T)};
  rows.stride = rows.stride * bytes / Index{sizeof(T)};
  return rows;
}

/// Calls `visit` with the rows of both views, in the widest unit that they allow.
template <class Visit>
void with_units(const View& out, const View& in, const Visit& visit) {
  const auto call = [&]<class T>(T) { visit(rows_in_units<T>(out), rows_in_units<T>(in)); };
  if (splits_into_chunks(out) && splits_into_chunks(in)) {
    call(Chunk{});
  } else {
    with_bits(out.type, call);
  }
}

template <class Machine>
void run(Machine& machine, const op::GatherRows& /*gather*/, Views views, Flag* flag) {
  with_units(views[0], views[1], [&]<class T>(Rows<T> out, Rows<T> table) {
    machine.rows(out.count, out.columns,
                 GatherRow<T>{out, table, Indices(views[2], table.count, flag)});
  });
}

/// One frame of one row's context.
template <class T>
struct ExpandFrame {
  Rows<T> out, in;
  Index frames;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const Index row = job / frames;
    const Index frame = job % frames;
    const T* from = in[lesser_of(greater_of(row + frame - (frames / 2), Index{0}), in.count - 1)];
    T* to = out[row] + (frame * in.columns);
    for (Index j = team.lane; j < in.columns; j += team.size) to[j] = from[j];
  }
};

template <class Machine>
void run(Machine& machine, const op::ExpandFrames& /*expand*/, Views views, Flag* /*flag*/) {
  const Index frames = views[0].size(1) / views[1].size(1);
  with_units(views[0], views[1], [&]<class T>(Rows<T> out, Rows<T> in) {
    machine.rows(in.count * frames, in.columns, ExpandFrame<T>{out, in, frames});
  });
}

template <class T>
struct OneHotRow {
  Rows<T> out;
  Indices labels;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const Index label = labels[row];
    labels.accept(label);
    for (Index j = team.lane; j < out.columns; j += team.size)
      out[row][j] = narrow<T>(j == label ? 1 : 0);
  }
};

template <class Machine>
void run(Machine& machine, const op::OneHot& /*one_hot*/, Views views, Flag* flag) {
  with_number(views[0].type, [&]<class T>(T) {
    const Rows<T> out(views[0]);
    machine.rows(out.count, out.columns, OneHotRow<T>{out, Indices(views[1], out.columns, flag)});
  });
}

struct ByIndex {
  Indices indices;

  TROUPE_SHARED SortItem operator()(Index at) const {
    indices.accept(indices[at]);
    return {indices[at], 0, at};
  }
};

/// The indices are sorted, and the first of each run adds the whole run in its original order. So
/// there are no atomics, results repeat exactly, and a half type is rounded only once.
template <class T>
struct ScatterAddRun {
  Rows<T> table, rows;
  const SortItem* items;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index first) const {
    const Index target = items[first].group;
    const bool all_valid = items[0].group >= 0 && items[rows.count - 1].group < table.count;
    if (!all_valid || (first > 0 && items[first - 1].group == target)) return;
    for (Index j = team.lane; j < table.columns; j += team.size) {
      Wide<T> sum = widen(table[target][j]);
      for (Index i = first; i < rows.count && items[i].group == target; ++i) {
        sum = plus(sum, widen(rows[items[i].position][j]));
      }
      table[target][j] = narrow<T>(sum);
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::ScatterAddRows& /*scatter*/, Views views, Flag* flag) {
  const Index count = views[1].size(0);
  const SortItem* items = machine.sorted(count, ByIndex{Indices(views[2], views[0].size(0), flag)});
  with_number(views[0].type, [&]<class T>(T) {
    machine.rows(count, views[0].size(1),
                 ScatterAddRun<T>{Rows<T>(views[0]), Rows<T>(views[1]), items});
  });
}

}  // namespace troupe::detail::kernels
