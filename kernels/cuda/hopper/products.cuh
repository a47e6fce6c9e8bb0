// Products for a *group* of four warps, which run while its threads do other work. Each warp gets
// one band of the result, laid out as in tensor_cores.cuh.
#pragma once

#include <utility>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "kernels/cuda/tensor_cores.cuh"

namespace troupe::detail::kernels::hopper {

namespace gmma = cute::SM90::GMMA;

/// `Rows` heads in shared memory. Each 64 columns are one swizzled *panel*.
template <int Rows, int Size>
struct Panels {
  static constexpr int count = Size / 64, row_bytes = 128, panel_bytes = Rows * row_bytes;
  static constexpr int bytes = count * panel_bytes;

  __device__ __forceinline__ std::byte* at(int panel, int row = 0) const {
    return data + (panel * panel_bytes) + (row * row_bytes);
  }
  /// What a product is given. Adding n to it moves on by n packs.
  __device__ __forceinline__ std::uint64_t descriptor(int row = 0) const {
    cute::GmmaDescriptor all;
    all.bitfield.leading_byte_offset_ = panel_bytes / pack_bytes;
    all.bitfield.stride_byte_offset_ = 8 * row_bytes / pack_bytes;
    all.bitfield.layout_type_ = static_cast<std::uint8_t>(gmma::LayoutType::B128);
    return all.desc_ | (static_cast<unsigned>(__cvta_generic_to_shared(at(0, row))) / pack_bytes);
  }
  /// To the columns of one instruction.
  static __device__ __forceinline__ constexpr int packs_to(int column) {
    return ((column / 64 * panel_bytes) + (column % 64 * 2)) / pack_bytes;
  }

  std::byte* data;
};

template <class T, int Columns>
struct Instructions;
#define TROUPE_INSTRUCTIONS(T, columns, name)                           \
  template <>                                                           \
  struct Instructions<T, columns> {                                     \
    using OfRows = gmma::name##_SS<gmma::Major::K, gmma::Major::K>;     \
    using OfHeldRows = gmma::name##_RS<gmma::Major::K, gmma::Major::K>; \
    using OfWeights = gmma::name##_RS<gmma::Major::K, gmma::Major::MN>; \
  }
TROUPE_INSTRUCTIONS(Half, 64, MMA_64x64x16_F32F16F16);
TROUPE_INSTRUCTIONS(Half, 128, MMA_64x128x16_F32F16F16);
TROUPE_INSTRUCTIONS(BFloat16, 64, MMA_64x64x16_F32BF16BF16);
TROUPE_INSTRUCTIONS(BFloat16, 128, MMA_64x128x16_F32BF16BF16);
#undef TROUPE_INSTRUCTIONS

template <class Instruction, int Columns, class... Operands>
__device__ __forceinline__ void start_one(Sums<1, Columns>& sums, bool adds,
                                          const Operands&... operands) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    Instruction::fma(operands..., sums[0][I / 4][I % 4]...,
                     adds ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_integer_sequence<int, Columns / 2>{});
}

/// Keeps the compiler from moving a use of these across this point.
template <int Columns>
__device__ __forceinline__ void pin(Sums<1, Columns>& sums) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) cute::warpgroup_fence_operand(sums[0][i / 4][i % 4]);
}

/// Waits for all but the latest `Left` products. `sums` are among those that have ended then.
template <int Left, int Columns>
__device__ __forceinline__ void finish_products(Sums<1, Columns>& sums) {
  cute::warpgroup_wait<Left>();
  pin<Columns>(sums);
}

/// Starts the products of this group's rows of `own` with those of `other`.
template <class T, int Own, int Rows, int Size>
__device__ __forceinline__ void start_times_rows(Sums<1, Rows>& sums, Panels<Own, Size> own,
                                                 Panels<Rows, Size> other) {
  const int group = __shfl_sync(~0U, static_cast<int>(threadIdx.x) / (4 * warp_threads), 0);
  const std::uint64_t left = own.descriptor(64 * group), right = other.descriptor();
  cute::warpgroup_arrive();
#pragma unroll
  for (int column = 0; column < Size; column += 16) {
    start_one<typename Instructions<T, Rows>::OfRows, Rows>(
        sums, column > 0, left + own.packs_to(column), right + other.packs_to(column));
  }
  cute::warpgroup_commit_batch();
}

/// A band of weights, rounded for a product.
template <class T, int Rows>
struct Weights {
  __device__ __forceinline__ explicit Weights(const Sums<1, Rows>& sums) {
#pragma unroll
    for (int step = 0; step < Rows / 16; ++step) {
      words[step] = Tile<T, 64>::as_left_side(sums[0][2 * step], sums[0][(2 * step) + 1]);
#pragma unroll
      for (unsigned& word : words[step]) cute::warpgroup_fence_operand(word);
    }
  }

  /// Starts to add `rows` to `sums`, each times its column of these.
  template <int Size>
  __device__ __forceinline__ void start_adding(Sums<1, Size>& sums, Panels<Rows, Size> rows) const {
    const std::uint64_t right = rows.descriptor();
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < Rows / 16; ++step) {
      const auto& [a, b, c, d] = words[step];
      start_one<typename Instructions<T, Size>::OfWeights, Size>(
          sums, /*adds=*/true, a, b, c, d, right + (16 * step * rows.row_bytes / pack_bytes));
    }
    cute::warpgroup_commit_batch();
  }

  std::array<Fragment, Rows / 16> words;
};

}  // namespace troupe::detail::kernels::hopper
