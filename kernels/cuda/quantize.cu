// Conversions between the half types and the 8-bit floats, at the memory's speed.
#include <cuda_fp8.h>

#include "kernels/cuda/common.cuh"
#include "kernels/portable/float8.hpp"

namespace troupe::detail::kernels {
namespace {

constexpr int square_side = 8, squares_across = 16, quantized_side = square_side * squares_across;
using SquareRow = Pack<std::uint8_t, square_side>;

// Scaled values are never too large, so the hardware's clamp changes nothing.
template <__nv_fp8_interpretation_t Format>
__device__ __forceinline__ SquareRow scaled_row(const Pack<BFloat16, square_side>& row,
                                                float factor) {
  SquareRow result;
#pragma unroll
  for (int j = 0; j < square_side; j += 2) {
    const __nv_fp8x2_storage_t pair = __nv_cvt_float2_to_fp8x2(
        {widen(row.at[j]) * factor, widen(row.at[j + 1]) * factor}, __NV_SATFINITE, Format);
    memcpy(&result.at[j], &pair, sizeof(pair));
  }
  return result;
}

// The values and their transpose take one pass. Each thread turns a square in its registers, and
// the block's tile passes through shared memory, so that both are written in whole cache lines.
template <__nv_fp8_interpretation_t Format>
__global__ void __launch_bounds__(block_threads)
    quantize_tiles(const __grid_constant__ QuantizeJob job, unsigned tiles_across) {
  __shared__ std::array<SquareRow, quantized_side * squares_across> tile;
  const int x = static_cast<int>(threadIdx.x % squares_across),
            y = static_cast<int>(threadIdx.x / squares_across);
  const Index top = Index{blockIdx.x / tiles_across} * quantized_side,
              left = Index{blockIdx.x % tiles_across} * quantized_side;
  const Index row = top + (y * square_side), column = left + (x * square_side);
  const Index rows = column < job.columns ? job.rows - row : 0;
  const auto* in = reinterpret_cast<const BFloat16*>(job.in) + (row * job.stride) + column;
  follow_predecessor();

  std::array<Pack<BFloat16, square_side>, square_side> given{};
#pragma unroll
  for (int i = 0; i < square_side; ++i) {
    if (i < rows) given[i] = load_pack<square_side>(in + (i * job.stride));
  }
  const float scale = job.own_scale();
  if (global_thread() == 0) *job.scale = scale;
  std::array<SquareRow, square_side> square;
#pragma unroll
  for (int i = 0; i < square_side; ++i) {
    square[i] = scaled_row<Format>(given[i], i < rows ? 1 / scale : 0);
    if (job.values != nullptr && i < rows)
      store_pack(job.values + ((row + i) * job.columns) + column, square[i]);
  }
  if (job.transposed == nullptr) return;

  // Within a row of the tile, packs are shuffled so that neither side meets a bank twice.
#pragma unroll
  for (int j = 0; j < square_side; ++j) {
    SquareRow turned;
#pragma unroll
    for (int i = 0; i < square_side; ++i) turned.at[i] = square[i].at[j];
    store_pack(tile[(((x * square_side) + j) * squares_across) + (y ^ x)].at, turned);
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < square_side; ++j) {
    const int line = (y * square_side) + j;
    if (left + line < job.columns && top + (x * square_side) < job.padded_rows) {
      store_pack(job.transposed + ((left + line) * job.padded_rows) + top + (x * square_side),
                 load_pack<square_side>(tile[(line * squares_across) + (x ^ y)].at));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(block_threads)
    widen_packs(T* out, const std::uint8_t* in, Index count) {
  follow_predecessor();
  const Index at = global_thread() * pack_bytes;
  if (at >= count) return;
  const Pack<std::uint8_t, pack_bytes> given = load_pack<pack_bytes>(in + at);
  Pack<float, pack_bytes> wide;
#pragma unroll
  for (int j = 0; j < pack_bytes; j += 2) {
    __nv_fp8x2_storage_t pair = 0;
    memcpy(&pair, &given.at[j], sizeof(pair));
    const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    wide.at[j] = values.x;
    wide.at[j + 1] = values.y;
  }
  store_pack(out + at, narrow_pack<T>(wide));
}

template <class T>
void launch_widening(Queue& queue, const View& out, const View& in) {
  const Index count = in.layout.count();
  launch_kernel(queue, widen_packs<T>,
                {blocks_for(count / pack_bytes, block_threads), block_threads}, out.as<T>(),
                in.as<std::uint8_t>(), count);
}

}  // namespace

bool try_widening(Queue& queue, std::span<const View> views) {
  const auto [out, in] = named(op::Float8Cast{}, views);
  if (in.type != DType::e4m3 || !is_half_type(out.type) ||
      !packs_align(in.data, in.type, in.layout.count(), pack_bytes) ||
      !packs_align(out.data, out.type, 0, pack_size<Half>))
    return false;
  (out.type == DType::f16 ? launch_widening<Half> : launch_widening<BFloat16>)(queue, out, in);
  return true;
}

bool try_quantize(Queue& queue, const op::Quantize& quantize, std::span<const View> views) {
  const QuantizeJob job(named(quantize, views));
  if (job.in_type != DType::bf16 || !packs_align(job.in, job.in_type, job.stride, square_side) ||
      !packs_align(job.values, job.type, job.columns, square_side) ||
      (quantize.has_transposed &&
       !packs_align(job.transposed, job.type, job.padded_rows, square_side)))
    return false;
  const unsigned across = blocks_for(job.columns, quantized_side);
  launch_kernel(queue,
                job.type == DType::e4m3 ? quantize_tiles<__NV_E4M3> : quantize_tiles<__NV_E5M2>,
                {across * blocks_for(job.padded_rows, quantized_side), block_threads}, job, across);
  return true;
}

}  // namespace troupe::detail::kernels
