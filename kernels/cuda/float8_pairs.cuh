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
  const unsigned spread = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const std::array<unsigned, 2> bits{
      (spread & 0x80008000) | ((spread & 0x7f007f00) >> (is_f16 ? 1 : 4)),
      is_f16 ? 0x5c005c00U : 0x7b807b80U};
  std::array<Pair, 2> factors;
  memcpy(static_cast<void*>(&factors), &bits, sizeof(bits));
  const Pair product = __hmul2(factors[0], factors[1]);
  unsigned result = 0;
  memcpy(&result, static_cast<const void*>(&product), sizeof(result));
  return result;
}

}  // namespace troupe::detail::kernels
