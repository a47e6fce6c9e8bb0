// A norm's gradients in one pass over its rows. Each thread keeps to the same columns from row to
// row, and adds up their terms of the gain's and the bias's gradients in shared memory.
#include "kernels/cuda/team_rows.cuh"
#include "kernels/portable/norm.hpp"

namespace troupe::detail::kernels {
namespace {

/// One of several teams in a block. If it has more than a warp, it has a barrier of its own.
struct TeamInBlock : Team {
  using Team::Team;

  template <class S, class Merge>
  __device__ __forceinline__ S reduce(S value, const Merge& merge) const {
    if (size <= warp_threads) return butterfly(value, size, members(), merge);
    // The calls take turns with two sets. Whoever writes one again has passed the barrier between.
    __shared__ std::array<std::array<S, warp_threads>, 2> of_warp;
    const int warp = static_cast<int>(threadIdx.x) / warp_threads, warps = size / warp_threads;
    turn ^= 1;
    value = butterfly(value, warp_threads, ~0U, merge);
    if (lane % warp_threads == 0) of_warp[turn][warp] = value;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + (warp / warps)), "r"(size) : "memory");
    return butterfly(of_warp[turn][(warp & -warps) + (lane & (warps - 1))], warps, ~0U, merge);
  }

  mutable int turn = 0;
};

/// Four columns' sums lie together, and the threads' side by side.
template <class T>
struct ColumnSums {
  static constexpr int packs = InRegisters<NormGradRow<T>, false>::packs;
  static constexpr int quads_in_pack = pack_size<T> / 4, quads = packs * quads_in_pack;

  static __device__ __forceinline__ float4& at(int which, int quad, int thread) {
    return dynamic_shared<float4>()[(((which * quads) + quad) * blockDim.x) + thread];
  }
  static __device__ __forceinline__ void add(int which, int own_pack,
                                             const Pack<float, pack_size<T>>& terms) {
#pragma unroll
    for (int i = 0; i < quads_in_pack; ++i) {
      float4& sums = at(which, (own_pack * quads_in_pack) + i, static_cast<int>(threadIdx.x));
      const float4 before = sums;
      const float* more = &terms.at[4 * i];
      sums = {before.x + more[0], before.y + more[1], before.z + more[2], before.w + more[3]};
    }
  }
  /// Of the element at this place in a team's packs.
  static __device__ __forceinline__ float of(int which, int team, int team_size, int place) {
    const int pack = place / pack_size<T>, own_pack = pack >= team_size ? 1 : 0;
    static_assert(packs == 2);
    const float4& sums = at(which, (own_pack * quads_in_pack) + (place / 4 % quads_in_pack),
                            ((team - own_pack) * team_size) + pack);
    return reinterpret_cast<const float*>(&sums)[place % 4];
  }
};

// A team's rows are a multiple of eight apart, so they all have the same alignment.
template <class T, bool Loose>
__global__ void __launch_bounds__(max_block_threads)
    norm_grad_rows(const __grid_constant__ NormGradRow<T> body, float* partial, int team_size) {
  using Row = RowInPacks<NormGradRow<T>, Loose>;
  using Sums = ColumnSums<T>;
  const int thread = static_cast<int>(threadIdx.x), threads = static_cast<int>(blockDim.x);
  const int teams = threads / team_size, gradients = body.centres ? 2 : 1;
  for (int quad = 0; quad < gradients * Sums::quads; ++quad) Sums::at(0, quad, thread) = {};
  const TeamInBlock team(team_size);
  follow_predecessor();
#pragma unroll 1
  for (Index number = team.index(); number < body.x.count; number += Index{gridDim.x} * teams) {
    const Row row(body, number);
    const InRegisters<NormGradRow<T>, Loose> keeper(row, team.lane, team.size);
    // Its loads would otherwise start only when this row is done.
    const Index next = number + (Index{gridDim.x} * teams);
    const int ahead = team.lane * 2 * Row::n;
    if (next < body.x.count && ahead < row.columns) {
      prefetch(body.x[next] + ahead);
      prefetch(body.error[next] + ahead);
    }
    const Moments<float> moments = body(
        TeamRow<NormGradRow<T>, Loose, TeamInBlock, decltype(keeper)>{row, team, keeper}, number);
    keeper.each_pack([&](int pack, const RowWords& words) {
      // Those outside the row are never read.
      Pack<float, Row::n> of_gain, of_bias;
      row.each_element(pack, words, [&](int j, auto element, bool /*inside*/) {
        of_gain.at[j] = element.error * moments.normalised(element.x);
        of_bias.at[j] = element.error;
      });
      Sums::add(0, pack >= team.size ? 1 : 0, of_gain);
      if (body.centres) Sums::add(1, pack >= team.size ? 1 : 0, of_bias);
    });
  }
  __syncthreads();
  const auto columns = static_cast<int>(body.x.columns);
  for (int at = thread; at < gradients * columns; at += threads) {
    const int which = at >= columns ? 1 : 0;
    float total = 0;
    for (int i = 0; i < teams; ++i)
      total +=
          Sums::of(which, i, team_size,
                   at - (which * columns) + Row::lead_of(body, (Index{blockIdx.x} * teams) + i));
    partial[(Index{blockIdx.x} * gradients * columns) + at] = total;
  }
}

__global__ void __launch_bounds__(max_block_threads)
    add_up_blocks(const __grid_constant__ ParameterGrads<float> grads) {
  follow_predecessor();
  __shared__ std::array<std::array<float, warp_threads + 1>, warp_threads> of_thread;
  const Team warp(warp_threads);
  const unsigned down = threadIdx.x / warp_threads;
  const Index left = Index{blockIdx.x} * warp_threads;
  float total = 0;
#pragma unroll 4
  for (Index part = down; part < grads.parts && left + warp.lane < grads.width;
       part += warp_threads)
    total += grads.partial[(part * grads.width) + left + warp.lane];
  of_thread[down][warp.lane] = total;
  __syncthreads();
  total = warp.sum(of_thread[warp.lane][down]);
  if (warp.lane == 0 && left + down < grads.width) grads.finish(left + down, total);
}

template <class T, bool Loose>
bool try_launch(Queue& queue, const op::NormGrad& norm, Views views) {
  const NormGradRow<T> body(norm, views);
  const Index needed = InRegisters<NormGradRow<T>, Loose>::threads_for(body);
  const int team = team_for(needed, ColumnSums<T>::packs),
            threads = std::max(team, max_block_threads / 2);
  const int gradients = norm.centres ? 2 : 1;
  const std::size_t shared = sizeof(float4) * gradients * ColumnSums<T>::quads * threads;
  if (needed > max_block_threads || std::cmp_greater(shared + 1024, most_shared_bytes()))
    return false;
  const Index resident = std::max(8, queue.sm_count() * (max_block_threads / threads) / 8 * 8);
  const Index blocks = std::min(divide_up(body.x.count, threads / team), resident);
  auto* partial =
      reinterpret_cast<float*>(queue.scratch(blocks * gradients * body.x.columns * sizeof(float)));
  launch_kernel(queue, norm_grad_rows<T, Loose>, {static_cast<unsigned>(blocks), threads, shared},
                body, partial, team);
  const ParameterGrads<float> grads(norm, views, partial, blocks);
  launch_kernel(queue, add_up_blocks, {blocks_for(grads.width, warp_threads), max_block_threads},
                grads);
  return true;
}

}  // namespace

bool try_norm_grad(Queue& queue, const op::NormGrad& norm, std::span<const View> views) {
  return with_floating(views[0].type, [&]<class T>(T) {
    if constexpr (std::is_same_v<T, double>) {
      return false;
    } else {
      return is_loose(NormGradRow<T>(norm, views)) ? try_launch<T, true>(queue, norm, views)
                                                   : try_launch<T, false>(queue, norm, views);
    }
  });
}

}  // namespace troupe::detail::kernels
