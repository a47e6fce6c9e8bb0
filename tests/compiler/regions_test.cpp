// The ops that become one generated kernel, on rows of many lengths and in each type.
#include "compiler/checks.hpp"

namespace troupe::test {
namespace {

class Regions : public BackendTest {
 protected:
  /// The function has to become so many nodes, one of them a region.
  void check(const Function& function, const std::vector<Shape>& shapes, DType type,
             std::int64_t nodes = 1) {
    const Tensors inputs = draw_inputs(worker(), shapes, type);
    const Recorded recorded = run_recorded(function, inputs);
    EXPECT_EQ(count_nodes(recorded.dump), nodes) << recorded.dump;
    EXPECT_GE(count_lines(recorded.dump, "region{"), 1) << recorded.dump;
    EXPECT_TRUE(is_as_exact(recorded.results, function, inputs))
        << shapes[0] << ' ' << to_string(type);
  }
};
INSTANTIATE_TEST_SUITE_P(On, Regions, testing::ValuesIn(all_targets()), target_name);

TEST_P(Regions, AResidualJoinsItsNorm) {
  const Function function = [](const Tensors& in) {
    const Tensor x = in[0] + in[1];
    return Tensors{layer_norm(x, in[2], in[3]), x};
  };
  int turn = 0;
  for (const std::int64_t columns : {5, 12, 64, 197, 768, 1030, 5000, 16'384}) {
    const Shape shape{(5000 / columns) + 3, columns};
    check(function, {shape, shape, {columns}, {columns}},
          std::array{DType::f32, DType::bf16, DType::f16}.at(turn++ % 3));
  }
}

TEST_P(Regions, ARowThatIsTooLongKeepsItsOwnKernel) {
  const Function function = [](const Tensors& in) { return Tensors{softmax(tanh(in[0]))}; };
  const Tensors inputs = draw_inputs(worker(), {{2, 16'392}}, DType::f32);
  const Recorded recorded = run_recorded(function, inputs);
  EXPECT_EQ(count_lines(recorded.dump, ": softmax("), 1) << recorded.dump;
  EXPECT_TRUE(is_as_exact(recorded.results, function, inputs));
}

TEST_P(Regions, SoftmaxAndItsGradientJoinWhatIsAroundThem) {
  check(
      [](const Tensors& in) {
        return Tensors{softmax((in[0] * 0.5) + in[1]), log_softmax(in[0]) * 2};
      },
      {{3, 4, 20, 37}, {3, 1, 1, 37}}, DType::f32);
  check(
      [](const Tensors& in) {
        return Tensors{softmax_grad(in[0], sigmoid(in[1])) + log_softmax_grad(in[0], -abs(in[1]))};
      },
      {{70, 72}, {70, 72}}, DType::bf16);
}

TEST_P(Regions, ABiasGradientJoinsTheOpThatMakesItsTerms) {
  const Function function = [](const Tensors& in) {
    const Tensor dx = exact_gelu_grad(in[0], in[1]);
    return Tensors{dx, sum(dx, 0)};
  };
  check(function, {{1001, 1048}, {1001, 1048}}, DType::bf16);
  check(function, {{30'001, 35}, {30'001, 35}}, DType::f32);
}

TEST_P(Regions, ANormsGradientSumsTheColumnsOfItsResultToo) {
  const Function function = [](const Tensors& in) {
    const auto [of_x, of_gain, of_bias] = layer_norm_grad(in[0], in[1], in[2], 1e-5);
    const Tensor dx = of_x + in[3];
    return Tensors{dx, of_gain, of_bias, sum(dx, 0)};
  };
  check(function, {{1367, 768}, {1367, 768}, {768}, {1367, 768}}, DType::bf16);
  check(function, {{129, 8192}, {129, 8192}, {8192}, {129, 8192}}, DType::f32);
}

TEST_P(Regions, DropoutDrawsTheSameMaskInEachRun) {
  const Tensors in = draw_inputs(worker(), {{50, 136}, {50, 136}}, DType::bf16);
  const Function function = [](const Tensors& own) {
    const auto [y, mask] = dropout(own[0], 0.3);
    const Tensor x = own[1] + y;
    return Tensors{mask, x, rms_norm(x, {})};
  };
  Tensors results;
  const Program program = record([&] { results = function(in); });
  EXPECT_EQ(count_nodes(program.dump()), 1) << program.dump();
  for (int run = 0; run < 3; ++run) {
    const Generator before = worker().generator();
    const Tensors plain = function(in);
    worker().set_generator(before);
    program.run();
    EXPECT_TRUE(matches(results[0], download(plain[0])));
    EXPECT_TRUE(matches(results[1], download(plain[1])));
    EXPECT_LT(error_of(results[2], plain[2]), epsilon(DType::bf16));
  }
}

TEST_P(Regions, ANormJoinsRotaryInBothPasses) {
  const Shape heads{2, 515, 8, 128};
  // The others are the positions, and two for the table of angles.
  check(
      [](const Tensors& in) {
        return Tensors{rotary(rms_norm(in[0], in[1]), in[0].worker().arange(0, 515))};
      },
      {heads, {128}}, DType::bf16, 4);
  check(
      [](const Tensors& in) {
        const auto [of_x, of_gain] =
            rms_norm_grad(rotary_grad(in[2], in[0].worker().arange(0, 515)), in[0], in[1], 1e-5);
        return Tensors{of_x, of_gain};
      },
      {heads, {128}, heads}, DType::f16, 4);
}

TEST_P(Regions, HalvesOfRowsJoinWholeOnes) {
  check(
      [](const Tensors& in) {
        const Tensors halves = split(in[0], 2, -1);
        return Tensors{(in[0] * in[1]) + (concatenate({-halves[1], halves[0]}, -1) * in[2])};
      },
      {{2, 300, 7, 64}, {300, 1, 64}, {300, 1, 64}}, DType::bf16);
}

TEST_P(Regions, PositionsOfMaximaAreTheFirstAndNanWins) {
  Cases cases(worker(), 1);
  const Tensor x = upload(worker(), cases.awkward_values({90, 70}, DType::f32), DType::f32);
  const Function function = [](const Tensors& in) {
    const Tensor y = clamp(in[0], -1, 1);
    const auto [values, positions] = max_with_position(y, -1);
    return Tensors{values, positions, argmin(y, -1)};
  };
  const Recorded recorded = run_recorded(function, {x});
  EXPECT_EQ(count_nodes(recorded.dump), 1) << recorded.dump;
  const Tensors plain = function({x});
  for (std::size_t i = 0; i < plain.size(); ++i)
    EXPECT_TRUE(matches(recorded.results[i], download(plain[i]))) << i;
}

TEST_P(Regions, SpelledOutOpsAndTheirGradientsAreAsExactWithFewerRoundings) {
  start({.workers = 1, .skipped_passes = {"patterns"}});
  const std::vector<Tensor (*)(const Tensor&)> forms{
      [](const Tensor& x) { return 0.5 * x * (1 + tanh(0.8 * (x + (0.04 * pow(x, 3))))); },
      [](const Tensor& x) { return x * 0.5 * (1 + erf(x / 1.4)); },
      [](const Tensor& x) {
        const Tensor weights = exp(x - max(x, keep(-1)));
        return weights / sum(weights, keep(-1));
      }};
  for (const auto form : forms) {
    const Function function = [form](const Tensors& in) {
      Tensor y;
      const auto loss = [&](const Tensors& x) { return (y = cumsum(form(x[0]), 0)) * in[1]; };
      return Tensors{value_and_grad(loss, {in[0]}).gradients[0], y};
    };
    const Tensors inputs = draw_inputs(worker(), {{2, 512, 256}, {2, 512, 256}}, DType::bf16);
    const Recorded recorded = run_recorded(function, inputs);
    EXPECT_EQ(count_lines(recorded.dump, "region{"), 2) << recorded.dump;
    EXPECT_TRUE(is_as_exact(recorded.results, function, inputs));
  }
}

TEST_P(Regions, ValuesThatAreComparedKeepEveryRounding) {
  const Function function = [](const Tensors& in) {
    const auto score = [&](const Tensor& x) {
      return exp(tanh((x * 1.1) + 0.3) / max(in[0], keep(-1)));
    };
    const Tensor best = cumsum(top_k(score(in[0]), 1).values, 1);
    return Tensors{softmax(where(score(in[0] * 1) == best, in[0], 0) * 1e3) > 0.9,
                   score(in[0] + 0) >= best};
  };
  const Tensors inputs = draw_inputs(worker(), {{1024, 256}}, DType::bf16);
  const Tensors plain = function(inputs), recorded = run_recorded(function, inputs).results;
  for (std::size_t i = 0; i < plain.size(); ++i)
    EXPECT_TRUE(matches(recorded[i], download(plain[i]))) << i;
}

TEST_P(Regions, ACompensatedSumStillKeepsWhatRoundingLoses) {
  const Tensor total = worker().full({1 << 18}, 256, DType::bf16),
               lost = worker().zeros({1 << 18}, DType::bf16);
  const Program program = record([&] {
    const Tensor term = lost + 0.25, next = total + term;
    sub(term, next - total, into(lost));
    copy_(total, next);
  });
  EXPECT_EQ(count_lines(program.dump(), "region{"), 1) << program.dump();
  for (int run = 0; run < 16; ++run) program.run();
  EXPECT_THAT(floats(cast(total, DType::f32)), testing::Each(260));
}

TEST_P(Regions, RoundConstantsAndNarrowingCasts) {
  const Function function = [](const Tensors& in) {
    const Tensor constant = in[0].worker().full({64, 64}, 257, DType::bf16);
    return Tensors{
        mean(cast(constant, DType::f32) + cast(cast(in[0] + 1, DType::bf16), DType::f32), 1)};
  };
  EXPECT_THAT(floats(run_recorded(function, {worker().full({64, 64}, 256)}).results[0]),
              testing::Each(512));
}

TEST_P(Regions, DivideByTheSmallestNumbers) {
  const Function function = [](const Tensors& in) {
    return Tensors{softmax(in[0] * 1e-38 / in[1])};
  };
  const Tensors inputs{cast(draw_inputs(worker(), {{64, 64}}, DType::f32)[0] > 0, DType::bf16),
                       worker().full({64, 1}, 1e-39, DType::bf16)};
  EXPECT_LT(error_of(run_recorded(function, inputs).results[0], function(inputs)[0]), 0.02);
}

TEST_P(Regions, GiveTheSameBitsAtAnyAddress) {
  const Tensor all = draw_inputs(worker(), {{(600 * 512) + 1}}, DType::f32)[0];
  const Tensor unaligned = reshape(slice(all, 0, 1, all.count()), {600, 512}),
               aligned = clone(unaligned);
  Tensor y;
  const Program program = record({aligned}, [&] { y = layer_norm(aligned * 3, {}, {}); });
  program.run();
  const Array expected = download(y);
  program.run({unaligned});
  EXPECT_TRUE(matches(y, expected));
}

TEST_P(Regions, GiveTheSameBitsWhenAFunctionRunsOpByOp) {
  const Tensor x = draw_inputs(worker(), {{40, 200}}, DType::bf16)[0];
  double scale = 1;
  const Function function = [&](const Tensors& in) {
    return Tensors{softmax(layer_norm(in[0], {}, {}) * scale)};
  };
  const RecordedFunction changing(function);
  for (; changing.recording_stats().op_by_op == 0; scale += 0.125) changing({x});
  const Tensor sent = changing({x})[0];
  EXPECT_EQ(changing.recording_stats().op_by_op, 2);
  EXPECT_TRUE(matches(sent, download(RecordedFunction(function)({x})[0])));
}

TEST_P(Regions, AreNotFormedWithoutCompilation) {
  start({.workers = 1, .compile = Compilation::never});
  const Function function = [](const Tensors& in) { return Tensors{softmax(in[0] * 2)}; };
  const Tensors inputs = draw_inputs(worker(), {{64, 128}}, DType::f32);
  const Recorded recorded = run_recorded(function, inputs);
  EXPECT_EQ(count_lines(recorded.dump, "region{"), 0);
  EXPECT_TRUE(matches(recorded.results[0], download(function(inputs)[0])));
}

}  // namespace

}  // namespace troupe::test
