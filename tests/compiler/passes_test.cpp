// What each pass makes of a small program, as its dump shows.
#include "compiler/checks.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Passes);

TEST_P(Passes, ADumpHasALineForEachNodeWithItsValues) {
  const Tensor x = worker().zeros({2, 3});
  Tensor y;
  const Program program = record([&] { y = cumsum(softmax(x), 1); });
  EXPECT_EQ(program.dump(),
            "worker 0, with an arena of 256 bytes\n"
            "  graph\n"
            "    0: softmax(f32[2, 3] tensor0+0) -> %0 f32[2, 3] arena+0\n"
            "    1: cumsum(%0) -> %1 f32[2, 3, 1] tensor1+0 after 0\n");
  EXPECT_REJECTED(Program().dump(), "empty");

  const RecordedFunction function([](const Tensors& in) { return Tensors{softmax(in[0])}; });
  EXPECT_EQ(function.dump(), "");
  function({x});
  EXPECT_THAT(function.dump(), HasSubstr("softmax("));
}

TEST_P(Passes, ADumpQuotesTheNameOfAUsersFunction) {
  const Program program =
      record([&] { worker().launch({.name = "a\n\"b"}, [](LaunchContext& /*context*/) {}); });
  EXPECT_THAT(program.dump(), HasSubstr(R"(launch "a\n\"b"())"));
}

TEST_P(Passes, AnUnknownOneCannotBeSkipped) {
  EXPECT_REJECTED(start({.skipped_passes = {"region"}}), "\"region\"", "regions");
}

TEST_P(Passes, DeadAndRepeatedOpsAndCopiesGo) {
  const Function function = [](const Tensors& in) {
    softmax(in[0]);
    const Tensor first = cumsum(clone(in[0]), 1), second = cumsum(in[0], 1);
    return Tensors{matmul(first, second)};
  };
  const Tensors inputs = draw_inputs(worker(), {{8, 8}}, DType::f32);
  const Recorded recorded = run_recorded(function, inputs);
  EXPECT_EQ(count_nodes(recorded.dump), 2) << recorded.dump;
  EXPECT_TRUE(matches(recorded.results[0], download(function(inputs)[0])));
}

TEST_P(Passes, AnOpIsRepeatedIfItsInputHasChanged) {
  const Function function = [](const Tensors& in) {
    const Tensor x = in[0] * 2, before = clone(x), first = cumsum(x, 1);
    fill_(select(x, 1, 3), 5);
    return Tensors{matmul(first + before, cumsum(x, 1))};
  };
  const Tensors inputs = draw_inputs(worker(), {{8, 8}}, DType::f32);
  EXPECT_TRUE(matches(run_recorded(function, inputs).results[0], download(function(inputs)[0])));
}

TEST_P(Passes, ADeadOpStillReportsABadIndex) {
  const Tensor table = worker().zeros({2, 2}), index = worker().full({1}, 2, DType::i64);
  record([&] { gather_rows(table, index); }).run();
  EXPECT_FAILS(bad_index, worker().synchronize(), "gather_rows");
}

// Three projections of `in[0]`, by the parts of `in[1]` or by three weights, and all gradients.
Tensors attend_and_differentiate(const Tensors& in) {
  const auto loss = [](const Tensors& own) {
    const Tensors weights =
        own.size() == 2 ? split(own[1], {32, 16, 16}, 0) : Tensors(own.begin() + 1, own.end());
    Tensors heads;
    for (const Tensor& weight : weights)
      heads.push_back(reshape(linear(own[0], weight) * 0.25, {4, 64, -1, 16}));
    return sin(attention(heads[0], heads[1], heads[2]));
  };
  return value_and_grad(loss, in).gradients;
}

TEST_P(Passes, ProductsOfOneInputAreOneInBothPasses) {
  const Tensors inputs = draw_inputs(worker(), {{256, 24}, {64, 24}}, DType::bf16);
  const Recorded recorded = run_recorded(attend_and_differentiate, inputs);
  EXPECT_EQ(count_lines(recorded.dump, "merged{linear linear linear}"), 1) << recorded.dump;
  EXPECT_EQ(count_lines(recorded.dump, "merged{matmul matmul matmul}"), 2) << recorded.dump;
  EXPECT_TRUE(is_as_exact(recorded.results, attend_and_differentiate, inputs));
}

TEST_P(Passes, WeightsThatLieApartAreCopiedTogetherOnlyForTheSumOfTheirProducts) {
  const Tensors inputs =
      draw_inputs(worker(), {{256, 24}, {32, 24}, {16, 24}, {16, 24}}, DType::f32);
  const Recorded recorded = run_recorded(attend_and_differentiate, inputs);
  EXPECT_EQ(count_lines(recorded.dump, ": linear("), 3) << recorded.dump;
  EXPECT_EQ(count_lines(recorded.dump, "merged{matmul matmul matmul}"), 1) << recorded.dump;
  EXPECT_TRUE(is_as_exact(recorded.results, attend_and_differentiate, inputs));
}

// Eight layers, each of which has a gated activation between two products.
Tensors differentiate_gates(const Tensors& in) {
  const auto loss = [](const Tensors& own) {
    Tensor x = own[0];
    for (int layer = 0; layer < 8; ++layer)
      x = linear(silu(linear(x, own[1])) * linear(x, own[2]), own[3]) * 0.01;
    return x;
  };
  return value_and_grad(loss, in).gradients;
}

TEST_P(Passes, CheapValuesAreMadeAgainInsteadOfKept) {
  constexpr std::size_t hidden_bytes = sizeof(float) * 128 * 256;
  const auto values_kept_for_a_layer = [&](Options options, std::int64_t width = 12) {
    start(std::move(options));
    const Tensors inputs =
        draw_inputs(worker(), {{128, width}, {256, width}, {256, width}, {width, 256}}, DType::f32);
    const Recorded recorded = run_recorded(differentiate_gates, inputs);
    EXPECT_EQ(count_lines(recorded.dump, ": silu_grad("), 0) << recorded.dump;
    return recorded.arena_bytes / hidden_bytes / 8;
  };
  EXPECT_EQ(values_kept_for_a_layer({.workers = 1, .skipped_passes = {"recompute"}}), 4);
  EXPECT_EQ(values_kept_for_a_layer({.workers = 1}), 3);
  EXPECT_EQ(values_kept_for_a_layer({.workers = 1, .limits = {.memory_bytes = 16 * mebibyte}}), 2);
  EXPECT_EQ(values_kept_for_a_layer({.workers = 1}, /*width=*/4), 2);
}

TEST_P(Passes, ANormIsMadeAgainOnlyForAnAdapter) {
  const Function function = [](const Tensors& in) {
    const auto loss = [&](const Tensors& own) {
      Tensor x = in[0];
      for (int layer = 0; layer < 8; ++layer)
        x = x + (linear(linear(rms_norm(x, own[0]), own[1]), own[2]) * 0.01);
      return x;
    };
    return value_and_grad(loss, {in[1], in[2], in[3]}).gradients;
  };
  const auto values_kept_for_a_layer = [&](std::int64_t rank) {
    const Tensors inputs =
        draw_inputs(worker(), {{128, 256}, {256}, {rank, 256}, {256, rank}}, DType::f32);
    const Recorded recorded = run_recorded(function, inputs);
    EXPECT_TRUE(is_as_exact(recorded.results, function, inputs));
    return recorded.arena_bytes / (sizeof(float) * 128 * 256) / 8;
  };
  EXPECT_EQ(values_kept_for_a_layer(4), 1);
  EXPECT_EQ(values_kept_for_a_layer(16), 2);
}

TEST_P(Passes, ManyBranchesNeedNoMoreMemoryThanOne) {
  const Tensor x = worker().full({256, 256}, 1);
  const Function function = [&](const Tensors& /*none*/) {
    Tensors sums;
    for (int i = 0; i < 30; ++i) sums.push_back(sum(cumsum(x + i, 1)));
    return sums;
  };
  EXPECT_LE(run_recorded(function, {}).arena_bytes, 2 * x.count() * sizeof(float));
}

TEST_P(Passes, TheOperandsOfCollectivesAndCopiesShareMemory) {
  start({.workers = 2, .simulated_gpus = 2});
  const Tensors totals{worker(0).zeros({1 << 14}), worker(1).zeros({1 << 14})};
  const Function function = [&](const Tensors& /*none*/) {
    for (int i = 0; i < 30; ++i) {
      const Tensors terms{totals[0] * 0 + i, (totals[0] * 0 + 1).to(worker(1))};
      all_reduce(terms);
      for (const int side : {0, 1}) add_(totals[side], terms[side]);
    }
    return Tensors{totals[0], totals[1]};
  };
  EXPECT_LE(run_recorded(function, {}).arena_bytes, 4 * totals[0].count() * sizeof(float));
  for (const Tensor& total : totals) EXPECT_THAT(floats(total), testing::Each(30 * 31 / 2));
}

TEST_P(Passes, AFailureIsNotLostWhenALaterTemporaryTakesOverItsMemory) {
  const Tensor table = worker().zeros({2, 64}), index = worker().full({1}, 2, DType::i64);
  Tensor result;
  record([&] {
    Tensor x = gather_rows(table, index);
    worker().launch({}, [](LaunchContext& /*context*/) {});
    for (int i = 0; i < 3; ++i) x = cumsum(x, 1);
    result = x;
  }).run();
  EXPECT_FAILS(bad_index, floats(result), "gather_rows");
}

TEST_P(Passes, ATrainersGradientsLendTheirMemoryUntilTheyAreWritten) {
  const auto train = [&](Options options) {
    start(std::move(options));
    std::vector<Parameter> parameters;
    for (const Tensor& weight :
         draw_inputs(worker(), std::vector<Shape>(8, {128, 128}), DType::f32))
      parameters.push_back({std::to_string(parameters.size()), weight * 0.1});
    const auto model = [](const Weights& weights, const Tensors& batch) {
      Tensor x = batch[0];
      for (int layer = 0; layer < 8; ++layer) x = tanh(linear(x, weights[std::to_string(layer)]));
      return sum(x * x, 1);
    };
    DataParallel trainer(runtime().world(), parameters, model, {});
    for (int step = 0; step < 3; ++step)
      trainer.step({draw_inputs(worker(), {{64, 128}}, DType::f32)}, 0.01);
    return std::pair(trainer.take_loss().get(), count_lines(trainer.dump(), "[64, 128] tensor"));
  };
  const auto [loss, borrowed] = train({.workers = 1});
  const auto [plain_loss, plain_borrowed] = train({.workers = 1, .skipped_passes = {"memory"}});
  EXPECT_EQ(loss, plain_loss);
  EXPECT_GE(borrowed, plain_borrowed + 6);
}

}  // namespace

}  // namespace troupe::test
