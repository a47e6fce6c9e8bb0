// The `Machine` that runs portable kernels on a GPU.
#pragma once

#include "kernels/cuda/move_rows.cuh"
#include "kernels/portable/row_op.hpp"

namespace troupe::detail::kernels {

/// A body may limit its registers, by saying how many blocks must fit on an SM.
template <class Body>
constexpr int blocks_on_sm() {
  if constexpr (requires { Body::blocks_on_sm; }) {
    return Body::blocks_on_sm;
  } else {
    return 1;
  }
}

template <class Body>
__global__ void __launch_bounds__(block_threads, blocks_on_sm<Body>())
    each_index(const __grid_constant__ Body body, Index count) {
  follow_predecessor();
  if (global_thread() < count) body(global_thread());
}

template <class Body>
__global__ void __launch_bounds__(max_block_threads)
    each_team(const __grid_constant__ Body body, Index rows, int team_size) {
  follow_predecessor();
  const Team team(team_size);
  if (team.index() < rows) body(team, team.index());
}

/// If `out` is not aligned, a warp's packs pass through shared memory, so that its threads' stores
/// are adjacent.
template <class T, class Make>
__global__ void __launch_bounds__(block_threads)
    generate_packs(T* out, Index count, int rounds, const __grid_constant__ Make make) {
  constexpr int n = sizeof(make(0)) / sizeof(T);
  __shared__ std::array<Pack<T, n>, block_threads> stage;
  const unsigned lane = threadIdx.x % warp_threads;
  follow_predecessor();
  Index number = (Index{blockIdx.x} * rounds * block_threads) + threadIdx.x;
#pragma unroll 1
  for (int round = 0; round < rounds && (number - lane) * n < count;
       ++round, number += block_threads) {
    const Pack<T, n> pack = make(number);
    if (starts_pack<n>(out)) {
      write_some(out + (number * n), pack, count - (number * n));
      continue;
    }
    __syncwarp();
    store_pack(stage[threadIdx.x].at, pack);
    __syncwarp();
    const T* staged = reinterpret_cast<const T*>(&stage[threadIdx.x - lane]) + lane;
    const Index first = ((number - lane) * n) + lane;
    const auto left = static_cast<int>(lesser_of<Index>(count - first, n * warp_threads));
#pragma unroll
    for (int at = 0; at < n * warp_threads; at += warp_threads) {
      if (at < left) out[first + at] = staged[at];
    }
  }
}

template <class Make>
struct FillPairs {
  SortSpace space;
  Make make;

  __device__ void operator()(Index at) const {
    const SortPair pair = make(at);
    space.keys[at] = pair.key;
    space.values[at] = pair.value;
  }
};

struct Gpu {
  Queue& queue;

  template <class Body>
  void each(Index count, const Body& body) {
    launch_kernel(queue, each_index<Body>, {blocks_for(count, block_threads), block_threads}, body,
                  count);
  }

  template <class Body>
  void rows(Index count, Index columns, const Body& body) {
    // Where rows are few, the time is that of one thread, which should do little.
    const Index each = count * columns <= Index{queue.sm_count()} * 1024 ? 1 : 8;
    const int team = power_of_two(columns / each, 8, max_block_threads);
    launch_kernel(queue, each_team<Body>, Team::grid_for(count, team), body, count, team);
  }

  /// `make` may be asked for a few packs past the end.
  template <class T, class Make>
  void generate(T* out, Index count, const Make& make) {
    const Index packs = divide_up(count, sizeof(make(0)) / sizeof(T));
    const int rounds = power_of_two(packs / (Index{queue.sm_count()} * 16'384), 1, 8);
    launch_kernel(queue, generate_packs<T, Make>,
                  {blocks_for(packs, Index{rounds} * block_threads), block_threads}, out, count,
                  rounds, make);
  }

  template <class Locate>
  void move_rows(RowMoves moves, const Locate& locate) {
    launch_moves(queue, moves, locate);
  }

  std::byte* scratch(std::size_t bytes) { return queue.scratch(bytes); }

  template <class Make>
  Sorted sorted(Index count, int bits, const Make& make, std::size_t more) {
    const SortSpace space = sort_space(queue, count, more);
    each(count, FillPairs<Make>{space, make});
    launch_sort(queue, space, bits);
    return {space.sorted_keys, space.sorted_values, space.more};
  }
};

}  // namespace troupe::detail::kernels
