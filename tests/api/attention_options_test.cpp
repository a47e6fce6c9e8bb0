// Attention with a window, a soft cap, a bias, a mask and dropout, beside the same spelled out.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(ChangedScores);

// In f64. `kept` multiplies the weights.
Tensor spelled_out_attention(const Tensors& x, const AttentionOptions& options,
                             const Tensor& kept) {
  const Worker worker = x[0].worker();
  const std::int64_t queries = x[0].size(1), keys = x[1].size(1), heads = x[0].size(2);
  const Tensor served = floor_divide(worker.arange(0, heads), heads / x[1].size(2));
  Tensor scores = einsum("bqhd,bkhd->bhqk", {x[0], index_select(x[1], 2, served)}) /
                  std::sqrt(static_cast<double>(x[0].size(3)));
  if (options.soft_cap) scores = tanh(scores / *options.soft_cap) * *options.soft_cap;
  const Tensor behind =
      unsqueeze(worker.arange(0, queries), 1) + (keys - queries) - worker.arange(0, keys);
  Tensor seen = logical_and(behind >= (options.causal ? 0 : -queries),
                            behind < options.window.value_or(keys));
  if (options.mask.defined()) seen = logical_and(seen, options.mask);
  if (x.size() > 3) scores = scores + x[3];
  const Tensor weights = where(seen, softmax(where(seen, scores, -1e300)), 0) * kept;
  return einsum("bhqk,bkhd->bqhd", {weights, index_select(x[2], 2, served)});
}

// Even scores and values that are one-hot show each weight's factor.
Tensor factors_of_dropout(const Worker& worker, const Shape& scores, double p,
                          Generator generator) {
  const Tensor q = worker.zeros({scores[0], scores[2], scores[1], scores[3]}, DType::f64),
               ones = cast(one_hot(worker.arange(0, scores[3]), scores[3]), DType::f64);
  const Tensor v = broadcast_to(unsqueeze(ones, 1), {scores[0], scores[3], 1, scores[3]});
  return transpose(attention(q, v, v, {.dropout = p, .generator = &generator}), 1, 2) * scores[3];
}

TEST_P(ChangedScores, ValuesAndGradientsAreThoseOfTheSpelledOutForm) {
  const std::int64_t most_tokens = worker().backend() == Backend::cuda ? 300 : 40;
  for (int seed = 0; seed < 32; ++seed) {
    SCOPED_TRACE(seed);
    Cases random(worker(), seed);
    const DType type = floating_types.at(seed % 4);
    const Sizes scores{random.between(1, 2), random.pick(Sizes{2, 4}),
                       random.between(1, most_tokens), random.between(1, most_tokens)};
    const std::int64_t size = random.pick(Sizes{8, 33, 64, 128});
    const Sizes of_q{scores[0], scores[2], scores[1], size},
        of_k{scores[0], scores[3], random.pick(Sizes{1, scores[1]}), size};
    Tensors given, wide;
    for (const Sizes& sizes : {of_q, of_k, of_k, random.shrunk(scores)}) {
      if (given.size() == 3 && random.one_in(3)) break;
      const DType own = given.size() == 3 && random.one_in(2) ? DType::f32 : type;
      given.push_back(random.place(random.values(sizes, own, -1, 1), own));
      wide.push_back(cast(given.back(), DType::f64));
    }
    Generator generator{.seed = static_cast<std::uint64_t>(seed)};
    AttentionOptions options{.causal = !random.one_in(3), .generator = &generator};
    if (options.causal && random.one_in(2)) options.window = random.between(1, most_tokens / 2);
    if (random.one_in(2)) options.soft_cap = 0.5;
    if (random.one_in(2))
      options.mask =
          random.place(random.values(random.shrunk(scores), DType::f32), DType::f32) > -2;
    if (random.one_in(2)) options.dropout = 0.25;
    const Tensor kept = factors_of_dropout(worker(), Shape(scores), options.dropout, generator),
                 dy = upload(worker(), random.values(of_q, type, -1, 1), type);

    Tensor y, wanted_y;
    const auto fused = [&](const Tensors& x) {
      options.bias = x.size() > 3 ? x[3] : Tensor();
      return (y = attention(x[0], x[1], x[2], options)) * dy;
    };
    const auto spelled = [&](const Tensors& x) {
      return (wanted_y = spelled_out_attention(x, options, kept)) * cast(dy, DType::f64);
    };
    Tensors got = value_and_grad(fused, given).gradients,
            wanted = value_and_grad(spelled, wide).gradients;
    got.push_back(y);
    wanted.push_back(wanted_y);
    for (std::size_t i = 0; i < got.size(); ++i) {
      const double step = std::max(epsilon(type), epsilon(got[i].dtype())),
                   largest = std::max(max(abs(wanted[i])).item<double>().get(), 1.0);
      EXPECT_TRUE(
          matches(got[i], download(wanted[i]), {0, (step > 1e-4 ? 4 : 100) * step * largest}))
          << i;
    }
  }
}

// The portable kernel takes f64 everywhere.
TEST_P(ChangedScores, TheyHoldWithLengthsAndStarts) {
  const std::int64_t tokens = on_cuda() ? 150 : 20;
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    Cases random(worker(), seed);
    const bool is_packed = seed % 2 == 0;
    const auto cut = static_cast<int>(random.between(1, tokens - 3));
    const Shape heads = is_packed ? Shape{tokens, 2, 16} : Shape{2, tokens, 2, 16};
    AttentionOptions options{.causal = true, .window = random.between(1, tokens)};
    (is_packed ? options.starts : options.key_lengths) = vector_on<int>(
        worker(), is_packed ? std::vector{0, cut, cut, cut + 2} : std::vector{cut, 0});
    const auto gradients = [&](const Tensors& inputs) {
      return value_and_grad(
                 [&](const Tensors& x) {
                   options.bias = x[3];
                   return sin(attention(x[0], x[1], x[2], options));
                 },
                 inputs)
          .gradients;
    };
    Tensors given, wide;
    for (const Shape& shape : {heads, heads, heads, Shape{1 + (seed / 4), tokens, tokens}})
      wide.push_back(cast(given.emplace_back(worker().random(shape, Normal{})), DType::f64));
    const Tensors got = gradients(given), wanted = gradients(wide);
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(matches(got[i], download(wanted[i]), {1e-4, 1e-4})) << i;
  }
}

TEST_P(ChangedScores, DropoutDrawsAnewForEachWeightAndEachRun) {
  const Tensor kept = cast(factors_of_dropout(worker(), {2, 3, 50, 64}, 0.25, {}) > 0, DType::f64);
  const auto share = [](const Tensor& x) { return mean(x).item<double>().get(); };
  EXPECT_NEAR(share(kept), 0.75, 0.015);
  for (const int axis : {0, 1, 2, 3})
    EXPECT_NEAR(share(kept * roll(kept, {1}, {axis})), 0.75 * 0.75, 0.02) << axis;

  const Tensor x = worker().random({1, 9, 2, 4}, Normal{}), y = empty_like(x);
  const Program program = record([&] { attention(x, x, x, {.dropout = 0.5}, into(y)); });
  program.run();
  const std::vector<float> first = floats(y);
  program.run();
  EXPECT_NE(floats(y), first);
  EXPECT_THAT(floats(attention(x, x, x, {.dropout = 1})), testing::Each(0));
}

TEST_P(ChangedScores, AHugeBiasOnAllKeysLeavesEvenWeightsAndMinusInfinityLeavesNone) {
  for (const DType type : {DType::f32, DType::bf16}) {
    const Tensor x = worker().random({1, 4, 1, 8}, Normal{}, type);
    for (const float bias : {-1e30F, -INFINITY}) {
      const AttentionOptions options{.bias = worker().full({1}, bias)};
      const Tensors gradients =
          value_and_grad([&](const Tensors& v) { return attention(x, x, v[0], options); }, {x})
              .gradients;
      EXPECT_THAT(floats(cast(gradients[0], DType::f32)), testing::Each(std::isinf(bias) ? 0 : 1));
    }
  }
}

TEST_P(ChangedScores, WhatDoesNotFitIsNamed) {
  const Tensor x = worker().zeros({2, 5, 3, 4});
  EXPECT_REJECTED(attention(x, x, x, {.window = 2}), "needs `causal`");
  EXPECT_REJECTED(attention(x, x, x, {.causal = true, .window = 0}), "the window is 0");
  EXPECT_REJECTED(attention(x, x, x, {.soft_cap = 0}), "the soft cap is 0");
  EXPECT_REJECTED(attention(x, x, x, {.dropout = 1.5}), "dropout is 1.5");
  EXPECT_REJECTED(attention(x, x, x, {.bias = worker().zeros({2, 5})}), "[2, 3, 5, 5]");
  EXPECT_REJECTED(attention(x, x, x, {.bias = worker().zeros({5}, DType::boolean)}), "bool mask");
  EXPECT_REJECTED(attention(x, x, x, {.mask = worker().zeros({5})}), "must be bool");
  EXPECT_REJECTED(attention_grad(x, x, x, x, attention_with_log_sums(x, x, x), {.dropout = 0.1}),
                  "value_and_grad");
}

}  // namespace
}  // namespace troupe::test
