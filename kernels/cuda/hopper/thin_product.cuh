// Up to 64 rows times transposed matrices, as a step for many clients has them. As in
// ../thin_product.cu, the time is that of reading the matrices, and that starts while earlier
// kernels still run. But x no longer fits in shared memory, so it passes through beside the
// weights.
//
// One group of warps would not keep up with the memory. So two take turns with the steps, and each
// fills two stages of its own.
#pragma once

#include "kernels/cuda/hopper/thin_results.cuh"

namespace troupe::detail::kernels::hopper {

template <class T, int Parts>
class ThinGroup : ThinPlace<T, Parts> {
  using Place = ThinPlace<T, Parts>;
  using Place::columns, Place::control, Place::job, Place::part, Place::stages, Place::step;
  using X = typename Place::X;
  using Matrix = typename Place::Matrix;

 public:
  /// A group's warps each start one of a stage's copies: the halves of the weights, x and the gain.
  __device__ __forceinline__ explicit ThinGroup(const ThinTiles<T>& job)
      : Place(job), warp_(Place::warp() % 4), group_(Place::warp() / 4) {
    const int steps = (job.length + step - 1) / step;
    begin_ = steps * part() / Parts;
    count_ = (steps * (part() + 1) / Parts) - begin_;
    map_ = warp_ < 2    ? &job.weights[job.gates ? warp_ : this->matrix]
           : warp_ == 2 ? &job.x
                        : &job.gain;
    top_ = warp_ < 2 ? this->left + (job.gates ? 0 : warp_ * columns / 2) : 0;
    copies_ = lane_number() == 0 && (warp_ < 3 || job.normalises);
  }

  __device__ __forceinline__ void multiply_all(ThinSums& sums) const {
    if (copies_) asm volatile("prefetch.tensormap [%0];" ::"l"(map_) : "memory");
    if (warp_ >= 2 || !job.has_constant_weights) await_predecessor();
#pragma unroll
    for (int first = 0; first < stages; first += 2) start_copy(first + group_);
    await_predecessor();
#pragma unroll 1
    for (int number = group_; number < count_; number += 2) {
      // The next kernel's first copies then keep the memory busy while this one ends.
      if (number + stages + 2 >= count_) let_successor_start();
      const int stage = stage_of(number);
      control().filled[stage].wait(static_cast<unsigned>(number) / stages % 2);
      add_step(sums, stage);
      cutlass::arch::NamedBarrier::sync(Place::group_threads, static_cast<std::uint32_t>(group_));
      start_copy(number + stages);
    }
  }

 private:
  static __device__ __forceinline__ int stage_of(int number) {
    return static_cast<int>(static_cast<unsigned>(number) % stages);
  }
  static __device__ __forceinline__ Matrix weights_of(int stage) {
    return {swizzled_shared() + (stage * Place::stage_bytes)};
  }
  static __device__ __forceinline__ X x_of(int stage) {
    return {weights_of(stage).data + Matrix::bytes};
  }

  __device__ __forceinline__ void start_copy(int number) const {
    static_assert(X::bytes == Matrix::bytes / 2);
    const int stage = stage_of(number);
    Barrier& barrier = control().filled[stage];
    if (copies_ && number < count_) {
      if (warp_ == 0)
        barrier.arrive_and_expect_tx(Place::stage_bytes + (job.normalises ? X::row_bytes : 0));
      start_box(
          warp_ < 3 ? weights_of(stage).data + (warp_ * X::bytes) : control().gains[stage].data(),
          *map_, barrier, {0, 0, top_, (begin_ + number) * step});
    }
    __syncwarp();
  }

  /// With a norm, x is times the gain, and the sums are scaled at the end.
  __device__ __forceinline__ void add_step(ThinSums& sums, int stage) const {
    const int lane = lane_number();
    const bool normalises = std::is_same_v<T, BFloat16> && job.normalises;
    std::array<Fragment, step / 16> x, left;
#pragma unroll
    for (int i = 0; i < step / 16; ++i) {
      left[i] = x[i] = load_matrices<false>(x_of(stage).at(0, (16 * warp_) + (lane % 16)) +
                                            ((((2 * i) + (lane / 16)) ^ (lane % 8)) * pack_bytes));
    }
    if (normalises) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Fragment gain =
            load_matrices<false>(&control().gains[stage][((4 * half) + (lane / 8)) * pack_bytes]);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          asm("mul.rn.bf16x2 %0, %0, %1;"
              : "+r"(left[(2 * half) + (j / 4)][j % 4])
              : "r"(gain[j / 2]));
      }
    }
    start_products(sums.products, left, weights_of(stage).descriptor());
    if (normalises) {
#pragma unroll
      for (int j = 0; j < step / 4; ++j) {
        const unsigned word = x[j / 4][j % 4];
        const float low = __uint_as_float(word << 16), high = __uint_as_float(word & 0xffff0000);
        sums.squares[j % 2] = fmaf(low, low, fmaf(high, high, sums.squares[j % 2]));
      }
    }
    finish_products<0, columns>(sums.products);
  }

  static __device__ __forceinline__ void start_products(Sums<1, columns>& sums,
                                                        std::array<Fragment, step / 16>& left,
                                                        std::uint64_t right) {
#pragma unroll
    for (int j = 0; j < step / 4; ++j) cute::warpgroup_fence_operand(left[j / 4][j % 4]);
    pin<columns>(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < step / 16; ++i) {
      const auto& [a, b, c, d] = left[i];
      start_one<typename Instructions<T, columns>::OfHeldRows, columns>(
          sums, /*adds=*/true, a, b, c, d, right + Matrix::packs_to(16 * i));
    }
    cute::warpgroup_commit_batch();
  }

  int warp_, group_, begin_, count_, top_;
  const CUtensorMap* map_;
  bool copies_;
};

template <class T, int Parts>
__global__ void __cluster_dims__(Parts) __launch_bounds__(ThinShape::threads, 2)
    thin_tiles(const __grid_constant__ ThinTiles<T> job) {
  const ThinResults<T, Parts> results(job);
  if (threadIdx.x == 0) {
    for (Barrier& barrier : ThinShape::control().filled) barrier.init(1);
    results.expect_others();
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  ThinSums sums;
  ThinGroup<T, Parts>(job).multiply_all(sums);
  results.finish(sums);
}

}  // namespace troupe::detail::kernels::hopper
