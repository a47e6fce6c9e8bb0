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

/// N draws of type W, from one thread.
template <class W, int N>
struct Draws {
  static constexpr int per_counter = 16 / sizeof(W);
  op::Random random;
  /// The least and greatest values of the tensor's type in a uniform distribution's [a, b).
  W floor, ceiling;

  // Box and Muller's transform makes two normal draws from two uniform ones.
  static TROUPE_SHARED void make_normal(Pack<W, N>& values) {
    TROUPE_UNROLL
    for (int i = 0; i < N; i += 2) {
      const W radius = std::sqrt(-2 * std::log(values.at[i]));
      const W angle = W(2 * std::numbers::pi) * values.at[i + 1];
      values.at[i] = radius * std::cos(angle);
      values.at[i + 1] = radius * std::sin(angle);
    }
  }

  TROUPE_SHARED Pack<W, N> uniform(Index number) const {
    Pack<W, N> values;
    TROUPE_UNROLL
    for (int first = 0; first < N; first += per_counter) {
      const PhiloxBlock block =
          philox(random.generator, (number * (N / per_counter)) + (first / per_counter));
      TROUPE_UNROLL
      for (int i = 0; i < per_counter; ++i) values.at[first + i] = unit_interval<W>(block, i);
    }
    return values;
  }

  TROUPE_SHARED Pack<W, N> shaped(Index number) const {
    const W a = static_cast<W>(random.a);
    const W b = static_cast<W>(random.b);
    Pack<W, N> values = uniform(number);
    const auto each = [&](const auto& formula) {
      TROUPE_UNROLL
      for (W& value : values.at) value = formula(value);
      return values;
    };
    switch (random.distribution) {
      case op::Distribution::uniform:
        return each(
            [&](W u) { return greater_of(floor, lesser_of((a * (1 - u)) + (b * u), ceiling)); });
      case op::Distribution::normal:
      case op::Distribution::log_normal:
        make_normal(values);
        each([&](W z) { return a + (b * z); });
        return random.distribution == op::Distribution::normal
                   ? values
                   : each([](W x) { return std::exp(x); });
      case op::Distribution::bernoulli:
        return each([&](W u) { return u < a ? W{1} : W{0}; });
      case op::Distribution::exponential:
        return each([&](W u) { return -std::log(u) / a; });
      case op::Distribution::geometric:
        return each([miss = std::log1p(-a)](W u) { return std::floor(std::log(u) / miss) + 1; });
      default:
        return each([&](W u) { return a + (b * std::tan(W(std::numbers::pi) * (u - W(0.5)))); });
    }
  }
};

template <class W, int N>
struct RandomPack : Draws<W, N> {
  void* out;
  DType type;
  Index count;

  TROUPE_SHARED void operator()(Index number) const {
    const Pack<W, N> values = this->shaped(number);
    with_stored_type(type, [&](auto tag) {
      using T = decltype(tag);
      if constexpr ((sizeof(T) == 8) == (sizeof(W) == 8))
        write_some(static_cast<T*>(out) + (number * N), narrow_pack<T>(values),
                   count - (number * N));
    });
  }
};

template <class T>
struct DropoutPack {
  static constexpr int n = is_half<T> ? 8 : 4;
  Draws<float, n> draws;
  bool* mask;
  T* y;
  const T* x;
  Index count;

  TROUPE_SHARED void operator()(Index number) const {
    const Index first = number * n;
    const Pack<T, n> in = load_some<n>(x + first, count - first);
    const Pack<float, n> chances = draws.uniform(number);
    const auto scale = static_cast<Wide<T>>(draws.random.kept_scale);
    Pack<bool, n> kept;
    Pack<Wide<T>, n> result;
    TROUPE_UNROLL
    for (int j = 0; j < n; ++j) {
      kept.at[j] = chances.at[j] < static_cast<float>(draws.random.a);
      result.at[j] = kept.at[j] ? widen(in.at[j]) * scale : 0;
    }
    write_some(mask + first, kept, count - first);
    write_some(y + first, narrow_pack<T>(result), count - first);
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
  if (random.drops) {
    return with_floating(views[1].type, [&]<class T>(T) {
      machine.each(divide_up(count, DropoutPack<T>::n),
                   DropoutPack<T>{
                       {random, 0, 1}, out.as<bool>(), views[1].as<T>(), views[2].as<T>(), count});
    });
  }
  const auto interval = interval_in(out.type, random.a, random.b);
  const auto fill = [&]<class W, int N>(Pack<W, N> /*tag*/) {
    machine.each(divide_up(count, N), RandomPack<W, N>{{random, static_cast<W>(interval[0]),
                                                        static_cast<W>(interval[1])},
                                                       out.data,
                                                       out.type,
                                                       count});
  };
  if (size_of(out.type) == 8) return fill(Pack<double, 2>{});
  size_of(out.type) == 4 ? fill(Pack<float, 4>{}) : fill(Pack<float, 8>{});
}

}  // namespace troupe::detail::kernels
