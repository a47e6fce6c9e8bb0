// Products of tiles on the tensor cores of Ampere and later, for a warp.
//
// A warp's result has M bands of 16 rows, each in pieces of 8 columns. Of each piece, a thread has
// two adjacent columns in each of two rows.
#pragma once

#include "kernels/cuda/common.cuh"

namespace troupe::detail::kernels {

template <int M, int Columns>
using Sums = std::array<std::array<std::array<float, 4>, Columns / 8>, M>;

__device__ __forceinline__ int lane_number() {
  return static_cast<int>(threadIdx.x) % warp_threads;
}
/// This thread's row `half` of band `m`, and its column for element `i` of a piece.
__device__ __forceinline__ int own_row(int m, int half) {
  return (16 * m) + (8 * half) + (lane_number() / 4);
}
__device__ __forceinline__ int own_column(int piece, int i) {
  return (8 * piece) + (2 * (lane_number() % 4)) + (i % 2);
}

/// Calls visit(m, half) for each of this thread's rows.
template <int M, class Visit>
__device__ __forceinline__ void each_own_row(const Visit& visit) {
#pragma unroll
  for (int i = 0; i < 2 * M; ++i) visit(i / 2, i % 2);
}

/// Calls visit(piece, i) for each of this thread's elements in one of its rows.
template <int Columns, class Visit>
__device__ __forceinline__ void each_in_row(int half, const Visit& visit) {
#pragma unroll
  for (int j = 0; j < Columns / 4; ++j) visit(j / 2, (2 * half) + (j % 2));
}

/// Over the four threads that share a row.
template <class Merge>
__device__ __forceinline__ float along_row(float value, const Merge& merge) {
  return Team::butterfly(value, 4, ~0U, merge);
}

// Only the code for older GPUs, which is never launched, leaves out the instructions.
#if __CUDA_ARCH__ >= 800
#define TROUPE_AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#else
#define TROUPE_AMPERE_ASM(...) __trap()
#endif

/// Starts to copy into shared memory. If there is nothing, it writes zeros.
template <int Bytes>
__device__ __forceinline__ void start_copy([[maybe_unused]] void* to,
                                           [[maybe_unused]] const void* from,
                                           [[maybe_unused]] bool exists) {
  [[maybe_unused]] const auto address = static_cast<unsigned>(__cvta_generic_to_shared(to));
  if constexpr (Bytes == pack_bytes) {  // NOLINT(*-branch-clone): they differ on a GPU
    TROUPE_AMPERE_ASM("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
                      "l"(from), "r"(exists ? Bytes : 0) : "memory");
  } else {
    TROUPE_AMPERE_ASM("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                      "r"(exists ? Bytes : 0), "n"(Bytes) : "memory");
  }
}

/// The lesser of `x` and 0, or NaN.
__device__ __forceinline__ float at_most_zero(float x) {
  TROUPE_AMPERE_ASM("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

/// The copies that this thread has started since the last call are one *lot*.
__device__ __forceinline__ void end_lot() {
  TROUPE_AMPERE_ASM("cp.async.commit_group;" :: : "memory");
}
/// Waits until all but the warp's latest so many lots are there.
template <int Left>
__device__ __forceinline__ void finish_lots() {
  TROUPE_AMPERE_ASM("cp.async.wait_group %0;" ::"n"(Left) : "memory");
  __syncwarp();
}

/// For the whole block.
__device__ __forceinline__ void finish_copies() {
  TROUPE_AMPERE_ASM("cp.async.wait_all;" :: : "memory");
  __syncthreads();
}

using Fragment = std::array<unsigned, 4>;

/// Four matrices of 8 rows of 16 bytes. Each thread names one row.
template <bool Transposed>
__device__ __forceinline__ Fragment load_matrices(const std::byte* row) {
  [[maybe_unused]] const auto address = static_cast<unsigned>(__cvta_generic_to_shared(row));
  Fragment words{};
  if constexpr (Transposed) {  // NOLINT(*-branch-clone): they differ on a GPU
    TROUPE_AMPERE_ASM(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
        "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  } else {
    TROUPE_AMPERE_ASM(
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
        "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  }
  return words;
}

/// One instruction: 16 rows of 32 bytes, times 8 columns of as many. For f32 it is TF32's.
template <class T>
__device__ __forceinline__ void multiply_once([[maybe_unused]] std::array<float, 4>& sums,
                                              [[maybe_unused]] const Fragment& a,
                                              [[maybe_unused]] unsigned b0,
                                              [[maybe_unused]] unsigned b1) {
#if __CUDA_ARCH__ >= 800
#define TROUPE_MMA(shape, type)                                              \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    TROUPE_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    TROUPE_MMA("m16n8k16", "bf16");
  } else {
    TROUPE_MMA("m16n8k8", "tf32");
  }
#undef TROUPE_MMA
#endif
}

/// f32 keeps its precision as three products in TF32, of each value's upper bits and of the rest.
template <class T>
__device__ __forceinline__ void multiply(std::array<float, 4>& sums, const Fragment& a, unsigned b0,
                                         unsigned b1) {
  if constexpr (is_half<T>) {
    multiply_once<T>(sums, a, b0, b1);
  } else {
    const auto upper = [](unsigned bits) { return (bits + 0x1000) & 0xffffe000; };
    const auto rest = [&](unsigned bits) {
      return __float_as_uint(__uint_as_float(bits) - __uint_as_float(upper(bits)));
    };
    const Fragment a_upper{upper(a[0]), upper(a[1]), upper(a[2]), upper(a[3])};
    std::array<float, 4> own{};
    multiply_once<T>(own, {rest(a[0]), rest(a[1]), rest(a[2]), rest(a[3])}, upper(b0), upper(b1));
    multiply_once<T>(own, a_upper, rest(b0), rest(b1));
    multiply_once<T>(own, a_upper, upper(b0), upper(b1));
    // The tensor cores round toward zero, which would add up over a long sum.
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += own[i];
  }
}

/// Rows of `Size` elements in shared memory. A spare word after each keeps them on different banks.
template <class T, int Size>
struct Tile {
  static constexpr int row_bytes = Size * sizeof(T), pitch = row_bytes + pack_bytes;

  __device__ __forceinline__ Tile from(int row) const { return {data + (row * pitch)}; }
  __device__ __forceinline__ T* operator[](int row) const {
    return reinterpret_cast<T*>(from(row).data);
  }
  __device__ __forceinline__ std::byte* spare(int row) const { return from(row).data + row_bytes; }

  /// The products of its rows with those of `other`. A band's rows from `Band` on repeat its first.
  template <int M, int Rows, int Band = 16>
  __device__ __forceinline__ Sums<M, Rows> times_rows(Tile other) const {
    const int lane = lane_number();
    const std::byte* left = from(lane % Band).data + (lane / 16 * pack_bytes);
    const std::byte* right =
        other.from((lane % 8) + (lane / 16 * 8)).data + (lane / 8 % 2 * pack_bytes);
    Sums<M, Rows> sums{};
#pragma unroll
    for (int at = 0; at < row_bytes; at += 32) {
      std::array<Fragment, M> a;
#pragma unroll
      for (int m = 0; m < M; ++m) a[m] = load_matrices<false>(left + (16 * m * pitch) + at);
#pragma unroll
      for (int piece = 0; piece < Rows / 8; piece += 2) {
        const Fragment b = load_matrices<false>(right + (8 * piece * pitch) + at);
#pragma unroll
        for (int m = 0; m < M; ++m) {
          multiply<T>(sums[m][piece], a[m], b[0], b[1]);
          multiply<T>(sums[m][piece + 1], a[m], b[2], b[3]);
        }
      }
    }
    return sums;
  }

  /// Adds its rows to `sums`, each times its column of `weights`. It takes `Columns` from `first`
  /// on.
  template <int M, int Rows, int Columns>
  __device__ __forceinline__ void add_weighted(Sums<M, Columns>& sums, const Sums<M, Rows>& weights,
                                               int first) const {
    constexpr int pieces_each = is_half<T> ? 2 : 1;
#pragma unroll
    for (int step = 0; step < Rows / 8; step += pieces_each) {
      std::array<Fragment, M> a;
#pragma unroll
      for (int m = 0; m < M; ++m)
        a[m] = as_left_side(weights[m][step], weights[m][step + pieces_each - 1]);
#pragma unroll
      for (int piece = 0; piece < Columns / 8; piece += 2) {
        const Fragment b = as_right_side(8 * step, first + (8 * piece));
#pragma unroll
        for (int m = 0; m < M; ++m) {
          multiply<T>(sums[m][piece], a[m], b[0], b[1]);
          multiply<T>(sums[m][piece + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  // In f32, the terms of a sum come in another order, which is the same on both sides.
  static __device__ __forceinline__ Fragment as_left_side(const std::array<float, 4>& a,
                                                          const std::array<float, 4>& b) {
    Fragment words;
    if constexpr (is_half<T>) {
      const auto pack =
          narrow_pack<T>(Pack<float, 8>{{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]}});
      memcpy(&words, &pack, sizeof(words));
    } else {
      words = {__float_as_uint(a[0]), __float_as_uint(a[2]), __float_as_uint(a[1]),
               __float_as_uint(a[3])};
    }
    return words;
  }

  /// Two pieces' worth.
  __device__ __forceinline__ Fragment as_right_side(int row, int column) const {
    const int lane = lane_number();
    if constexpr (is_half<T>) {
      return load_matrices<true>(reinterpret_cast<const std::byte*>((*this)[row + (lane % 16)] +
                                                                    column + (lane / 16 * 8)));
    } else {
      const auto* words =
          reinterpret_cast<const unsigned*>((*this)[row + (2 * (lane % 4))] + column + (lane / 4));
      return {words[0], words[pitch / 4], words[8], words[(pitch / 4) + 8]};
    }
  }

  std::byte* data;
};

#undef TROUPE_AMPERE_ASM

}  // namespace troupe::detail::kernels
