// The greatest elements of each row, without sorting the others. A team holds a stretch of a row in
// its registers, and finds the k-th key by bisection. The winners of a long row's stretches meet in
// further rounds, and those of the last round are sorted.
#include "kernels/cuda/common.cuh"
#include "kernels/portable/top_k.hpp"

namespace troupe::detail::kernels {
namespace {

template <class Key>
struct alignas(2 * sizeof(Key)) Candidate {
  Key key;
  unsigned column;

  __device__ bool operator<(const Candidate& other) const {
    return key != other.key ? key < other.key : column < other.column;
  }
};

template <class Key>
struct Round {
  static constexpr int each = 64 / sizeof(Key);

  TopKRows rows;
  /// Null in the first round, and in the last.
  const Candidate<Key>* from;
  Candidate<Key>* to;
  /// For each row. Every stretch has k candidates at least.
  Index length, stretches;
  int team_size, key_bits, column_bits;
  /// k as a power of two.
  int sorted;
};

template <class Key>
using Held = std::array<Candidate<Key>, Round<Key>::each>;

template <class Key>
__device__ __forceinline__ Held<Key> load_stretch(const Round<Key>& round, const Team& team,
                                                  Index row, Index stretch) {
  const Index begin = stretch * round.length / round.stretches, first = begin + team.lane;
  const auto left = static_cast<int>(((stretch + 1) * round.length / round.stretches) - first);
  Held<Key> held;
#pragma unroll
  for (int i = 0; i < Round<Key>::each; ++i) {
    held[i] = {~Key{0}, ~0U};
    if (round.from != nullptr && i * team.size < left)
      held[i] = round.from[(row * round.length) + first + (i * team.size)];
  }
  if (round.from != nullptr) return held;
  with_stored_type(round.rows.type, [&](auto tag) {
    using T = decltype(tag);
    if constexpr (std::is_same_v<decltype(falling_key(tag)), Key>) {
      const T* x = static_cast<const T*>(round.rows.in) + (row * round.rows.stride) + first;
      std::array<T, Round<Key>::each> values;
#pragma unroll
      for (int i = 0; i < Round<Key>::each; ++i)
        values[i] = i * team.size < left ? x[i * team.size] : T{};
#pragma unroll
      for (int i = 0; i < Round<Key>::each; ++i) {
        if (i * team.size < left)
          held[i] = {falling_key(values[i]), static_cast<unsigned>(first + (i * team.size))};
      }
    }
  });
  return held;
}

template <class Number>
struct Cut {
  Number bound;
  int below;
};

// A bound with exactly `wanted` below it, or else the greatest with fewer.
template <class Number, class Key, class IsBelow>
__device__ __forceinline__ Cut<Number> bisect(const Team& team, const Held<Key>& held, int bits,
                                              int wanted, const IsBelow& is_below) {
  Cut<Number> cut{0, 0};
#pragma unroll 1
  for (int bit = bits - 1; bit >= 0 && cut.below != wanted; --bit) {
    const Number trial = cut.bound | (Number{1} << bit);
    int count = 0;
#pragma unroll
    for (const Candidate<Key>& each : held) count += is_below(each, trial) ? 1 : 0;
    count = team.sum(count);
    if (count <= wanted) cut = {trial, count};
  }
  return cut;
}

template <class Key>
__device__ __forceinline__ void bitonic_sort(const Team& team, Candidate<Key>* items, int count) {
  for (int span = 2; span <= count; span *= 2) {
    for (int distance = span / 2; distance > 0; distance /= 2) {
      team.synchronize();
      for (int pair = team.lane; pair < count / 2; pair += team.size) {
        const int low = (2 * pair) - (pair & (distance - 1));
        const Candidate<Key> a = items[low], b = items[low + distance];
        if ((b < a) != ((low & span) == 0)) continue;
        items[low] = b;
        items[low + distance] = a;
      }
    }
  }
  team.synchronize();
}

template <class Key>
__global__ void __launch_bounds__(max_block_threads)
    select_greatest(const __grid_constant__ Round<Key> round) {
  follow_predecessor();
  const Team team(round.team_size);
  const Index row = team.index() / round.stretches;
  if (row >= round.rows.positions.count) return;
  const auto k = static_cast<int>(round.rows.positions.columns);
  const Held<Key> held = load_stretch(round, team, row, team.index() % round.stretches);

  // Ties at the cut go to the lowest columns.
  const Cut<Key> keys = bisect<Key>(team, held, round.key_bits, k,
                                    [](auto each, Key bound) { return each.key < bound; });
  const auto wins_tie = [&](auto each, unsigned bound) {
    return each.key == keys.bound && each.column < bound;
  };
  const unsigned columns =
      bisect<unsigned>(team, held, round.column_bits, k - keys.below, wins_tie).bound;

  // Their order here depends on timing, but nothing depends on that.
  __shared__ std::array<int, block_threads / 2> counts;
  const unsigned number = threadIdx.x / team.size;
  Candidate<Key>* winners = round.to != nullptr
                                ? round.to + (team.index() * k)
                                : dynamic_shared<Candidate<Key>>() + (number * round.sorted);
  if (team.lane == 0) counts[number] = 0;
  team.synchronize();
#pragma unroll
  for (const Candidate<Key>& each : held) {
    if (each.key < keys.bound || wins_tie(each, columns))
      winners[atomicAdd(&counts[number], 1)] = each;
  }
  if (round.to != nullptr) return;
  for (int i = k + team.lane; i < round.sorted; i += team.size) winners[i] = {~Key{0}, ~0U};
  bitonic_sort(team, winners, round.sorted);
  for (int rank = team.lane; rank < k; rank += team.size)
    round.rows.place(row, rank, winners[rank].column);
}

template <class Key>
bool try_rounds(Queue& queue, const TopKRows& rows) {
  constexpr int each = Round<Key>::each;
  const Index k = rows.positions.columns, count = rows.positions.count;
  if (4 * k > Index{max_block_threads} * each || rows.columns >= Index{1} << 31) return false;
  // A round leaves a quarter of its candidates at most.
  const Index most =
      Index{each} * power_of_two(divide_up(4 * k, each), block_threads, max_block_threads);
  const Index room = rows.columns > most ? count * divide_up(rows.columns, most) * k : 0;
  auto* spaces =
      reinterpret_cast<Candidate<Key>*>(queue.scratch(2 * room * sizeof(Candidate<Key>)));
  Round<Key> round{rows,
                   nullptr,
                   nullptr,
                   rows.columns,
                   0,
                   0,
                   key_bits(rows.type),
                   static_cast<int>(std::bit_width(static_cast<std::uint64_t>(rows.columns))),
                   power_of_two(k, 1, 1 << 20)};
  do {
    round.stretches = divide_up(round.length, most);
    round.team_size = power_of_two(divide_up(divide_up(round.length, round.stretches), each), 1,
                                   max_block_threads);
    round.to = round.stretches == 1 ? nullptr : round.from == spaces ? spaces + room : spaces;
    Grid grid = Team::grid_for(count * round.stretches, round.team_size);
    if (round.to == nullptr)
      grid.shared_bytes = sizeof(Candidate<Key>) * (grid.threads / round.team_size) * round.sorted;
    launch_kernel(queue, select_greatest<Key>, grid, round);
    round.from = round.to;
    round.length = round.stretches * k;
  } while (round.to != nullptr);
  return true;
}

}  // namespace

bool try_top_k(Queue& queue, std::span<const View> views) {
  const TopKRows rows(views);
  return size_of(rows.type) == 8 ? try_rounds<std::uint64_t>(queue, rows)
                                 : try_rounds<std::uint32_t>(queue, rows);
}

}  // namespace troupe::detail::kernels
