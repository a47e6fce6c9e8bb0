// One row for each of the sequences that are packed end to end.
#pragma once

#include "kernels/portable/sequences.hpp"

namespace troupe::detail::kernels {

/// A team takes N columns of one sequence, and shares out its tokens. Or one thread takes them all.
template <class T, int N>
struct PoolColumns {
  using W = Wide<T>;

  TROUPE_SHARED void operator()(Index job) const { (*this)(LoneThread<false>{}, job); }

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    using Total = typename Team::template Total<W>;
    using Totals = std::array<Total, N>;
    const Index packs = in.columns / N, number = job / packs, column = job % packs * N;
    if (column == 0 && team.lane == 0) {
      check_start(starts, number);
      if (number + 1 == out.count) check_start(starts, out.count);
    }
    const auto tokens = static_cast<int>(in.count);
    Index begin = Sequences::within(starts, number, tokens),
          end = Sequences::within(starts, number + 1, tokens);
    if (kind == Pooling::first) end = lesser_of(end, begin + 1);
    if (kind == Pooling::last) begin = greater_of(begin, end - 1);

    const bool is_max = kind == Pooling::max;
    const auto merge = [is_max](Totals a, const Totals& b) {
      TROUPE_UNROLL
      for (int j = 0; j < N; ++j)
        a[j] = !is_max ? a[j] + b[j] : b[j] > a[j] || std::isnan(b[j]) ? b[j] : a[j];
      return a;
    };
    Totals totals;
    for (Total& total : totals) total = is_max ? -std::numeric_limits<Total>::infinity() : 0;
    for (Index token = begin + team.lane; token < end; token += team.size) {
      const Pack<T, N> pack = load_pack<N>(in[token] + column);
      Totals values;
      TROUPE_UNROLL
      for (int j = 0; j < N; ++j) values[j] = widen(pack.at[j]);
      totals = merge(totals, values);
    }
    totals = team.reduce(totals, merge);
    if (team.lane != 0) return;
    const auto divisor = static_cast<Total>(is_max ? 1 : end - begin);
    Pack<W, N> results;
    TROUPE_UNROLL
    for (int j = 0; j < N; ++j)
      results.at[j] = end > begin ? static_cast<W>(totals[j] / divisor) : 0;
    write_pack(out[number] + column, narrow_pack<T>(results));
  }

  Rows<T> out, in;
  Indices starts;
  Pooling kind;
};

template <class Machine>
void run(Machine& machine, const op::Pool& pool, Views views, Flag* flag) {
  const Index sequences = views[0].size(0), tokens = views[1].size(0);
  const bool reads_all = pool.kind == Pooling::mean || pool.kind == Pooling::max;
  with_floating(views[0].type, [&]<class T>(T) {
    const auto take = [&]<int N>(std::integral_constant<int, N> /*columns*/) {
      const PoolColumns<T, N> body{Rows<T>(views[0]), Rows<T>(views[1]),
                                   Indices(views[2], tokens + 1, flag), pool.kind};
      const Index jobs = sequences * (views[1].size(1) / N),
                  length = reads_all ? tokens / sequences : 1;
      // Lone threads read adjacent columns. That is best, if there are enough to fill a GPU.
      length <= 8 || (length <= 256 && jobs >= 1 << 16) ? machine.each(jobs, body)
                                                        : machine.rows(jobs, length, body);
    };
    constexpr int n = pack_size<T>;
    is_in_packs(views[0], n) && is_in_packs(views[1], n) ? take(std::integral_constant<int, n>{})
                                                         : take(std::integral_constant<int, 1>{});
  });
}

}  // namespace troupe::detail::kernels
