// What all kernels that are compiled at run time are written in. Only NVRTC reads this file.
#pragma once

// As much of the standard library as the formulas use. NVRTC has none.
namespace std {
using uint8_t = unsigned char;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
template <class A, class B>
inline constexpr bool is_same_v = false;
template <class A>
inline constexpr bool is_same_v<A, A> = true;
template <class A>
inline constexpr bool is_integral_v = !is_same_v<A, float>;
inline float fabs(float x) { return fabsf(x); }
inline float exp(float x) { return expf(x); }
inline float log(float x) { return logf(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float tanh(float x) { return tanhf(x); }
inline float sin(float x) { return sinf(x); }
inline float cos(float x) { return cosf(x); }
inline float erf(float x) { return erff(x); }
inline float log1p(float x) { return log1pf(x); }
inline float expm1(float x) { return expm1f(x); }
inline float floor(float x) { return floorf(x); }
inline float ceil(float x) { return ceilf(x); }
inline float rint(float x) { return rintf(x); }
inline float trunc(float x) { return truncf(x); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float pow(float a, float b) { return powf(a, b); }
inline float fmod(float a, float b) { return fmodf(a, b); }
}  // namespace std

#include "kernels/formulas.hpp"
#include "kernels/generated/jobs.hpp"

namespace troupe::detail::kernels {

// The element types, by the names that `to_string` gives them.
using u8 = unsigned char;
using e4m3 = u8;
using e5m2 = u8;
using i8 = signed char;
using i16 = short;
using i64 = long long;
using f32 = float;
enum class f16 : unsigned short {};
enum class bf16 : unsigned short {};

template <class T>
__forceinline__ float widen(T value) {
  if constexpr (std::is_same_v<T, bf16>) {
    return __uint_as_float(static_cast<unsigned>(value) << 16);
  } else if constexpr (std::is_same_v<T, f16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(static_cast<unsigned short>(value)));
    return wide;
  } else {
    return static_cast<float>(value);
  }
}

// One instruction rounds two values, the first into the lower half.
template <class T>
__forceinline__ unsigned round_pair(float first, float second) {
  unsigned pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T>
inline constexpr bool is_half = std::is_same_v<T, f16> || std::is_same_v<T, bf16>;

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

// Left to itself, the compiler splits a pack of small elements into narrow accesses.
template <class T, int N>
using Words = Pack<unsigned, sizeof(T) * N / 4>;

/// Rounds each to T.
template <class T, int Count>
__forceinline__ void round_all(float (&values)[Count]) {
#pragma unroll
  for (int j = 0; j < Count; ++j) {
    if constexpr (!is_half<T>) {
      values[j] = widen(static_cast<T>(values[j]));
    } else if (j % 2 == 0) {
      const int next = j + 1 < Count ? j + 1 : j;
      const unsigned pair = round_pair<T>(values[j], values[next]);
      values[j] = widen(static_cast<T>(pair & 0xffff));
      values[next] = std::is_same_v<T, bf16> ? __uint_as_float(pair & 0xffff0000)
                                             : widen(static_cast<T>(pair >> 16));
    }
  }
}

template <class T, int N>
__forceinline__ Pack<T, N> narrow_pack(const float* values) {
  Pack<T, N> pack;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if constexpr (!is_half<T>) {
      pack.at[j] = static_cast<T>(values[j]);
    } else if (j % 2 == 0) {
      const unsigned pair = round_pair<T>(values[j], values[N > 1 ? j + 1 : j]);
      memcpy(&pack.at[j], &pair, N > 1 ? sizeof(pair) : sizeof(T));
    }
  }
  return pack;
}

/// As in cuda/common.cuh.
__forceinline__ void follow_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace troupe::detail::kernels
