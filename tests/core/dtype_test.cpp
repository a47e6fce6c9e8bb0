// The half types, and scalars.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

double decode(unsigned bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1;
  const int exponent = static_cast<int>(bits >> fraction_bits) & top;
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  double magnitude = std::ldexp(exponent == 0 ? 2 * fraction : 1 + fraction, exponent - (top / 2));
  if (exponent == top) magnitude = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

template <class T>
void check_every_value(int fraction_bits) {
  for (unsigned bits = 0; bits <= 0xffff; ++bits) {
    const auto value = static_cast<float>(std::bit_cast<T>(static_cast<std::uint16_t>(bits)));
    const double expected = decode(bits, fraction_bits);
    if (std::isnan(expected)) {
      ASSERT_TRUE(std::isnan(value) && std::isnan(static_cast<float>(T(value)))) << bits;
      continue;
    }
    ASSERT_EQ(value, expected) << bits;
    ASSERT_EQ(T(value).bits, bits);
    const double next = decode(bits + 1, fraction_bits);
    if (!std::isfinite(next)) continue;
    const auto tie = static_cast<float>((expected + next) / 2);
    ASSERT_EQ(T(tie).bits, bits + (bits % 2)) << "ties go to even";
    ASSERT_EQ(T(std::nextafter(tie, value)).bits, bits);
    ASSERT_EQ(T(std::nextafter(tie, static_cast<float>(next))).bits, bits + 1);
  }
}

TEST(DType, EveryHalfConvertsAndRoundsToNearestEven) { check_every_value<Half>(10); }
TEST(DType, EveryBFloat16ConvertsAndRoundsToNearestEven) { check_every_value<BFloat16>(7); }

TEST(DType, HalfOverflowsToInfinity) {
  EXPECT_EQ(static_cast<float>(Half(65519.0F)), 65504.0F);
  EXPECT_EQ(static_cast<float>(Half(65520.0F)), INFINITY);
  EXPECT_EQ(static_cast<float>(Half(-1e30F)), -INFINITY);
}

TEST(Scalar, KnowsWhenItIsAnExactInteger) {
  const std::int64_t large = (std::int64_t{1} << 62) + 1;
  EXPECT_EQ(Scalar(large).integer(), large);
  EXPECT_TRUE(Scalar(3.0).is_integer());
  EXPECT_FALSE(Scalar(3.5).is_integer());
  EXPECT_FALSE(Scalar(0x1p63).is_integer());
  EXPECT_FALSE(Scalar(NAN).is_integer());
  EXPECT_FALSE(Scalar(~std::uint64_t{0}).is_integer());
}

}  // namespace
}  // namespace troupe::test
