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
