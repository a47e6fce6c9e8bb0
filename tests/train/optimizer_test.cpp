// An optimiser in a plain loop: its groups, its buffers, and steps that do not count.
#include <cmath>

#include "support/fixture.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

using testing::Each;
using testing::FloatNear;

TROUPE_BACKEND_SUITE(Optimizers);

TEST_P(Optimizers, EachParameterFollowsTheFirstGroupThatNamesIt) {
  std::vector<Parameter> parameters;
  for (const char* name : {"a.weight", "a.bias", "b[0].weight", "b[0].bias"})
    parameters.push_back({name, worker().full({200}, 2)});
  const std::vector<ParameterGroup> groups{{.names = {"b[0].bias"}, .frozen = true},
                                           {.names = {"*.bias"}, .weight_decay = 0},
                                           {.names = {"b[0]*"}, .rate_factor = 0.5}};
  const auto after_a_step = [&](const OptimizerRule& kind) {
    Optimizer optimizer(parameters, {.optimizer = kind, .compute = DType::bf16, .groups = groups});
    for (const Parameter& each : parameters) fill_(optimizer.gradient(each.name), 3);
    optimizer.step(0.25);
    std::vector<float> values;
    for (const Parameter& each : parameters) {
      const std::vector<float> all = floats(cast(optimizer.weight(each.name), DType::f32));
      EXPECT_THAT(all, Each(values.emplace_back(all[0])));
      EXPECT_THAT(floats(optimizer.gradient(each.name)), Each(0));
    }
    EXPECT_NEAR(optimizer.stats().get().gradient_norm, 3 * std::sqrt(600), 1e-3);
    EXPECT_FALSE(optimizer.state().contains("velocity.b[0].bias"));
    return values;
  };
  EXPECT_THAT(after_a_step(Sgd{.weight_decay = 0.5}), ElementsAre(1, 1.25, 1.5, 2));
  EXPECT_THAT(after_a_step(AdamW{.weight_decay = 0.5}), ElementsAre(1.5, 1.75, 1.75, 2));
  EXPECT_REJECTED(Optimizer(parameters, {.groups = {{.names = {"*.gain"}}}}), "*.gain",
                  "matches no");
  EXPECT_REJECTED(Optimizer(parameters, {.groups = {{.rate_factor = -1}}}), "rate_factor");
  EXPECT_REJECTED(Optimizer(parameters).weight("c"), "no parameter named c");
  EXPECT_REJECTED(Optimizer(parameters).step(worker().zeros({1})), "f32 scalar");
}

TEST_P(Optimizers, ClipsByTheNormOverAllWorkersHoweverLargeItIs) {
  for (const double unit : {1.0, 1e19, 1e36}) {
    Optimizer optimizer({{"a", worker(0).zeros({1})}, {"b", worker(1).zeros({1})}},
                        {.clip_norm = 1});
    fill_(optimizer.gradient("a"), 3 * unit);
    fill_(optimizer.gradient("b"), 4 * unit);
    optimizer.step(1);
    EXPECT_THAT(floats(optimizer.weights()[0]), Each(FloatNear(-0.6, 1e-6)));
    EXPECT_THAT(floats(optimizer.weights()[1]), Each(FloatNear(-0.8, 1e-6)));
    EXPECT_NEAR(optimizer.stats().get().gradient_norm / unit, 5, 1e-5);
  }
}

TEST_P(Optimizers, ANormNeitherOverflowsNorVanishes) {
  for (const auto& [type, value] : std::vector<std::pair<DType, double>>{{DType::f32, 0x1p100},
                                                                         {DType::f32, 0x1p-100},
                                                                         {DType::bf16, 0x1p100},
                                                                         {DType::f64, 0x1p900},
                                                                         {DType::f64, 0x1p-900}}) {
    const Tensor x = worker().full({256, 256}, value, type);
    const auto first = [](const Tensor& y) {
      return cast(y, DType::f64).download<double>().get()[0];
    };
    EXPECT_EQ(first(norm(x)), 256 * value);
    EXPECT_EQ(first(norm(x, 0)), 16 * value);
    EXPECT_EQ(first(norm(x, 1)), 16 * value);
  }
  EXPECT_FLOAT_EQ(floats(norm(vector_on(worker(), {3e12F, 4e11F, 1e-30F})))[0],
                  std::hypot(3e12F, 4e11F));
  EXPECT_TRUE(std::isnan(floats(norm(vector_on(worker(), {1e30F, NAN})))[0]));
}

// A model of two parts, whose second part's gradient is a row of a table.
struct Loop {
  Loop(const Worker& first, const Worker& second, bool recorded)
      : optimizer({{"a", first.full({2}, 1)}, {"b", second.full({2}, 1)}},
                  {.optimizer = AdamW{}, .buffers = {{"seen", first.zeros({}, DType::i32)}}}),
        table(second.upload(std::array<float, 6>{1, 2, -3, 1, 1, NAN}, {3, 2})),
        row(second.zeros({1}, DType::i32)),
        rate(first.full({}, 0.1)) {
    if (recorded) program = record({rate}, [&] { send(); });
  }

  void send() {
    add_(optimizer.buffer("seen"), 1);
    add_(optimizer.gradient("a"), optimizer.weight("a"));
    add_(optimizer.gradient("b"), reshape(gather_rows(table, row), {2}));
    optimizer.step(rate);
  }
  void steps(std::initializer_list<int> rows) {
    for (const int each : rows) {
      // So that a bad index comes to light only after later steps have been launched.
      if (each > 2) delay(row.worker(), {.writes = {row}}, 5ms);
      fill_(row, each);
      try {
        program ? program->run({0.1}) : send();
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::bad_index) << error.what();
      }
    }
  }
  std::vector<std::byte> bits() const {
    std::vector<std::byte> all;
    for (const auto& [name, array] : optimizer.state()) {
      if (name != "skipped_steps")
        all.insert(all.end(), array.bytes().begin(), array.bytes().end());
    }
    return all;
  }

  Optimizer optimizer;
  Tensor table, row, rate;
  std::optional<Program> program;
};

TEST_P(Optimizers, AStepThatDoesNotCountLeavesEveryBit) {
  for (const bool recorded : {false, true}) {
    for (const int second : {0, 1}) {
      const std::string said = stderr_of([&] {
        Loop plain(worker(0), worker(second), recorded),
            troubled(worker(0), worker(second), recorded);
        plain.steps({0, 1, 0, 1});
        troubled.steps({0, 2, 1, 2});
        EXPECT_TRUE(std::isnan(troubled.optimizer.stats().get().gradient_norm));
        troubled.steps({0, 9, 0, 1});
        EXPECT_FAILS(bad_index, troubled.optimizer.stats().get(), "index 9");
        EXPECT_TRUE(troubled.optimizer.clear_error().intact);
        troubled.steps({1});
        const OptimizerStats stats = troubled.optimizer.stats().get();
        EXPECT_EQ(stats.steps, 4);
        EXPECT_EQ(stats.skipped_steps, 2);
        EXPECT_EQ(troubled.optimizer.buffer("seen").item<int>().get(), 4);
        EXPECT_EQ(troubled.bits(), plain.bits());
        stop();
      });
      EXPECT_THAT(said, testing::EndsWith("Optimizer: it has skipped 2 steps so far, whose "
                                          "gradient or buffers were not finite; see stats()\n"));
    }
  }
}

TEST_P(Optimizers, NoLaterStepCountsTheGradientOfOneThatThrew) {
  Loop plain(worker(0), worker(1), false), troubled(worker(0), worker(1), false);
  plain.steps({0, 1});
  troubled.steps({0, 9});
  const auto until_it_throws = [&] {
    for (int i = 0; i < 200; ++i) {
      fill_(troubled.row, 0);
      troubled.send();
    }
  };
  EXPECT_FAILS(bad_index, until_it_throws(), "index 9");
  EXPECT_TRUE(troubled.optimizer.clear_error().intact);
  troubled.steps({1});
  EXPECT_EQ(troubled.bits(), plain.bits());

  stderr_of([&] {
    const auto skipped_too_often = [&] {
      for (int i = 0; i < 200; ++i) {
        fill_(troubled.row, 2);
        troubled.send();
      }
    };
    EXPECT_FAILS(user_function, skipped_too_often(), "100 steps");
  });
  plain.steps({0});
  troubled.steps({0});
  EXPECT_EQ(troubled.bits(), plain.bits());
}

TEST_P(Optimizers, AGradientThatHasFailedOnOneWorkerIsDroppedOnAll) {
  Loop plain(worker(0), worker(1), false), troubled(worker(0), worker(1), false);
  fill_(troubled.row, 9);
  add_(troubled.optimizer.gradient("a"), 5);
  add_(troubled.optimizer.gradient("b"), reshape(gather_rows(troubled.table, troubled.row), {2}));
  EXPECT_TRUE(troubled.optimizer.clear_error().error.has_value());
  plain.steps({1});
  troubled.steps({1});
  EXPECT_EQ(troubled.bits(), plain.bits());
}

TEST_P(Optimizers, ACheckpointResumesOnOtherWorkersAndWarnsOfOtherOptions) {
  const Scratch folder;
  Loop first(worker(0), worker(1), false), again(worker(1), worker(1), true);
  first.steps({0, 1});
  save_checkpoint(folder / "run", first.optimizer);
  EXPECT_EQ(stderr_of([&] { load_checkpoint(folder / "run", again.optimizer); }), "");
  first.steps({1, 0});
  again.steps({1, 0});
  EXPECT_EQ(floats(again.optimizer.weights()[1]), floats(first.optimizer.weights()[1]));
  EXPECT_EQ(again.optimizer.buffer("seen").item<int>().get(), 4);

  const std::vector<Parameter> parameters{{"b", worker().zeros({2})}, {"a", worker().zeros({2})}};
  Optimizer other(parameters, {.optimizer = AdamW{.beta2 = 0.95},
                               .groups = {{.names = {"a"}, .frozen = true}},
                               .buffers = {{"seen", worker().zeros({}, DType::i32)}}});
  const std::string said = stderr_of([&] { load_checkpoint(folder / "run", other); });
  EXPECT_THAT(said, testing::AllOf(HasSubstr("beta2 was 0.999 and is 0.95"),
                                   HasSubstr("a was not frozen")));
  EXPECT_THAT(stderr_of([&] { again.optimizer.restore(other.state()); }),
              HasSubstr("a was frozen"));
  EXPECT_THAT(again.optimizer.state().at("first_moment.a").to_vector<float>(), Each(0));
  Optimizer bare(parameters, {.optimizer = AdamW{}});
  EXPECT_FAILS(file, load_checkpoint(folder / "run", bare), "1 buffers");
}

}  // namespace
}  // namespace troupe::test
