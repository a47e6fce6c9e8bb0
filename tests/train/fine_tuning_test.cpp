// Frozen weights, the loss of a large vocabulary, packed samples, and adapters.
#include <numeric>

#include "support/layouts.hpp"
#include "support/small_llama.hpp"

namespace troupe::test {
namespace {

using testing::Each;

constexpr std::int64_t base_width = 256;

DataParallel trainer_with_base(const Group& group, DataParallelOptions options, double base = 0.5,
                               DType type = DType::bf16) {
  const auto model = [](const Weights& w, const Tensors& in) {
    return cast(mean(linear(cast(in[0], w["base"].dtype()) * w["scale"], w["base"]), 1),
                DType::f32) +
           cast(sum(w["wide"]), DType::f32);
  };
  options.groups = {{.names = {"base", "wide"}, .frozen = true}};
  return {group,
          {{"base", group.full({base_width, base_width}, base, type, 0)},
           {"scale", group.full({base_width}, 1)},
           {"wide", group.full({3}, 1.001)}},
          model,
          options};
}
void step_with_base(DataParallel& trainer) {
  trainer.step(shard(trainer.group(), {trainer.group().workers()[0].full({2, base_width}, 1)}),
               0.25);
}

// Sample i has the tokens i + 1, i + 2, ..., of which only the later half have labels.
std::vector<HostArray> sample_of_tokens(std::int64_t sample) {
  std::vector<int> tokens(2 + (sample * 5 % 7));
  std::iota(tokens.begin(), tokens.end(), sample + 1);
  std::vector labels = tokens;
  std::fill_n(labels.begin(), sample % 2 * labels.size() / 2, -100);
  return {{tokens, {std::ssize(tokens)}}, {labels, {std::ssize(labels)}}};
}

TROUPE_BACKEND_SUITE(FineTuning);

TEST_P(FineTuning, AFrozenWeightInTheComputeTypeIsKeptOnce) {
  for (const int layout : {0, 1, 2}) {
    DataParallel trainer = trainer_with_base(
        start().world(),
        {.compute = DType::bf16, .shard_optimizer = layout == 1, .shard_weights = layout == 2});
    runtime().synchronize();
    EXPECT_LT(worker().memory().in_use, (layout == 2 ? 1.3 : 2.3) * base_width * base_width)
        << layout;
    trainer.set_weight("base", worker().full({base_width, base_width}, 2));
    step_with_base(trainer);
    EXPECT_THAT(floats(trainer.weights()[1]), Each(0.5));
    EXPECT_THAT(floats(cast(trainer.named_weights(1)["base"], DType::f32)), Each(2));
    const NamedArrays state = trainer.state();
    EXPECT_EQ(state.at("weights.base").dtype(), DType::bf16);
    EXPECT_THAT(state.at("weights.wide").to_vector<float>(), Each(1.001F));
    DataParallel wide = trainer_with_base(worker(), {});
    stderr_of([&] {
      wide.restore(state);
      trainer.restore(wide.state());
    });
    EXPECT_THAT(floats(wide.weights()[0]), Each(2));
    EXPECT_THAT(floats(cast(trainer.weights()[0], DType::f32)), Each(2));
  }
}

TEST_P(FineTuning, ACheckpointWithoutTheFrozenWeightsLoadsOnlyOnTheSameOnes) {
  const Scratch folder;
  const Group world = runtime().world();
  DataParallel first = trainer_with_base(worker(), {.compute = DType::bf16});
  step_with_base(first);
  save_checkpoint(folder / "run", first, nullptr, {}, {.frozen_weights = false});
  EXPECT_LT(read_file(folder / "run").size(), 8192);
  DataParallel same = trainer_with_base(world, {.compute = DType::bf16, .shard_weights = true}, 0.5,
                                        DType::f32),
               other = trainer_with_base(world, {.compute = DType::bf16}, 0.25);
  load_checkpoint(folder / "run", same);
  EXPECT_FAILS(file, load_checkpoint(folder / "run", other), "the frozen weight base",
               "other values");
  EXPECT_EQ(other.stats().get().steps, 0);
  for (DataParallel* each : {&first, &same, &other}) step_with_base(*each);
  EXPECT_EQ(floats(same.weights()[1]), floats(first.weights()[1]));
}

TEST_P(FineTuning, TheLossOfALargeVocabularyHoldsAPieceOfItsLogits) {
  constexpr std::int64_t rows = 250, classes = 2048, logits_bytes = rows * classes * 4;
  const Tensor x = worker().random({2, rows / 2, 4}, Normal{}),
               weight = worker().random({classes, 4}, Normal{});
  const Tensor labels = reshape(worker().arange(-7, 7 * (rows - 1), 7), {2, rows / 2});
  const auto gradients = [&](const Tensors& inputs, const Tensor& given, std::size_t bytes) {
    return value_and_grad(
        [&](const Tensors& in) {
          return linear_cross_entropy(in[0], in[1], given, {.ignore = -7, .logits_bytes = bytes});
        },
        inputs);
  };
  runtime().synchronize();
  worker().reset_peak_memory();
  const ValueAndGrad in_pieces = gradients({x, weight}, labels, logits_bytes / 15);
  runtime().synchronize();
  EXPECT_LT(worker().memory().peak, logits_bytes / 2);
  const Group world = runtime().world();
  const ValueAndGrad whole = gradients({x, weight}, labels, logits_bytes),
                     split = gradients({replicate(x, world), distribute(weight, world, 0)},
                                       replicate(labels, world), logits_bytes / 3);
  for (const ValueAndGrad& each : {in_pieces, split}) {
    EXPECT_TRUE(matches(each.value, download(whole.value), {1e-5, 0}));
    for (const int i : {0, 1})
      EXPECT_TRUE(matches(each.gradients[i], download(whole.gradients[i]), {1e-4, 1e-4}));
  }
  DataParallel trainer(worker(), {{"w", weight}}, [&](const Weights& w, const Tensors& in) {
    return linear_cross_entropy(in[0], w["w"], in[1],
                                {.ignore = -7, .logits_bytes = logits_bytes / 3});
  });
  trainer.step({{x, labels}}, 0.1);
  EXPECT_NEAR(trainer.take_loss().get(), floats(whole.value)[0] / (rows - 1), 1e-4);
  EXPECT_TRUE(matches((weight - trainer.weights()[0]) * (10 * (rows - 1)),
                      download(whole.gradients[1]), {1e-3, 1e-2}));
  EXPECT_THAT(trainer.dump(), testing::Not(HasSubstr("f32[1, 2048, 4] arena")));
}

TEST_P(FineTuning, ALoaderPadsOrPacksEachSampleOnce) {
  Loader padded(worker(), 3, sample_of_tokens, {.batch = 2, .shuffle = false, .length = 8});
  const Tensors two = padded.next()[0];
  EXPECT_THAT(floats(cast(two[0], DType::f32)),
              ElementsAre(1, 2, 0, 0, 0, 0, 0, 0, 2, 3, 4, 5, 6, 7, 8, 0));
  EXPECT_EQ(floats(cast(two[2], DType::f32)), floats(cast(two[0] != 0, DType::f32)));

  // The lengths are 2, 7, 5 and 3.
  Loader packed(worker(), 4, sample_of_tokens, {.shuffle = false, .length = 9, .pack = true});
  const Tensors rows = packed.next()[0];
  EXPECT_THAT(floats(cast(rows[0], DType::f32)),
              ElementsAre(2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 0));
  EXPECT_EQ(floats(cast(rows[2], DType::f32)), floats(cast(rows[0] != 0, DType::f32)));
  EXPECT_THAT(floats(cast(rows[3], DType::f32)), ElementsAre(7, 2, 0, 5, 3, 1));
  EXPECT_THAT(floats(cast(TokenContext(rows[0], rows[3]).positions(), DType::f32)),
              ElementsAre(0, 1, 2, 3, 4, 5, 6, 0, 1, 0, 1, 2, 3, 4, 0, 1, 2, 0));

  EXPECT_REJECTED(Loader(worker(), 4, sample_of_tokens, {.length = 6, .pack = true}),
                  "sample 1 has a length of 7");
  EXPECT_REJECTED(Loader(worker(), 4, sample_of_tokens, {.pack = true}), "length");
  EXPECT_REJECTED(Loader(worker(), 4, sample_of_tokens).next(), "`length`");
  EXPECT_REJECTED(Loader(worker(), sample_of_tokens(0), {.length = 9}), "give a source");
}

TEST_P(FineTuning, AdaptersLearnTheSameFromPackedRowsOnAnyLayoutAndMerge) {
  const SmallLlama small;
  const LanguageModel model = small.open().with_lora({.rank = 2});
  const Group world = start({.workers = 4}).world();
  const auto trained = [&](const Group& group, DataParallelOptions options, bool packs) {
    options.optimizer = Sgd{};
    options.distribute = model.splits(options.tensor_workers);
    DataParallel trainer(group, model.parameters(group), model.layers(), options);
    Loader loader(trainer.group(), 12, sample_of_tokens, {.length = 13, .pack = packs});
    for (int step = 0; step < 3; ++step) trainer.step(loader.next(), 0.05);
    return std::pair(trainer.named_weights().to(worker()),
                     trainer.evaluate(loader).get().at("loss"));
  };
  // It has no groups, and still changes only the adapters.
  const auto [wanted, loss] = trained(worker(), {}, false);
  const auto [got, packed_loss] = trained(
      world, {.groups = model.groups(), .stages = 2, .tensor_workers = 2, .micro_batches = 3},
      true);
  EXPECT_NEAR(packed_loss, loss, 1e-4);
  for (const auto& [name, weight] : wanted.all())
    EXPECT_TRUE(matches(got[name], download(weight), {1e-3, 1e-5})) << name;

  const Scratch folder;
  const Tensor tokens = reshape(worker().arange(0, 6), {1, 6});
  model.save(folder / "merged", got);
  const LanguageModel merged(folder / "merged"), base = small.open();
  const Array logits = download(model(got, tokens));
  EXPECT_TRUE(matches(merged(merged.weights(worker()), tokens), logits, {1e-3, 1e-4}));
  EXPECT_FALSE(matches(base(base.weights(worker()), tokens), logits, {1e-3, 1e-4}));
  EXPECT_FAILS(file, model.save_adapters(folder / "merged", got), "a folder each");
  EXPECT_REJECTED(base.with_lora({.targets = {"query"}}), "no product query", "q_proj");
  EXPECT_REJECTED(base.with_lora({.rank = 2, .alpha = 3}).save(folder / "other", got),
                  "made with an alpha of", "given 3");
}

TEST_P(FineTuning, ABatchInAnotherFormIsAnError) {
  const SmallLlama small;
  DataParallel trainer(worker(), small.open().parameters(worker()), small.open().layers());
  const auto row = [&](const std::vector<int>& values) {
    return unsqueeze(vector_on<int>(worker(), values), 0);
  };
  const auto loss = [&](const Tensors& shard) {
    return trainer.evaluate({shard}).get().at("loss");
  };
  const Tensor tokens = row({5, 6, 7, 0}), mask = row({1, 1, 1, 0}) != 0;
  EXPECT_EQ(loss({tokens, mask}), loss({tokens, row({5, 6, 7, -100})}));
  EXPECT_FAILS(bad_index, loss({tokens, row({1, 1, 1, 0})}), "attention mask");
  EXPECT_FAILS(bad_index, loss({tokens, row({0, 1, 1, 1}) != 0}), "put padding last");
  for (const Tensor& lengths : {tokens, row({3, 2}), row({-1, 5})})
    EXPECT_FAILS(bad_index, loss({tokens, mask, lengths}), "add up to the row's");
}

}  // namespace
}  // namespace troupe::test
