// The example's GPT, which also takes a recorded step through all of its rewrites.
#include "gpt.hpp"

#include "support/collectives.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Gpt);

constexpr example::GptShape small_gpt{2, 2, 32, 40, 12};

Tensor some_tokens(const Worker& worker, std::int64_t rows, std::int64_t length) {
  Generator generator{};
  return cast(worker.random({rows, length}, Uniform{0, 40}, DType::f32, &generator), DType::i32);
}

TEST_P(Gpt, ServedOnAGroupItChoosesByTheLogitsOfTheWholeSequence) {
  NamedTensors weights;
  for (const auto& [name, initial] : example::gpt_parameters(runtime().world(), small_gpt, 1))
    weights[name] = initial * (initial.rank() == 2 ? 10 : 1);
  const auto model = [](const Weights& own, const Tensor& tokens, const TokenContext& context) {
    return example::gpt_logits(own, small_gpt, tokens, context);
  };
  EXPECT_REJECTED(GenerationServer({runtime().world()}, weights, model), "max_length is 2048");
  const GenerationServer server({runtime().world()}, weights, model, {.max_length = 12});
  std::vector tokens{3, 1, 4};
  for (const int token : server.submit(tokens, {.temperature = 0})) tokens.push_back(token);
  const Tensor all = replicate(HostArray(tokens, {1, 12}), runtime().world());
  const std::vector best =
      argmax(model(weights, all, TokenContext(all)), 2).download<std::int64_t>().get();
  EXPECT_THAT(std::span(tokens).subspan(3), testing::ElementsAreArray(&best[2], 9));
  unobserved();
}

TEST_P(Gpt, ItsGradientsInBf16AreCloseToThoseInF64) {
  const std::vector<Parameter> parameters = example::gpt_parameters(worker(), small_gpt, 1);
  const Tensor tokens = some_tokens(worker(), 4, 13);
  const auto loss = [&](const Tensors& listed) {
    NamedTensors weights;
    for (std::size_t i = 0; i < listed.size(); ++i) weights[parameters[i].name] = listed[i];
    return mean(example::gpt_losses(weights, small_gpt, tokens));
  };
  Tensors halves, exact, wide;
  for (const auto& [name, initial] : parameters) {
    halves.push_back(cast(initial + worker().random(initial.shape(), Normal{0, 0.1}), DType::bf16));
    exact.push_back(cast(halves.back(), DType::f64));
    wide.push_back(empty_like(initial));
  }
  const Tensors wanted = value_and_grad(loss, exact).gradients;
  for (const bool recorded : {false, true}) {
    for (const Tensors& places : {Tensors{}, wide}) {
      Tensors got;
      const auto step = [&] { got = value_and_grad(loss, halves, {places}).gradients; };
      recorded ? record(step).run() : step();
      for (std::size_t i = 0; i < got.size(); ++i) {
        EXPECT_LT(
            (norm(cast(got[i], DType::f64) - wanted[i]) / norm(wanted[i])).item<double>().get(),
            0.04)
            << parameters[i].name << (recorded ? ", recorded" : "");
      }
    }
  }
}

}  // namespace
}  // namespace troupe::test
