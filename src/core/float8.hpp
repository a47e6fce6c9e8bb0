// The bits of the 8-bit floats. Both back ends use these functions.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include <troupe/core/dtype.hpp>

namespace troupe::detail {

struct Float8Format {
  constexpr explicit Float8Format(DType type)
      : fraction_bits(type == DType::e4m3 ? 3 : 2),
        bias(type == DType::e4m3 ? 7 : 15),
        first_not_finite(type == DType::e4m3 ? nan : 0x7c) {}

  /// To nearest, ties to even.
  constexpr std::uint8_t encode(float value) const {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffff, shift = 23 - fraction_bits;
    std::uint32_t code = nan;
    if (magnitude < rebias() + (1U << 23)) {
      code = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + counter()) -
             std::bit_cast<std::uint32_t>(counter());
    } else if (magnitude <= 0x7f800000) {
      code = (magnitude - rebias() + (1U << (shift - 1)) - 1 + (magnitude >> shift & 1)) >> shift;
      code = std::min(code, first_not_finite);
    }
    return static_cast<std::uint8_t>((bits >> 24 & sign) | code);
  }

  constexpr float decode(std::uint32_t bits) const {
    const std::uint32_t code = bits & ~sign;
    auto value = std::bit_cast<float>((code << (23 - fraction_bits)) + rebias());
    if (code >> fraction_bits == 0) {
      value = std::bit_cast<float>(std::bit_cast<std::uint32_t>(counter()) + code) - counter();
    } else if (code >= first_not_finite) {
      value = code == 0x7c ? std::numeric_limits<float>::infinity()
                           : std::numeric_limits<float>::quiet_NaN();
    }
    return (bits & sign) != 0 ? -value : value;
  }

  constexpr float largest() const { return decode(first_not_finite - 1); }

  /// Moves an exponent from this format's bias to a float's.
  constexpr std::uint32_t rebias() const { return (127 - bias) << 23; }
  /// A float whose last bit is worth the smallest subnormal, so its low bits count those.
  constexpr float counter() const {
    return std::bit_cast<float>(rebias() + ((24 - fraction_bits) << 23));
  }

  static constexpr std::uint32_t sign = 0x80, nan = 0x7f;
  std::uint32_t fraction_bits, bias, first_not_finite;
};

}  // namespace troupe::detail
