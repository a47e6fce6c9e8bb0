// Counter-based random numbers: element i depends on the generator and on i, and on nothing else.
#pragma once

#include <array>
#include <numbers>

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

using PhiloxBlock = std::array<std::uint32_t, 4>;

/// Philox4x32-10 (Salmon et al., 2011), with the counter laid out as cuRAND does. It is written
/// out here because a host-only build has no cuRAND and must give the same numbers.
TROUPE_SHARED PhiloxBlock philox(const Generator& generator, std::uint64_t block) {
  const auto low = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  const auto high = [](std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); };
  const std::uint64_t counter = generator.offset + block;
  PhiloxBlock x{low(counter), high(counter), low(generator.subsequence),
                high(generator.subsequence)};
  std::uint32_t key0 = low(generator.seed);
  std::uint32_t key1 = high(generator.seed);
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * x[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * x[2];
    x = {high(second) ^ x[1] ^ key0, low(second), high(first) ^ x[3] ^ key1, low(first)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return x;
}

/// Types of eight bytes are drawn in double, two to a counter; the others in float, four.
constexpr Index draws_per_counter(DType type) { return size_of(type) == 8 ? 2 : 4; }

/// Draw `i` of a block, in the open interval (0, 1), so that its logarithm is finite.
template <class W>
TROUPE_SHARED W unit_interval(const PhiloxBlock& block, int i) {
  if constexpr (std::is_same_v<W, float>) {
    return (static_cast<float>(block[i] >> 9) + 0.5F) * 0x1p-23F;
  } else {
    const std::uint64_t bits = std::uint64_t{block[2 * i]} << 32 | block[(2 * i) + 1];
    return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52;
  }
}

template <class W>
struct RandomBlock {
  static constexpr int draws = 16 / sizeof(W);
  void* out;
  DType type;
  Index count;
  op::Random random;
  /// The least and greatest values of `type` in a uniform distribution's [a, b).
  W floor, ceiling;

  // Box and Muller's transform makes two normal draws from two uniform ones.
  static TROUPE_SHARED W standard_normal(const PhiloxBlock& block, int i) {
    const W radius = std::sqrt(-2 * std::log(unit_interval<W>(block, i & ~1)));
    const W angle = W(2 * std::numbers::pi) * unit_interval<W>(block, i | 1);
    return radius * ((i & 1) == 0 ? std::cos(angle) : std::sin(angle));
  }

  TROUPE_SHARED W draw(const PhiloxBlock& block, int i) const {
    const W a = static_cast<W>(random.a);
    const W b = static_cast<W>(random.b);
    const W u = unit_interval<W>(block, i);
    switch (random.distribution) {
      case op::Distribution::uniform:
        return greater_of(floor, lesser_of((a * (1 - u)) + (b * u), ceiling));
      case op::Distribution::normal:
        return a + (b * standard_normal(block, i));
      case op::Distribution::log_normal:
        return std::exp(a + (b * standard_normal(block, i)));
      case op::Distribution::bernoulli:
        return u < a ? 1 : 0;
      case op::Distribution::exponential:
        return -std::log(u) / a;
      case op::Distribution::geometric:
        return std::floor(std::log(u) / std::log1p(-a)) + 1;
      default:
        return a + (b * std::tan(W(std::numbers::pi) * (u - W(0.5))));
    }
  }

  TROUPE_SHARED void operator()(Index counter) const {
    const PhiloxBlock block = philox(random.generator, counter);
    for (int i = 0; i < draws; ++i) {
      const Index at = (counter * draws) + i;
      if (at < count) store(out, type, at, draw(block, i));
    }
  }
};

/// The neighbour of `value` among the values of T, upwards or downwards.
template <class T>
T neighbour(T value, bool up) {
  if constexpr (is_half<T>) {
    if (widen(value) == 0) value.bits = up ? 0x0000 : 0x8000;
    const bool grows = up == ((value.bits & 0x8000) == 0);
    value.bits = static_cast<std::uint16_t>(value.bits + (grows ? 1 : -1));
    return value;
  } else {
    return std::nextafter(value, up ? -least<T>() : least<T>());
  }
}

/// The least and the greatest value of a floating type in [low, high). Rounding a draw could
/// otherwise carry it out of the interval.
inline std::array<double, 2> interval_in(DType type, double low, double high) {
  return with_floating(type, [&]<class T>(T) {
    const T first = narrow<T>(low);
    const T last = narrow<T>(high);
    return std::array<double, 2>{widen(widen(first) < low ? neighbour(first, true) : first),
                                 widen(widen(last) < high ? last : neighbour(last, false))};
  });
}

template <class Machine>
void run(Machine& machine, const op::Random& random, Views views, Flag* /*flag*/) {
  const View& out = views[0];
  const Index count = out.layout.count();
  const auto interval = interval_in(out.type, random.a, random.b);
  const auto fill = [&]<class W>(W) {
    machine.each(divide_up(count, RandomBlock<W>::draws),
                 RandomBlock<W>{out.data, out.type, count, random, static_cast<W>(interval[0]),
                                static_cast<W>(interval[1])});
  };
  if (draws_per_counter(out.type) == 2) {
    fill(double{});
  } else {
    fill(float{});
  }
}

}  // namespace troupe::detail::kernels
