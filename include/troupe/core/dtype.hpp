// Element types, and the C++ types that hold them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace troupe {

/// e4m3 and e5m2 are 8-bit floats. They are only stored, moved, converted and given to
/// `scaled_matmul`.
enum class DType : std::uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64, e4m3, e5m2 };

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

/// Four bits of exponent and three of fraction, up to 448. It has no infinity, so whatever is too
/// large becomes NaN. Rounds as `Half` does.
struct Float8E4M3 {
  Float8E4M3() = default;
  explicit Float8E4M3(float value);
  explicit operator float() const;
  std::uint8_t bits;
};

/// The upper half of a `Half`, up to 57,344.
struct Float8E5M2 {
  Float8E5M2() = default;
  explicit Float8E5M2(float value);
  explicit operator float() const;
  std::uint8_t bits;
};

namespace detail {

inline constexpr DType last_type = DType::e5m2;

struct TypeTraits {
  const char* name;
  std::size_t size;
  bool is_floating = false;
};

/// The one table of types. It is a switch so that kernels can read it too.
constexpr TypeTraits traits_of(DType type) {
  // clang-format off
  switch (type) {
    case DType::boolean: return {"bool", 1};
    case DType::u8:      return {"u8", 1};
    case DType::i8:      return {"i8", 1};
    case DType::i16:     return {"i16", 2};
    case DType::i32:     return {"i32", 4};
    case DType::i64:     return {"i64", 8};
    case DType::f16:     return {"f16", 2, true};
    case DType::bf16:    return {"bf16", 2, true};
    case DType::f32:     return {"f32", 4, true};
    case DType::f64:     return {"f64", 8, true};
    case DType::e4m3:    return {"e4m3", 1};
    case DType::e5m2:    return {"e5m2", 1};
  }
  // clang-format on
  return {"unknown", 1};
}

/// f16 or bf16.
constexpr bool is_half_type(DType type) {
  return traits_of(type).is_floating && traits_of(type).size == 2;
}

}  // namespace detail

/// Bytes per element.
constexpr std::size_t size_of(DType type) { return detail::traits_of(type).size; }

/// f16, bf16, f32 or f64: the floats that ops compute with.
constexpr bool is_floating(DType type) { return detail::traits_of(type).is_floating; }
constexpr bool is_float8(DType type) { return type == DType::e4m3 || type == DType::e5m2; }
constexpr bool is_integer(DType type) { return type >= DType::u8 && type <= DType::i64; }

/// "bool", "u8", "f32" and so on.
std::string_view to_string(DType type);

/// A C++ type that has a `DType`.
template <class T>
concept Element =
    std::same_as<T, bool> || std::same_as<T, std::uint8_t> || std::signed_integral<T> ||
    std::same_as<T, Half> || std::same_as<T, BFloat16> || std::same_as<T, float> ||
    std::same_as<T, double> || std::same_as<T, Float8E4M3> || std::same_as<T, Float8E5M2>;

template <Element T>
inline constexpr DType dtype_of = std::is_same_v<T, bool>           ? DType::boolean
                                  : std::is_same_v<T, std::uint8_t> ? DType::u8
                                  : std::is_same_v<T, Half>         ? DType::f16
                                  : std::is_same_v<T, BFloat16>     ? DType::bf16
                                  : std::is_same_v<T, float>        ? DType::f32
                                  : std::is_same_v<T, double>       ? DType::f64
                                  : std::is_same_v<T, Float8E4M3>   ? DType::e4m3
                                  : std::is_same_v<T, Float8E5M2>   ? DType::e5m2
                                  : sizeof(T) == 1                  ? DType::i8
                                  : sizeof(T) == 2                  ? DType::i16
                                  : sizeof(T) == 4                  ? DType::i32
                                                                    : DType::i64;

}  // namespace troupe
