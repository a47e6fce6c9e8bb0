// Arithmetic that is the same on the host and on the GPU. NVRTC reads this file too.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC_RTC__
#define TROUPE_SHARED __device__ __forceinline__
#elif defined(__CUDACC__)
#define TROUPE_SHARED __host__ __device__ __forceinline__
#else
#define TROUPE_SHARED inline
#endif

namespace troupe::detail::kernels {

/// Integers wrap on overflow, which plain signed arithmetic does not promise.
template <class W>
TROUPE_SHARED W plus(W a, W b) {
  if constexpr (std::is_integral_v<W>) {
    return static_cast<W>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
  } else {
    return a + b;
  }
}

template <class W>
TROUPE_SHARED W times(W a, W b) {
  if constexpr (std::is_integral_v<W>) {
    return static_cast<W>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
  } else {
    return a * b;
  }
}

/// On a GPU, f32 takes one instruction and is good to one unit in the last place. Subnormal
/// arguments and results count as 0.
template <class W>
TROUPE_SHARED W quick_reciprocal(W x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<W, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  } else
#endif
  {
    return 1 / x;
  }
}

#ifdef __CUDACC__
/// Subnormal results are 0.
__device__ __forceinline__ float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

/// On a GPU, f32 takes the hardware's exponential. For arguments that are not positive, that is
/// good to a few units in the last place for every result large enough to matter beside 1.
/// Subnormal results are 0.
template <class W>
TROUPE_SHARED W exponential(W x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<W, float>) {
    // NOLINTNEXTLINE(modernize-use-std-numbers): NVRTC has no <numbers>.
    return power_of_2(x * 1.44269504F);
  } else
#endif
  {
    return std::exp(x);
  }
}

/// a b + c. A GPU rounds it once, and the host twice.
template <class W>
TROUPE_SHARED W multiply_add(W a, W b, W c) {
#ifdef __CUDA_ARCH__
  return std::fma(a, b, c);
#else
  return (a * b) + c;
#endif
}

template <class W>
TROUPE_SHARED bool is_nan(W value) {
  if constexpr (std::is_integral_v<W>) {
    return false;
  } else {
    return value != value;
  }
}

/// The greater of two, or NaN if either is.
template <class W>
TROUPE_SHARED W greater_of(W a, W b) {
  return a > b || is_nan(a) ? a : b;
}

template <class W>
TROUPE_SHARED W lesser_of(W a, W b) {
  return a < b || is_nan(a) ? a : b;
}

}  // namespace troupe::detail::kernels
