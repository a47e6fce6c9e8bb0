// A block's shared memory, and the bulk copies that fill it. As in ../attention.cuh, a block keeps
// tiles of its own, and pairs of the other kind pass through. Each pair is one *step*, and has one
// of a few *stages* until every warp has released it. The last to do so starts the next copies.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <cutlass/arch/barrier.h>

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/hopper/products.cuh"

namespace troupe::detail::kernels::hopper {

template <class T, int Size, int Groups, int Passing, int Stages, int BlocksOnSm, bool Changes>
struct GroupTiling : Tiling<T, Size, 4 * Groups, 1, Passing, Changes> {
  using Own = Panels<64 * Groups, Size>;
  using Other = Panels<Passing, Size>;
  static constexpr int stages = Stages, blocks_on_sm = BlocksOnSm;
};

using Barrier = cutlass::arch::ClusterTransactionBarrier;

__device__ __forceinline__ std::byte* swizzled_shared() {
  // NOLINTNEXTLINE(*-avoid-c-arrays): CUDA's syntax
  extern __shared__ __align__(1024) std::byte swizzled_memory[];
  return swizzled_memory;
}

/// Starts to copy a box. The barrier counts its bytes.
__device__ __forceinline__ void start_box(void* to, const CUtensorMap& map, Barrier& barrier,
                                          const std::array<int, 4>& at) {
  cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<std::uint64_t*>(&barrier),
                               static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                               to, at[3], at[2], at[1], at[0]);
}

/// Heads of [batch, tokens, heads, size], so many tokens at a time.
struct HeadMap {
  HeadMap(const View& view, unsigned rows) : map(map_of(view, {1, rows, 1, 64}, true)) {}

  template <class Tile>
  __device__ __forceinline__ void start(Tile tile, Barrier& barrier, Index batch, int token,
                                        int head, int row = 0) const {
#pragma unroll
    for (int panel = 0; panel < Tile::count; ++panel) {
      start_box(tile.at(panel, row), map, barrier,
                {static_cast<int>(batch), token, head, 64 * panel});
    }
  }

  CUtensorMap map;
};

template <class Shape, int OwnTiles>
class Ring {
 public:
  using Own = typename Shape::Own;
  using Other = typename Shape::Other;

  /// Each stage has `extra_bytes` more, which are a multiple of 128.
  static constexpr std::size_t shared_bytes(int extra_bytes) {
    return tile_bytes + (Shape::stages * extra_bytes) + sizeof(Control);
  }

  /// For the whole block. It touches only shared memory.
  __device__ __forceinline__ explicit Ring(int extra_bytes)
      : extra_bytes_(extra_bytes),
        control_(*reinterpret_cast<Control*>(swizzled_shared() + tile_bytes +
                                             (Shape::stages * extra_bytes))) {
    if (threadIdx.x <= Shape::stages) {
      control_.filled[threadIdx.x].init(1);
      control_.released[threadIdx.x] = 0;
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
  }

  __device__ __forceinline__ Own own(int number) const {
    return {swizzled_shared() + (number * Own::bytes)};
  }
  __device__ __forceinline__ Other other(int step, int number) const {
    return {swizzled_shared() + (OwnTiles * Own::bytes) +
            (((2 * stage_of(step)) + number) * Other::bytes)};
  }
  __device__ __forceinline__ std::byte* extra(int step) const {
    return swizzled_shared() + tile_bytes + (stage_of(step) * extra_bytes_);
  }
  __device__ __forceinline__ Barrier& barrier(int step) const {
    return control_.filled[stage_of(step)];
  }

  /// One thread calls fill_own(barrier). A whole warp calls fill(step), which makes the step's
  /// barrier expect the bytes. Returns when the block's own tiles have been asked for.
  template <class FillOwn, class Fill>
  __device__ __forceinline__ void begin(int steps, const FillOwn& fill_own, const Fill& fill) {
    steps_ = steps;
    if (threadIdx.x == 0 && steps > 0) {
      control_.filled[Shape::stages].arrive_and_expect_tx(OwnTiles * Own::bytes);
      fill_own(control_.filled[Shape::stages]);
    }
    const int warp = static_cast<int>(threadIdx.x) / warp_threads;
    if (warp < min(steps, Shape::stages)) fill(warp);
    __syncwarp();
  }

  /// For the whole block. Calls use(step) once each step's tiles are there. rows_in(step) is how
  /// many of their rows belong to the sequence, or more. The products that `use` starts end in it.
  template <class RowsIn, class Use, class Fill>
  __device__ __forceinline__ void run(const RowsIn& rows_in, const Use& use,
                                      const Fill& fill) const {
    if (steps_ > 0) control_.filled[Shape::stages].wait(0);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      await(step, rows_in(step));
      use(step);
      release(step, fill);
    }
  }

  /// For the whole block, once its products have ended. Gives this warp room for its results.
  __device__ __forceinline__ typename Shape::Rows end() const {
    static_assert(Shape::own * Shape::Rows::pitch <= tile_bytes);
    __syncthreads();
    return typename Shape::Rows{swizzled_shared()}.from(Shape::warp_top());
  }

 private:
  static constexpr int tile_bytes = (OwnTiles * Own::bytes) + (2 * Shape::stages * Other::bytes);
  static_assert(Shape::stages <= Shape::threads / warp_threads);

  struct Control {
    /// The last is for the block's own tiles.
    std::array<Barrier, Shape::stages + 1> filled;
    std::array<unsigned, Shape::stages + 1> released;
  };

  /// For the whole block. Rows from `count` on are padding, or another sequence's. They become
  /// zeros, since a NaN would spoil a sum in which its weight is 0.
  __device__ __forceinline__ void await(int step, int count) const {
    barrier(step).wait(static_cast<unsigned>(step) / Shape::stages % 2);
    if (count >= Shape::passing) return;
    constexpr int packs = Other::row_bytes / pack_bytes;
#pragma unroll 1
    for (int i = (count * packs) + static_cast<int>(threadIdx.x); i < Shape::passing * packs;
         i += Shape::threads) {
#pragma unroll
      for (int panel = 0; panel < 2 * Other::count; ++panel)
        reinterpret_cast<uint4*>(other(step, 0).at(panel))[i] = {};
    }
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  /// This warp's products of that step have ended.
  template <class Fill>
  __device__ __forceinline__ void release(int step, const Fill& fill) const {
    constexpr unsigned others = (Shape::threads / warp_threads) - 1;
    if (step + Shape::stages >= steps_) return;
    __syncwarp();
    const bool is_last =
        lane_number() == 0 && atomicInc(&control_.released[stage_of(step)], others) == others;
    if (__any_sync(~0U, is_last)) fill(step + Shape::stages);
    __syncwarp();
  }

  static __device__ __forceinline__ int stage_of(int step) {
    return static_cast<int>(static_cast<unsigned>(step) % Shape::stages);
  }

  int extra_bytes_, steps_ = 0;
  Control& control_;
};

}  // namespace troupe::detail::kernels::hopper
