// Building blocks of the CUDA kernels: wide memory accesses, and teams of threads.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/cuda/launch.hpp"
#include "kernels/pack.hpp"

namespace troupe::detail::kernels {

inline constexpr int warp_threads = 32;
inline constexpr int block_threads = 256;
inline constexpr int max_block_threads = 1024;

template <class... Parameters>
void launch_kernel(Queue& queue, void (*kernel)(Parameters...), Grid grid,
                   const std::type_identity_t<Parameters>&... arguments) {
  std::array pointers{const_cast<void*>(static_cast<const void*>(&arguments))...};
  queue.launch(reinterpret_cast<const void*>(kernel), grid, pointers.data());
}

/// The next kernel then takes each place that comes free, and does what needs none of this one's
/// results.
__device__ __forceinline__ void let_successor_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// Every kernel calls this, or the next, before it touches memory. In a graph it may be launched
/// while the one before it still runs, which hides most of the gap between them.
__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}
__device__ __forceinline__ void follow_predecessor() {
  await_predecessor();
  let_successor_start();
}

/// Safe before `follow_predecessor`, since the cache is coherent. There it also makes the compiler
/// work out the address while the kernel before still runs.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

inline unsigned blocks_for(Index items, Index per_block) {
  return static_cast<unsigned>(divide_up(items, per_block));
}

/// The power of two in [low, high] that first reaches `wanted`.
inline int power_of_two(Index wanted, int low, int high) {
  return static_cast<int>(
      std::bit_ceil(static_cast<std::uint64_t>(std::clamp<Index>(wanted, low, high))));
}

__device__ __forceinline__ Index global_thread() {
  return (static_cast<Index>(blockIdx.x) * blockDim.x) + threadIdx.x;
}

/// The shared memory whose size the launch gives.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 dynamic_words[];  // NOLINT(*-avoid-c-arrays): CUDA's syntax
  return reinterpret_cast<T*>(dynamic_words);
}

/// Threads that share a row: a power of two of lanes within a warp, or else the whole block.
struct Team {
  template <class W>
  using Total = W;

  __device__ explicit Team(int size)
      : size(size), lane(static_cast<int>(threadIdx.x) & (size - 1)) {}

  static Grid grid_for(Index count, int size) {
    const int threads = size <= warp_threads ? block_threads / 2 : size;
    return {blocks_for(count, threads / size), threads};
  }
  /// This team's number in the grid.
  __device__ Index index() const { return global_thread() >> (__ffs(size) - 1); }

  /// For a team within a warp.
  __device__ unsigned members() const {
    return ~0U >> (warp_threads - size) << ((threadIdx.x % warp_threads) - lane);
  }
  __device__ void synchronize() const {
    size <= warp_threads ? __syncwarp(members()) : __syncthreads();
  }

  /// Every thread gets the same result, so long as `merge` is commutative.
  template <class S, class Merge>
  __device__ __forceinline__ S reduce(S value, const Merge& merge) const {
    if (size <= warp_threads) {
      return butterfly(value, size, members(), merge);
    }
    __shared__ std::array<S, warp_threads> of_warp;
    const int warps = size / warp_threads;
    value = butterfly(value, warp_threads, ~0U, merge);
    __syncthreads();  // The last call's readers are done.
    if (lane % warp_threads == 0) of_warp[lane / warp_threads] = value;
    __syncthreads();
    return butterfly(of_warp[lane & (warps - 1)], warps, ~0U, merge);
  }

  template <class W>
  __device__ __forceinline__ W sum(W value) const {
    return reduce(value, [](W a, W b) { return plus(a, b); });
  }
  template <class W>
  __device__ __forceinline__ W max(W value) const {
    return reduce(value, [](W a, W b) { return greater_of(a, b); });
  }

  int size;
  int lane;

  /// Over groups of `width` lanes of a warp.
  template <class S, class Merge>
  static __device__ __forceinline__ S butterfly(S value, int width, unsigned members,
                                                const Merge& merge) {
#pragma unroll
    for (int distance = warp_threads / 2; distance > 0; distance /= 2) {
      if (distance >= width) continue;
      std::array<unsigned, sizeof(S) / sizeof(unsigned)> words;
      memcpy(&words, &value, sizeof(S));
#pragma unroll
      for (unsigned& word : words) word = __shfl_xor_sync(members, word, distance);
      S other;
      memcpy(&other, &words, sizeof(S));
      value = merge(value, other);
    }
    return value;
  }
};

/// Rows too short to share among threads are staged in shared memory, so that global accesses are
/// wide and coalesced while each thread works on rows of its own.
struct ShortRows {
  static constexpr int max_columns = 32;
  static constexpr int tile_bytes = 20 * 1024;

  /// Whether contiguous rows qualify. One row for each thread must fit in the tile.
  static bool fit(const void* data, DType type, Index columns, Index stride) {
    return columns > 0 && columns <= max_columns && stride == columns &&
           columns * static_cast<Index>(size_of(type)) * threads <= tile_bytes &&
           reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  }
  static int rows_per_block(DType type, Index rows, Index columns, int sm_count) {
    const Index most = tile_bytes / (columns * static_cast<Index>(size_of(type)) * threads);
    return threads * static_cast<int>(std::clamp<Index>(rows / threads / sm_count, 1, most));
  }
  static constexpr int threads = block_threads;

  /// The block copies `count` elements between two aligned places.
  template <class T>
  static __device__ __forceinline__ void copy(T* to, const T* from, int count) {
    constexpr int n = pack_size<T>;
    constexpr int rounds = tile_bytes / 16 / threads;
    const int thread = static_cast<int>(threadIdx.x);
    std::array<Pack<T, n>, rounds> packs;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int at = ((round * threads) + thread) * n;
      if (at + n <= count) packs[round] = load_pack<n>(from + at);
    }
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int at = ((round * threads) + thread) * n;
      if (at + n <= count) store_pack(to + at, packs[round]);
    }
    const int rest = (count / n * n) + thread;
    if (rest < count) to[rest] = from[rest];
  }
};

}  // namespace troupe::detail::kernels
