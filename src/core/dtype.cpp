// Names of the element types, and conversions of the narrow floats on the host.
#include <bit>
#include <cmath>

#include <troupe/core/device.hpp>
#include <troupe/core/dtype.hpp>

#include "core/float8.hpp"

namespace troupe {
namespace {

constexpr std::uint32_t float_infinity = 0x7f800000;
// Moves an exponent from binary16's bias to a float's.
constexpr std::uint32_t rebias = (127U - 15U) << 23;

// `bits / 2^shift`, to nearest, ties to even.
std::uint32_t shift_rounding(std::uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

std::uint32_t half_magnitude(float magnitude) {
  if (std::isnan(magnitude)) return 0x7e00;
  if (magnitude >= 65520.0F) return 0x7c00;
  if (magnitude < 0x1p-14F) return static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  return shift_rounding(std::bit_cast<std::uint32_t>(magnitude) - rebias, 13);
}

}  // namespace

Half::Half(float value)
    : bits(static_cast<std::uint16_t>((std::signbit(value) ? 0x8000U : 0U) |
                                      half_magnitude(std::fabs(value)))) {}

Half::operator float() const {
  const std::uint32_t magnitude = bits & 0x7fffU;
  float value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= 0x7c00) {
    value = std::bit_cast<float>(float_infinity | (magnitude << 13));
  } else if (magnitude >= 0x0400) {
    value = std::bit_cast<float>((magnitude << 13) + rebias);
  }
  return (bits & 0x8000U) != 0 ? -value : value;
}

BFloat16::BFloat16(float value)
    : bits(static_cast<std::uint16_t>(
          std::isnan(value) ? 0x7fc0 : shift_rounding(std::bit_cast<std::uint32_t>(value), 16))) {}

BFloat16::operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

Float8E4M3::Float8E4M3(float value) : bits(detail::Float8Format(DType::e4m3).encode(value)) {}
Float8E4M3::operator float() const { return detail::Float8Format(DType::e4m3).decode(bits); }

Float8E5M2::Float8E5M2(float value) : bits(detail::Float8Format(DType::e5m2).encode(value)) {}
Float8E5M2::operator float() const { return detail::Float8Format(DType::e5m2).decode(bits); }

std::string_view to_string(DType type) { return detail::traits_of(type).name; }

std::string_view to_string(Backend backend) {
  if (backend == Backend::automatic) return "auto";
  return backend == Backend::cuda ? "cuda" : "host";
}

}  // namespace troupe
