// Reductions along rows and down columns. An axis too long for the threads that it would get is cut
// into parts, whose states a second kernel merges. There are no atomics, so results repeat exactly.
#include <numeric>

#include "kernels/cuda/common.cuh"
#include "kernels/reducers.hpp"

namespace troupe::detail::kernels {
namespace {

// Packs that a thread loads before it uses the first.
constexpr int in_flight = 4;

template <class W, class T, int N>
__device__ __forceinline__ void add_pack(const SumReducer<W>& reducer, W& state,
                                         const Pack<T, N>& pack, Index /*position*/) {
  W sum = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) reducer.add(sum, widen(pack.at[j]), 0);
  state = plus(state, sum);
}

template <class W, class T, int N>
__device__ __forceinline__ void add_pack(const NormReducer<W>& reducer,
                                         typename NormReducer<W>::State& state,
                                         const Pack<T, N>& pack, Index /*position*/) {
  W squares = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) squares += widen(pack.at[j]) * widen(pack.at[j]);
  // Nearly always, no square has overflowed, and any that has vanished would not have counted.
  if (squares >= reducer.least_medium * reducer.least_medium &&
      squares <= reducer.most_medium * reducer.most_medium) {
    state.medium += squares;
    return;
  }
#pragma unroll
  for (int j = 0; j < N; ++j) reducer.add(state, widen(pack.at[j]), 0);
}

// Finds the pack's winner with small indices, and touches the 64-bit position once.
template <class W, class T, int N>
__device__ __forceinline__ void add_pack(const ExtremeReducer<W>& reducer,
                                         typename ExtremeReducer<W>::State& state,
                                         const Pack<T, N>& pack, Index position) {
  W best = reducer.key(widen(pack.at[0]));
  int at = 0;
#pragma unroll
  for (int j = 1; j < N; ++j) {
    const W key = reducer.key(widen(pack.at[j]));
    if (reducer.beats(key, best)) {
      best = key;
      at = j;
    }
  }
  if (reducer.beats(best, state.key)) state = {best, position + at};
}

template <class R>
struct Merge {
  const R& reducer;
  __device__ auto operator()(typename R::State a, typename R::State b) const {
    return reducer.merge(a, b);
  }
};

// Partial states lie as [outer][part][inner]. A team merges the parts of one result.
template <class R>
__global__ void __launch_bounds__(max_block_threads)
    merge_parts(const __grid_constant__ R reducer, const typename R::State* states, Index parts,
                int team_size) {
  follow_predecessor();
  const ReducePlan& plan = reducer.plan;
  const Team team(team_size);
  const Index result = team.index();
  if (result >= plan.outer * plan.inner) return;
  states += (result / plan.inner * parts * plan.inner) + (result % plan.inner);
  auto state = reducer.start();
#pragma unroll 4
  for (Index part = team.lane; part < parts; part += team.size) {
    state = reducer.merge(state, states[part * plan.inner]);
  }
  state = team.reduce(state, Merge<R>{reducer});
  if (team.lane == 0) reducer.finish(state, result);
}

template <class R>
void launch_merge(Queue& queue, const R& reducer, const typename R::State* states, Index parts) {
  const int team = power_of_two(parts / in_flight, 1, max_block_threads);
  const Index results = reducer.plan.outer * reducer.plan.inner;
  launch_kernel(queue, merge_parts<R>, Team::grid_for(results, team), reducer, states, parts, team);
}

template <class R>
typename R::State* scratch_states(Queue& queue, Index count) {
  using State = typename R::State;
  return reinterpret_cast<State*>(queue.scratch(count * sizeof(State)));
}

template <class T, class R>
__global__ void __launch_bounds__(ShortRows::threads)
    reduce_short_rows(const __grid_constant__ R reducer, int rows_per_block) {
  follow_predecessor();
  __shared__ __align__(16) std::array<T, ShortRows::tile_bytes / sizeof(T)> tile;
  const ReducePlan& plan = reducer.plan;
  const int columns = static_cast<int>(plan.length);
  const Index top = Index{blockIdx.x} * rows_per_block;
  const int rows = static_cast<int>(lesser_of<Index>(rows_per_block, plan.outer - top));
  ShortRows::copy(tile.data(), static_cast<const T*>(plan.in) + (top * columns), rows * columns);
  __syncthreads();
  for (int row = static_cast<int>(threadIdx.x); row < rows; row += ShortRows::threads) {
    const T* x = &tile[row * columns];
    auto state = reducer.start();
#pragma unroll 2
    for (int j = 0; j < columns; ++j) reducer.add(state, widen(x[j]), j);
    reducer.finish(state, top + row);
  }
}

// A team takes one part of one row: loose elements up to the first aligned address, then packs.
template <class T, class R>
__global__ void __launch_bounds__(block_threads)
    reduce_rows(const __grid_constant__ R reducer, typename R::State* states, Index parts,
                int part_length, int team_size) {
  follow_predecessor();
  constexpr int n = pack_size<T>;
  const ReducePlan& plan = reducer.plan;
  const Team team(team_size);
  const Index row = parts == 1 ? team.index() : team.index() / parts;
  if (row >= plan.outer) return;
  const Index first = (team.index() - (row * parts)) * part_length;
  const int length = static_cast<int>(lesser_of<Index>(part_length, plan.length - first));
  const T* x = static_cast<const T*>(plan.in) + (row * plan.outer_stride) + first;

  const int head =
      min(length, static_cast<int>(-reinterpret_cast<std::uintptr_t>(x) % 16 / sizeof(T)));
  const int tail = length - ((length - head) % n);
  auto state = reducer.start();
#pragma unroll 1
  for (int j = team.lane; j < head; j += team.size) reducer.add(state, widen(x[j]), first + j);
  const int step = team.size * n;
#pragma unroll 1
  for (int j = head + (team.lane * n); j < tail; j += in_flight * step) {
    std::array<Pack<T, n>, in_flight> packs;
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (j + (i * step) < tail) packs[i] = load_pack<n>(x + j + (i * step));
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (j + (i * step) < tail) add_pack(reducer, state, packs[i], first + j + (i * step));
    }
  }
#pragma unroll 1
  for (int j = tail + team.lane; j < length; j += team.size) {
    reducer.add(state, widen(x[j]), first + j);
  }

  state = team.reduce(state, Merge<R>{reducer});
  if (team.lane != 0) return;
  if (parts == 1) {
    reducer.finish(state, row);
  } else {
    states[team.index()] = state;
  }
}

template <class T, class R>
void launch_rows(Queue& queue, const R& reducer) {
  const ReducePlan& plan = reducer.plan;
  if (ShortRows::fit(plan.in, plan.type, plan.length, plan.outer_stride)) {
    const int rows =
        ShortRows::rows_per_block(plan.type, plan.outer, plan.length, queue.sm_count());
    launch_kernel(queue, reduce_short_rows<T, R>,
                  {blocks_for(plan.outer, rows), ShortRows::threads}, reducer, rows);
    return;
  }
  // A warp takes up to 32 KiB where there is work for all of them, and down to 8 KiB where not.
  const Index warps = Index{queue.sm_count()} * 256;
  const Index bytes = plan.outer * plan.length * Index{sizeof(T)};
  const int part_length = power_of_two(bytes / warps, 8 << 10, 32 << 10) / sizeof(T);
  const Index parts = std::max<Index>(1, divide_up(plan.length, part_length));
  const int team = power_of_two(plan.length / (pack_size<T> * 2 * in_flight), 4, warp_threads);
  auto* states = parts > 1 ? scratch_states<R>(queue, plan.outer * parts) : nullptr;
  launch_kernel(queue, reduce_rows<T, R>, Team::grid_for(plan.outer * parts, team), reducer, states,
                parts, part_length, team);
  if (parts > 1) launch_merge(queue, reducer, states, parts);
}

// Rows whose width is no multiple of a pack are read `fold` at a time, as one line that is.
struct ColumnTiling {
  int fold = 1;
  Index width = 0;           // fold * inner
  int across = 0, down = 0;  // a block's threads
  unsigned strips = 0;       // blocks across a line
  unsigned parts = 0;        // blocks down
  Index lines = 0;
  Index part_lines = 0;
};

// A thread has registers for more where its states are small.
template <class R>
constexpr int lines_in_flight = sizeof(typename R::State) == 4 ? 2 * in_flight : in_flight;

// What one thread has gathered of N adjacent columns.
template <class T, int N, class R>
struct ColumnStates {
  __device__ __forceinline__ ColumnStates(const R& reducer, const ColumnTiling& tiling, Index outer,
                                          Index column)
      : reducer(reducer),
        tiling(tiling),
        x(static_cast<const T*>(reducer.plan.in) + (outer * reducer.plan.outer_stride) + column),
        line_stride(reducer.plan.step * tiling.fold) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      state[j] = reducer.start();
      row_in_line[j] =
          tiling.fold > 1 ? static_cast<int>(column + j) / static_cast<int>(reducer.plan.inner) : 0;
    }
  }

  __device__ __forceinline__ void add_lines(Index first, Index end) {
    const T* next = x + (first * line_stride);
    int left = (static_cast<int>(end - first) + tiling.down - 1) / tiling.down;
#pragma unroll 1
    for (; left >= lines_in_flight<R>; left -= lines_in_flight<R>) {
      add_round<lines_in_flight<R>>(next, first);
    }
#pragma unroll 1
    for (; left >= 2; left -= 2) add_round<2>(next, first);
    if (left == 1) add_round<1>(next, first);
  }

  template <int Lines>
  __device__ __forceinline__ void add_round(const T*& next, Index& line) {
    std::array<Pack<T, N>, Lines> packs;
#pragma unroll
    for (Pack<T, N>& pack : packs) {
      pack = load_pack<N>(next);
      next += line_stride * tiling.down;
    }
#pragma unroll
    for (const Pack<T, N>& pack : packs) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        reducer.add(state[j], widen(pack.at[j]), (line * tiling.fold) + row_in_line[j]);
      }
      line += tiling.down;
    }
  }

  // The last rows, which fill only part of a line.
  __device__ __forceinline__ void add_partial_line(Index line) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Index row = (line * tiling.fold) + row_in_line[j];
      if (row < reducer.plan.length) reducer.add(state[j], widen(x[(line * line_stride) + j]), row);
    }
  }

  const R& reducer;
  const ColumnTiling& tiling;
  const T* x;
  Index line_stride;
  std::array<typename R::State, N> state;
  std::array<int, N> row_in_line;
};

template <class T, int N, class R>
__global__ void __launch_bounds__(block_threads, sizeof(typename R::State) == 4 ? 4 : 2)
    reduce_columns(const __grid_constant__ R reducer, typename R::State* states,
                   const __grid_constant__ ColumnTiling tiling) {
  follow_predecessor();
  using State = typename R::State;
  __shared__ std::array<State, block_threads * N> of_thread;
  const ReducePlan& plan = reducer.plan;
  const int thread = static_cast<int>(threadIdx.x);
  const int y = thread / tiling.across;
  const unsigned band = blockIdx.x / tiling.strips;
  const Index outer = band / tiling.parts;
  const Index part = band % tiling.parts;
  const Index left = Index{blockIdx.x % tiling.strips} * tiling.across * N;
  const Index column = left + (Index{thread % tiling.across} * N);

  ColumnStates<T, N, R> own(reducer, tiling, outer, column);
  if (y < tiling.down && column < tiling.width) {
    own.add_lines((part * tiling.part_lines) + y,
                  lesser_of((part + 1) * tiling.part_lines, tiling.lines));
    if (y == 0 && part == tiling.parts - 1) own.add_partial_line(tiling.lines);
  }

#pragma unroll
  for (int j = 0; j < N; ++j) of_thread[(thread * N) + j] = own.state[j];
  __syncthreads();
  const int strip_width = tiling.across * N;
  for (int j = thread; j < strip_width && left + j < tiling.width; j += block_threads) {
    State total = of_thread[j];
    for (int i = 1; i < tiling.down; ++i) {
      total = reducer.merge(total, of_thread[(i * strip_width) + j]);
    }
    if (states == nullptr) {
      reducer.finish(total, (outer * plan.inner) + left + j);
    } else {
      states[(band * tiling.width) + left + j] = total;
    }
  }
}

template <class T, int N, class R>
void launch_columns(Queue& queue, const R& reducer, int fold) {
  const ReducePlan& plan = reducer.plan;
  const Index lines = plan.length / fold;
  ColumnTiling tiling{.fold = fold, .width = plan.inner * fold, .lines = lines};
  // Short columns get wide blocks, so that each thread still has several packs to load.
  const int most_across = block_threads / power_of_two(lines / (8 * in_flight), 1, 8);
  const Index packs = tiling.width / N;
  const Index threads = Index{queue.sm_count()} * block_threads;
  // A small matrix gets narrow blocks, so that there are more of them and each is done sooner.
  const int across = plan.outer * packs * lines < 8 * threads ? 8
                     : plan.outer * packs < threads           ? warp_threads
                                                              : most_across;
  tiling.across = static_cast<int>(std::min<Index>(packs, across));
  tiling.down = block_threads / tiling.across;
  tiling.strips = blocks_for(packs, tiling.across);

  // Enough blocks for several waves, so that the last, partly filled one costs little.
  const Index wanted = divide_up(Index{queue.sm_count()} * 8, plan.outer * tiling.strips);
  const Index round = Index{tiling.down} * 2 * in_flight;
  tiling.part_lines = std::clamp<Index>(divide_up(lines, wanted * round), 4, 512) * round;
  tiling.parts = std::max(1U, blocks_for(lines, tiling.part_lines));

  const Index parts = Index{tiling.parts} * fold;
  auto* states = parts > 1 ? scratch_states<R>(queue, plan.outer * parts * plan.inner) : nullptr;
  const auto blocks = static_cast<unsigned>(plan.outer * tiling.parts * tiling.strips);
  launch_kernel(queue, reduce_columns<T, N, R>, {blocks, block_threads}, reducer, states, tiling);
  if (parts > 1) launch_merge(queue, reducer, states, parts);
}

template <class T, class R>
void launch(Queue& queue, const R& reducer) {
  const ReducePlan& plan = reducer.plan;
  if (plan.inner == 1 && (plan.step == 1 || plan.length <= 1)) {
    launch_rows<T>(queue, reducer);
    return;
  }
  // A thread keeps a state for each element of a pack, which is too many for one-byte types.
  constexpr int n = std::min(pack_size<T>, 8);
  const int fold = n / static_cast<int>(std::gcd<Index>(plan.inner, n));
  const bool foldable = plan.step == plan.inner && plan.inner < 4096 && plan.length >= 1024;
  if ((fold == 1 || foldable) && packs_align(plan.in, plan.type, plan.step * fold, n) &&
      (plan.outer == 1 || plan.outer_stride % n == 0)) {
    launch_columns<T, n>(queue, reducer, fold);
  } else {
    launch_columns<T, 1>(queue, reducer, 1);
  }
}

}  // namespace

void launch_reduce(Queue& queue, const op::Reduce& reduce, std::span<const View> views) {
  const ReducePlan plan(reduce, views);
  if (plan.kind == op::Reduction::norm)
    return with_floating(plan.type,
                         [&]<class T>(T) { launch<T>(queue, NormReducer<Wide<T>>{plan}); });
  with_number(plan.type, [&]<class T>(T) {
    if (plan.seeks_extreme()) {
      launch<T>(queue, ExtremeReducer<Wide<T>>{plan});
    } else {
      launch<T>(queue, SumReducer<Wide<T>>{plan});
    }
  });
}

}  // namespace troupe::detail::kernels
