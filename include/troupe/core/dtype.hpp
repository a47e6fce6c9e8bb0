// Element types, and the C++ types that hold them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace troupe {

enum class DType : std::uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64 };

/// IEEE binary16, laid out like CUDA's `__half`. Conversion rounds to nearest, ties to even.
struct Half {
  Half() = default;
  explicit Half(float value);
  explicit operator float() const;
  std::uint16_t bits;
};

/// The upper half of a float, laid out like CUDA's `__nv_bfloat16`. Rounds as `Half` does.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const;
  std::uint16_t bits;
};

/// Bytes per element.
constexpr std::size_t size_of(DType type) {
  switch (type) {
    case DType::i64:
    case DType::f64:
      return 8;
    case DType::i32:
    case DType::f32:
      return 4;
    case DType::i16:
    case DType::f16:
    case DType::bf16:
      return 2;
    default:
      return 1;
  }
}

constexpr bool is_floating(DType type) { return type >= DType::f16; }

/// "bool", "u8", "f32" and so on.
std::string_view to_string(DType type);

/// A C++ type that has a `DType`.
template <class T>
concept Element = std::same_as<T, bool> || std::same_as<T, std::uint8_t> ||
                  std::signed_integral<T> || std::same_as<T, Half> || std::same_as<T, BFloat16> ||
                  std::same_as<T, float> || std::same_as<T, double>;

template <Element T>
inline constexpr DType dtype_of = std::is_same_v<T, bool>           ? DType::boolean
                                  : std::is_same_v<T, std::uint8_t> ? DType::u8
                                  : std::is_same_v<T, Half>         ? DType::f16
                                  : std::is_same_v<T, BFloat16>     ? DType::bf16
                                  : std::is_same_v<T, float>        ? DType::f32
                                  : std::is_same_v<T, double>       ? DType::f64
                                  : sizeof(T) == 1                  ? DType::i8
                                  : sizeof(T) == 2                  ? DType::i16
                                  : sizeof(T) == 4                  ? DType::i32
                                                                    : DType::i64;

}  // namespace troupe
