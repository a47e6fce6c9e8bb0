// The greatest elements of each row: by one pass for each if they are few, or else by sorting.
#pragma once

#include <cstring>

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// Lower for a greater value, and lowest for NaN. The two zeros are equal.
template <class W>
TROUPE_SHARED std::uint64_t falling_key(W value) {
  constexpr std::uint64_t sign = std::uint64_t{1} << 63;
  if constexpr (std::is_integral_v<W>) {
    return ~(static_cast<std::uint64_t>(value) ^ sign);
  } else {
    if (is_nan(value)) return 0;
    const double canonical = value + W{0};
    std::uint64_t bits = 0;
    memcpy(&bits, &canonical, sizeof(bits));
    return (bits & sign) != 0 ? bits : ~(bits | sign);
  }
}

template <class T>
struct TopK {
  Rows<T> values;
  Rows<Index> positions;
  Rows<T> in;

  TROUPE_SHARED SortItem item(Index row, Index column) const {
    return {row, falling_key(widen(in[row][column])), column};
  }
  TROUPE_SHARED void place(Index rank, const SortItem& winner) const {
    values[winner.group][rank] = in[winner.group][winner.position];
    positions[winner.group][rank] = winner.position;
  }
};

template <class T>
struct TopKByPasses : TopK<T> {
  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    SortItem last{row, 0, -1};
    for (Index rank = 0; rank < this->values.columns; ++rank) {
      SortItem best{row, ~std::uint64_t{0}, this->in.columns};
      for (Index j = team.lane; j < this->in.columns; j += team.size) {
        const SortItem candidate = this->item(row, j);
        if (last < candidate && candidate < best) best = candidate;
      }
      last = team.reduce(best, [](const SortItem& a, const SortItem& b) { return b < a ? b : a; });
      if (team.lane == 0) this->place(rank, last);
    }
  }
};

template <class T>
struct TopKItem : TopK<T> {
  TROUPE_SHARED SortItem operator()(Index at) const {
    return this->item(at / this->in.columns, at % this->in.columns);
  }
};

template <class T>
struct TopKFromSorted : TopK<T> {
  const SortItem* items;

  TROUPE_SHARED void operator()(Index at) const {
    const Index rank = at % this->values.columns;
    this->place(rank, items[(at / this->values.columns * this->in.columns) + rank]);
  }
};

template <class Machine>
void run(Machine& machine, const op::TopK& /*top*/, Views views, Flag* /*flag*/) {
  constexpr Index most_passes = 64;
  with_number(views[0].type, [&]<class T>(T) {
    const TopK<T> job{Rows<T>(views[0]), Rows<Index>(views[1]), Rows<T>(views[2])};
    if (job.values.columns <= most_passes) {
      machine.rows(job.in.count, job.in.columns, TopKByPasses<T>{job});
    } else {
      const SortItem* items = machine.sorted(job.in.count * job.in.columns, TopKItem<T>{job});
      machine.each(job.in.count * job.values.columns, TopKFromSorted<T>{job, items});
    }
  });
}

}  // namespace troupe::detail::kernels
