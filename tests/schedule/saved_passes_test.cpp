// Random orders of the ops that a recorded program merges, against the same ops one by one.
#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(SavedPasses);

/// An op mostly reads a recent result, so it may be merged. Others read or write that in between.
Tensors mergeable_ops(unsigned seed, const Tensors& inputs, const Tensor& labels) {
  std::mt19937 random(seed);
  Tensors values{clone(inputs[0]), clone(inputs[1])}, results;
  const Tensor &weight = inputs[2], row = select(inputs[0], 0, 0);
  const auto recent = [&] { return values[values.size() - 1 - (random() % 3 == 0 ? 1 : 0)]; };
  for (int i = 0; i < 12; ++i) {
    const Tensor a = recent(), b = values[random() % values.size()];
    const unsigned choice = random() % 14;
    if (choice <= 1) values.push_back(matmul(a, weight));
    if (choice == 2) values.push_back(linear(a, weight, row));
    if (choice == 3) values.push_back(a + b);
    if (choice == 4) values.push_back(b + a);
    if (choice == 5) values.push_back(gelu(a));
    if (choice == 6) values.push_back(gelu_grad(a, b));
    if (choice == 7) values.push_back(rms_norm_grad(a, b, row, 1).x);
    if (choice == 8) values.push_back(layer_norm_grad(a, b, {}, 1).x);
    if (choice == 9) values.push_back(cross_entropy(a, labels).gradient);
    if (choice == 10) values.push_back(a * 0.5);
    if (choice == 11) add_(b, a);
    if (choice == 12) results.push_back(a);
    if (choice == 13) results.insert(results.end(), {matmul(transpose(a), b), sum(recent(), 0)});
  }
  results.push_back(values.back());
  return results;
}

TEST_P(SavedPasses, ChangeResultsOnlyByRounding) {
  for (int seed = 0; seed < setting("TROUPE_TEST_SEEDS", 200); ++seed) {
    const std::int64_t rows = 24, columns = std::array{32, 7, 264}[seed % 3];
    Generator generator{.seed = static_cast<unsigned>(seed)};
    const auto draw = [&](const Shape& shape, double stddev) {
      return worker().random(shape, Normal{0, stddev}, DType::f16, &generator);
    };
    const Tensors inputs{draw({rows, columns}, 1), draw({rows, columns}, 1),
                         draw({columns, columns}, 1 / std::sqrt(columns))};
    const Tensor labels = argmax(inputs[1], 1);
    const Tensors wanted = mergeable_ops(seed, inputs, labels);
    Tensors got;
    record([&] { got = mergeable_ops(seed, inputs, labels); }).run();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const Tensor exact = cast(wanted[i], DType::f32);
      const Tensor error = norm(cast(got[i], DType::f32) - exact) / (norm(exact) + 0.01);
      ASSERT_LT(error.item<float>().get(), 0.02) << "seed " << seed << ", result " << i;
    }
  }
}

TEST_P(SavedPasses, ALossWritesItsGradientOverLogitsThatNothingElseNeeds) {
  const Tensor x = worker().random({64, 1}, Normal{}),
               weight = worker().random({1000, 1}, Normal{});
  const Tensor labels = worker().arange(0, 64);
  const auto loss = [&](const Tensors& w) {
    return mean(cross_entropy(linear(x, w[0]), labels).loss);
  };
  const Arena arena;
  Tensor gradient;
  record([&] { gradient = value_and_grad(loss, {weight}).gradients[0]; }, {.arena = arena}).run();
  EXPECT_TRUE(
      matches(gradient, download(value_and_grad(loss, {weight}).gradients[0]), {1e-4, 1e-7}));
  EXPECT_LT(arena.bytes(), 1.1 * 64 * 1000 * sizeof(float));
}

}  // namespace
}  // namespace troupe::test
