// From e4m3 to a half type, with no instruction that only newer GPUs have.
#pragma once

#include "kernels/cuda/common.cuh"

namespace troupe::detail::kernels {

/// Of a word's lower two bytes, or with `half` 1, its upper two. Neither is NaN. With its bits
/// moved into place, a value is too small by the difference of the formats' biases.
template <class T>
__device__ __forceinline__ unsigned widened_pair(unsigned word, int half) {
  constexpr bool is_f16 = std::is_same_v<T, Half>;
  using Pair = std::conditional_t<is_f16, __half2, __nv_bfloat162>;
  // Each byte is followed by its sign, eight times.
  unsigned spread = 0;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(spread) : "r"(word), "r"(half == 0 ? 0x9180 : 0xb3a2));
  const std::array<unsigned, 2> bits{
      is_f16 ? (spread << 7) & 0xbf80bf80 : (spread << 4) & 0x87f087f0,
      is_f16 ? 0x5c005c00U : 0x7b807b80U};
  std::array<Pair, 2> factors;
  memcpy(static_cast<void*>(&factors), &bits, sizeof(bits));
  const Pair product = __hmul2(factors[0], factors[1]);
  unsigned result = 0;
  memcpy(&result, static_cast<const void*>(&product), sizeof(result));
  return result;
}

}  // namespace troupe::detail::kernels
