// A generation server whose weights are in 8 bits.
#include "support/small_llama.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Float8Weights);

constexpr std::int64_t wide_model = 1072, wide_hidden = 80, wide_vocabulary = 50;

// Whole multiples of a power of two, up to 7, which 8 bits hold exactly. With `is_off`, the smaller
// ones are 2% too small, which 8 bits round away.
NamedTensors wide_weights(const Worker& worker, DType type, bool is_off) {
  Generator generator{5};
  const auto draw = [&](const Shape& shape, double unit, bool is_narrowed = true) {
    const Tensor steps = floor(random_(worker.empty(shape), Uniform{-7, 8}, &generator));
    return cast(where(abs(steps) < 7, steps * (is_off && is_narrowed ? 0.98 : 1), steps) * unit,
                type);
  };
  return {{"embedding", draw({wide_vocabulary, wide_model}, 0x1p-2, false)},
          {"gain", worker.full({wide_model}, 1.25, type)},
          {"gate", draw({wide_hidden, wide_model}, 0x1p-7)},
          {"up", draw({wide_hidden, wide_model}, 0x1p-8)},
          {"down", draw({wide_model, wide_hidden}, 0x1p-4)},
          {"turned", draw({wide_model, 8}, 0x1p-7)},
          {"head", draw({wide_vocabulary, wide_model}, 0x1p-7)},
          {"bias", draw({wide_vocabulary}, 0x1p-3, false)}};
}

Tensor wide_logits(const Weights& weights, const Tensor& tokens, const TokenContext& context) {
  Tensor x = gather_rows(weights["embedding"], tokens);
  const Tensor y = rms_norm(x, weights["gain"]);
  x = x + linear(silu(linear(y, weights["gate"])) * linear(y, weights["up"]), weights["down"]);
  const Tensor heads = unsqueeze(matmul(x, weights["turned"]), 2);
  x = x + mean(context.attend(0, heads, heads, heads), -1);
  return linear(context.needed(x), weights["head"], weights["bias"]);
}

// For prompts that go in steps of 1 to 40 tokens.
std::vector<float> chances_from(const GenerationServer& server) {
  std::vector<float> all;
  for (const int length : {1, 3, 12, 16, 40}) {
    Ids prompt;
    for (int i = 0; i < length; ++i) prompt.push_back(((7 * i) + length) % 47);
    const TokenStream stream =
        server.submit(prompt, {.max_tokens = 1, .temperature = 0, .log_probabilities = true});
    stream.get();
    all.push_back(stream.log_probabilities().at(0));
  }
  return all;
}

constexpr auto serve_wide = [](const Group& group, const NamedTensors& weights, bool fp8) {
  return GenerationServer({group}, weights, wide_logits,
                          {.max_length = 48, .max_batch = 4, .step_tokens = 40, .fp8 = fp8});
};

TEST_P(Float8Weights, AnswerAsTheRoundedWeightsDoAtEverySize) {
  for (const auto& [type, tolerance] :
       {std::pair{DType::f32, 1e-4}, {DType::f16, 5e-3}, {DType::bf16, 4e-2}}) {
    SCOPED_TRACE(to_string(type));
    const auto near_exact = testing::Pointwise(
        testing::FloatNear(static_cast<float>(tolerance)),
        chances_from(serve_wide(worker(), wide_weights(worker(), type, false), false)));
    NamedTensors off = wide_weights(worker(), type, true);
    EXPECT_THAT(chances_from(serve_wide(worker(), off, true)), near_exact);
    if (type != DType::f32) continue;
    EXPECT_THAT(chances_from(serve_wide(worker(), off, false)), testing::Not(near_exact));
    for (const auto& [name, axis] : {std::pair{"gate", 0}, {"up", 0}, {"down", 1}})
      off[name] = distribute(off[name], runtime().world(), axis);
    EXPECT_THAT(chances_from(serve_wide(runtime().world(), off, true)), near_exact);
  }
}

TEST_P(Float8Weights, OneWithAnOutlierStaysAsItIs) {
  const NamedTensors weights = wide_weights(worker(), DType::f32, false);
  fill_(select(weights.at("gate"), 0, 3), 1e6);
  fill_(select(weights.at("down"), 1, 3), 0);
  EXPECT_THAT(chances_from(serve_wide(worker(), weights, true)),
              testing::Pointwise(testing::FloatNear(1e-4F),
                                 chances_from(serve_wide(worker(), weights, false))));
}

TEST_P(Float8Weights, TakeAByteEach) {
  const NamedTensors weights = wide_weights(worker(), DType::bf16, false);
  const auto bytes_with = [&](bool fp8) {
    const GenerationServer server = serve_wide(worker(1), weights, fp8);
    runtime().synchronize();
    return static_cast<std::int64_t>(worker(1).memory().in_use);
  };
  const std::int64_t narrowed = ((3 * wide_hidden) + 8 + wide_vocabulary) * wide_model;
  EXPECT_GT(bytes_with(false) - bytes_with(true), narrowed * 9 / 10);
}

TEST_P(Float8Weights, AFolderIsConvertedAsItLoads) {
  const SmallLlama llama;
  const auto chances = [&](bool fp8) {
    return chances_from(
        GenerationServer({worker()}, llama.open(), {.step_tokens = 16, .fp8 = fp8}));
  };
  const std::vector<float> wanted = chances(false), got = chances(true);
  EXPECT_NE(got, wanted);
  EXPECT_THAT(got, testing::Pointwise(testing::FloatNear(0.3F), wanted));
}

TEST_P(Float8Weights, AnotherUseOfOneIsAnError) {
  const NamedTensors weights = wide_weights(worker(), DType::f32, false);
  const auto sometimes_summed = [](const Weights& given, const Tensor& tokens,
                                   const TokenContext& context) {
    const Tensor logits = wide_logits(given, tokens, context);
    return tokens.size(1) > 8 ? logits + sum(given["up"]) : logits;
  };
  EXPECT_REJECTED(
      GenerationServer({worker()}, weights, sometimes_summed, {.max_length = 32, .fp8 = true}),
      "is kept in 8 bits");
  const auto no_product = [](const Weights& given, const Tensor& tokens,
                             const TokenContext& /*context*/) {
    return gather_rows(given["embedding"], tokens);
  };
  EXPECT_REJECTED(
      GenerationServer({worker()}, weights, no_product, {.max_length = 32, .fp8 = true}),
      "fp8 finds no weight");
}

}  // namespace
}  // namespace troupe::test
