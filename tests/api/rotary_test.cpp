// Rotary embeddings against plain doubles.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

Array plain_rotary(const Array& x, const Array& positions, const Array& frequencies,
                   bool interleaved) {
  const std::int64_t pairs = x.columns() / 2;
  return tabulate(x.sizes, [&](Sizes at) {
    const std::int64_t i = at.back(), pair = interleaved ? i / 2 : i % pairs;
    const bool is_second = interleaved ? i % 2 == 1 : i >= pairs;
    const double angle = positions.at({at.begin(), at.end() - 2}) * frequencies.values[pair],
                 own = x.at(at);
    at.back() += (is_second ? -1 : 1) * (interleaved ? 1 : pairs);
    return (own * std::cos(angle)) + ((is_second ? 1 : -1) * x.at(at) * std::sin(angle));
  });
}

TROUPE_BACKEND_SUITE(Rotary);

TEST_P(Rotary, MatchesTheReferenceInEveryTypeAndLayoutAndFarAlong) {
  Cases random(worker(), 1);
  for (int round = 0; round < 120; ++round) {
    const DType type = floating_types[round % 4],
                position_type = random.pick(std::array{DType::i32, DType::i64, DType::f32});
    Sizes sizes = random.sizes(0, 3, 12);
    const Array positions = random.values(random.shrunk(sizes), position_type, 0, 1e5);
    const std::int64_t pairs = random.pick(Sizes{1, 3, 8, 16, 20});
    sizes.insert(sizes.end(), {random.pick(Sizes{1, 3, 9}), 2 * pairs});
    const Array x = random.values(sizes, type);
    RotaryOptions options{.base = 500, .interleaved = random.one_in(2)};
    Array frequencies = tabulate({pairs}, [&](auto& at) {
      return std::pow(500, -static_cast<double>(at[0]) / static_cast<double>(pairs));
    });
    if (random.one_in(3))
      options.frequencies =
          random.place(frequencies = random.values({pairs}, DType::f32, 0, 1), DType::f32);
    const Array expected = plain_rotary(x, positions, frequencies, options.interleaved);
    const Tolerance tolerance = tolerance_of(type, type == DType::f64 ? 1e6 : 4);
    const Tensor places = random.place(positions, position_type), own = random.place(x, type);
    ASSERT_TRUE(random.check([&](auto& out) { return rotary(own, places, options, out); }, expected,
                             type, tolerance));
    if (own.count() != 0) record([&] { rotary(own, places, options, into(own)); }).run();
    ASSERT_TRUE(matches(own, expected, tolerance));
  }
}

TEST_P(Rotary, ItsGradientMatchesFiniteDifferences) {
  Cases random(worker(), 2);
  const Array x = random.values({2, 3, 2, 4}, DType::f64),
              error = random.values(x.sizes, DType::f64);
  const Tensor positions = worker().arange(5, 8);
  for (const bool interleaved : {false, true}) {
    const auto loss = [&](const Array& at) {
      return dot(error, download(rotary(upload(worker(), at, DType::f64), positions,
                                        {.interleaved = interleaved})));
    };
    EXPECT_TRUE(is_gradient(download(rotary_grad(upload(worker(), error, DType::f64), positions,
                                                 {.interleaved = interleaved})),
                            loss, x));
  }
}

TEST_P(Rotary, BadArgumentsSayWhatToChange) {
  const Tensor x = worker().zeros({2, 3, 1, 4}), positions = worker().arange(0, 3);
  EXPECT_REJECTED(rotary(slice(x, 3, 0, 3), positions), "rotary", "even size");
  EXPECT_REJECTED(rotary(x, worker().arange(0, 2)), "broadcast to [2, 3]");
  EXPECT_REJECTED(rotary(x, positions, {.base = 0}), "the base is 0");
  EXPECT_REJECTED(rotary_grad(x, positions, {.frequencies = worker().zeros({4})}), "rotary_grad",
                  "must have shape [2]");
}

}  // namespace
}  // namespace troupe::test
