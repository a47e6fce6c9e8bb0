// Conversions between element types, the same on the host and on the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#include "core/view.hpp"
#include "kernels/arithmetic.hpp"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#ifdef __CUDA_ARCH__
#define TROUPE_UNROLL _Pragma("unroll")
#else
#define TROUPE_UNROLL
#endif

namespace troupe::detail::kernels {

template <class T>
inline constexpr bool is_half = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

/// The type that arithmetic on T is done in.
template <class T>
using Wide =
    std::conditional_t<is_half<T>, float, std::conditional_t<std::is_integral_v<T>, Index, T>>;

template <class T>
TROUPE_SHARED Wide<T> widen(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Half>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(static_cast<unsigned>(value.bits) << 16);
  } else
#endif
  {
    return static_cast<Wide<T>>(value);
  }
}

template <class T>
TROUPE_SHARED T round_to_half(float value) {
#ifdef __CUDA_ARCH__
  T result;
  result.bits = std::is_same_v<T, Half> ? __half_as_ushort(__float2half_rn(value))
                                        : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  return result;
#else
  return T(value);
#endif
}

/// Floats go to integers by truncating and saturating, with NaN as 0. Integers wrap.
template <class T, class From>
TROUPE_SHARED T narrow(From value) {
  if constexpr (is_half<T>) {
    return round_to_half<T>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<T, bool>) {
    return value != From{0};
  } else if constexpr (std::is_integral_v<T> && std::is_floating_point_v<From>) {
    using Limit = std::numeric_limits<T>;
    if (value != value) return 0;
    if (value <= static_cast<From>(Limit::min())) return Limit::min();
    if (value >= static_cast<From>(Limit::max())) return Limit::max();
    return static_cast<T>(value);
  } else {
    return static_cast<T>(value);
  }
}

#define TROUPE_FLOATING_CASES(visit) \
  case DType::f16:                   \
    return visit(Half{});            \
  case DType::bf16:                  \
    return visit(BFloat16{});        \
  case DType::f64:                   \
    return visit(double{});          \
  case DType::f32:                   \
    break;

// Kernels that take any type only move the 8-bit floats, so to them those are bytes.
#define TROUPE_INTEGER_CASES(visit) \
  case DType::e4m3:                 \
  case DType::e5m2:                 \
  case DType::u8:                   \
    return visit(std::uint8_t{});   \
  case DType::i8:                   \
    return visit(std::int8_t{});    \
  case DType::i16:                  \
    return visit(std::int16_t{});   \
  case DType::i32:                  \
    return visit(std::int32_t{});   \
  case DType::i64:                  \
    return visit(std::int64_t{});

// Each `with_*` calls `visit` with a value of the C++ type that matches. They are for host code.
// Those for all types have no default, so they do not compile until they list a new one.

template <class Visit>
auto with_floating(DType type, const Visit& visit) {
  switch (type) {
    TROUPE_FLOATING_CASES(visit)  // NOLINT(bugprone-branch-clone): its last case also breaks
    default:
      break;
  }
  return visit(float{});
}

/// Treats bool as u8.
template <class Visit>
auto with_number(DType type, const Visit& visit) {
  switch (type) {
    case DType::boolean:
      TROUPE_INTEGER_CASES(visit)
      TROUPE_FLOATING_CASES(visit)
  }
  return visit(float{});
}

template <class Visit>
auto with_type(DType type, const Visit& visit) {
  return type == DType::boolean ? visit(bool{}) : with_number(type, visit);
}

/// The type's `Wide`.
template <class Visit>
auto with_wide(DType type, const Visit& visit) {
  if (!is_floating(type)) return visit(Index{});
  return type == DType::f64 ? visit(double{}) : visit(float{});
}

/// An unsigned integer of the type's size, for kernels that only move data.
template <class Visit>
auto with_bits(DType type, const Visit& visit) {
  if (size_of(type) == 1) return visit(std::uint8_t{});
  if (size_of(type) == 2) return visit(std::uint16_t{});
  return size_of(type) == 4 ? visit(std::uint32_t{}) : visit(std::uint64_t{});
}

/// `with_type` for kernels.
template <class Visit>
TROUPE_SHARED auto with_stored_type(DType type, const Visit& visit) {
  switch (type) {
    case DType::boolean:
      return visit(bool{});
      TROUPE_INTEGER_CASES(visit)
      TROUPE_FLOATING_CASES(visit)
  }
  return visit(float{});
}

/// Element `at` of an array whose type is known only at run time.
template <class W>
TROUPE_SHARED W load(const void* data, DType type, Index at) {
  const auto read = [&](auto tag) {
    return static_cast<W>(widen(static_cast<const decltype(tag)*>(data)[at]));
  };
  switch (type) {
    case DType::boolean:
      TROUPE_INTEGER_CASES(read)
      TROUPE_FLOATING_CASES(read)
  }
  return read(float{});
}

/// Calls `use` with `value`, narrowed to a type that is known only at run time.
template <class W, class Use>
TROUPE_SHARED void with_value_as(DType type, W value, const Use& use) {
  with_stored_type(type, [&](auto tag) { use(narrow<decltype(tag)>(value)); });
}

template <class W>
TROUPE_SHARED void store(void* data, DType type, Index at, W value) {
  // NOLINTBEGIN(clang-analyzer-core.*): it supposes a reduction that has no output.
  with_value_as(type, value,
                [&](auto element) { static_cast<decltype(element)*>(data)[at] = element; });
  // NOLINTEND(clang-analyzer-core.*)
}

#undef TROUPE_FLOATING_CASES
#undef TROUPE_INTEGER_CASES

/// `sum` may be wider than the factors.
template <class Sum, class W>
TROUPE_SHARED void add_product(Sum& sum, W a, W b) {
  sum = multiply_add<Sum>(a, b, sum);
}

/// On a GPU, f32 takes the hardware's, which is good to two units in the last place.
template <class W>
TROUPE_SHARED W reciprocal_root(W x) {
#ifdef __CUDA_ARCH__
  return rsqrt(x);
#else
  return 1 / std::sqrt(x);
#endif
}

/// No value of W is less.
template <class W>
TROUPE_SHARED W least() {
  if constexpr (std::is_integral_v<W>) {
    return std::numeric_limits<W>::min();
  } else {
    return -std::numeric_limits<W>::infinity();
  }
}

}  // namespace troupe::detail::kernels
