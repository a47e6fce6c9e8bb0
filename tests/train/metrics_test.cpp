// Metrics, and evaluation. support/layouts.cpp checks both on every layout.
#include <cmath>
#include <numeric>

#include "support/layouts.hpp"

namespace troupe::test {
namespace {

using testing::DoubleEq;
using testing::Pair;

TROUPE_BACKEND_SUITE(Measuring);

TEST_P(Measuring, AMetricIsTheMeanOverTheItemsOfTheStepsThatCount) {
  bool has_second = false;
  const auto model = [&](const Weights& w, const Tensors& in) {
    const Losses losses = Losses(in[0] * w["w"]).with("x", in[0]);
    return has_second ? losses.with("large", Metric(where(in[0] > 2, in[0], 0), sum(in[0] > 2)))
                      : losses;
  };
  const auto by_hand = [&](const Replica& replica, const Tensors& in) {
    sum(in[0], into(replica.gradient(0)));
    for (const auto& [name, metric] : model(NamedTensors{{"w", replica.weight(0)}}, in).metrics)
      replica.add_metric(name, metric);
    return in[0];
  };
  const Group world = runtime().world();
  const std::vector<Parameter> parameters{{"w", worker().zeros({})}};
  std::array trainers{DataParallel(world, parameters, model, {.micro_batches = 2}),
                      DataParallel(world, parameters, by_hand),
                      DataParallel(world, parameters, model, {.whole_batch = true})};
  for (DataParallel& trainer : trainers) {
    const auto batch = [&](const std::vector<float>& x) {
      return shard(world, {vector_on(worker(), x)});
    };
    has_second = false;
    trainer.accumulate(batch({1}));
    for (int step = 0; step < 3; ++step) trainer.step(batch({2, 3, 7}), 0.1);
    EXPECT_THAT(trainer.take_metrics().get(), ElementsAre(Pair("x", DoubleEq(3.7))));
    has_second = true;
    stderr_of([&] {
      for (const float last : {5.0F, INFINITY, 9.0F}) trainer.step(batch({1, 2, last}), 0.1);
      has_second = false;
      trainer.step(batch({2, 3, 7}), 0.1);
      EXPECT_EQ(trainer.stats().get().skipped_steps, 1);
    });
    EXPECT_THAT(trainer.take_metrics().get(),
                ElementsAre(Pair("large", 7), Pair("x", DoubleEq(32.0 / 9))));
    EXPECT_TRUE(std::isnan(trainer.take_metrics().get().at("x")));
  }
}

TEST_P(Measuring, AMetricWhoseMeanIsUnknownIsRefused) {
  const auto step_with = [&](const std::string& name,
                             const std::function<Metric(const Tensor&)>& metric) {
    DataParallel trainer(worker(), {{"w", worker().zeros({})}},
                         [&](const Weights& w, const Tensors& in) {
                           return Losses(in[0] * w["w"]).with(name, metric(in[0]));
                         });
    trainer.step({{worker().zeros({3})}}, 0.1);
  };
  EXPECT_REJECTED(step_with("x", [](const Tensor& x) { return mean(x); }), "the metric x",
                  "a value for each item");
  EXPECT_REJECTED(step_with("x", [](const Tensor& x) { return Metric(mean(x), 3); }),
                  "a value for each item");
  EXPECT_REJECTED(step_with("loss", std::identity()), "rename it");
}

TEST_P(Measuring, AMetricDoesNotCountIgnoredLabelsInSilence) {
  const auto means = [&](const std::function<Tensor(const Tensor&)>& metric) {
    DataParallel trainer(
        worker(), {{"w", worker().zeros({2})}}, [&](const Weights& w, const Tensors& in) {
          const Tensor losses =
              cross_entropy(broadcast_to(w["w"], {3, 2}), in[0], {.ignore = -100}).loss;
          return Losses(losses).with("x", metric(losses));
        });
    return trainer.evaluate({{vector_on<int>(worker(), {1, -100, 0})}}).get();
  };
  EXPECT_NEAR(means(std::identity()).at("x"), std::log(2), 1e-6);
  EXPECT_REJECTED(means([](const Tensor& losses) { return losses > 0; }), "the metric x",
                  "sum(labels != -100)");
}

TEST_P(Measuring, AnEvaluationHasNoDropoutUsesTheRunningStatisticsAndChangesNothing) {
  const auto model = [](const Weights& w, const Tensors& in) {
    add_(w["calls"], 1);
    const Tensor x =
        batch_norm(in[0], w["mean"], w["variance"], w["gain"], {}, /*training=*/true, 0.5, 0);
    const Tensor heads = reshape(dropout(x, 0.5).y, {-1, 1, 1, 1});
    const Tensor y = reshape(attention(heads, heads, heads, {.dropout = 0.5}), {-1});
    return Losses(y)
        .with("noise", random_(empty_like(y), Uniform{}))
        .with("mode", fill_(empty_like(y), is_evaluating()));
  };
  std::vector<NamedArrays> states;
  for (const bool evaluates : {false, true}) {
    const Group world = start().world();
    DataParallel trainer(world, {{"gain", worker().full({1}, 3)}}, model,
                         {.buffers = {{"mean", worker().full({1}, 1)},
                                      {"variance", worker().full({1}, 4)},
                                      {"calls", worker().zeros({})}}});
    std::vector<float> rows(11);
    std::iota(rows.begin(), rows.end(), 0);
    Loader loader(world, {HostArray(rows, {11, 1})}, {.batch = 5});
    const Batch batch = shard(world, {worker().upload(rows, {11, 1})});
    for (int round = 0; evaluates && round < 3; ++round) {
      const MetricMeans means = trainer.evaluate(loader).get();
      EXPECT_NEAR(means.at("loss"), (5 - 1) / 2.0 * 3, 1e-5);
      EXPECT_EQ(means.at("mode"), 1);
      EXPECT_EQ(loader.position(), 11 * (round + 1));
    }
    trainer.accumulate(batch);
    if (evaluates) trainer.evaluate(loader, 2).get();
    trainer.step(batch, 0.1);
    EXPECT_EQ(trainer.take_metrics().get().at("mode"), 0);
    states.push_back(trainer.state());
  }
  EXPECT_TRUE(same_state(states[1], states[0], 0));
  EXPECT_EQ(states[1].at("generators").to_vector<std::int64_t>(),
            states[0].at("generators").to_vector<std::int64_t>());
}

TEST_P(Measuring, ABadBatchFailsItsEvaluationAlone) {
  DataParallel trainer = layered_trainer(runtime().world(), {.stages = 2});
  const Batch bad = layered_batch(trainer, 0, 8), good = layered_batch(trainer, 0, 8);
  fill_(bad[0][1], 99);
  const double loss = trainer.evaluate(good).get().at("loss");
  EXPECT_FAILS(bad_index, trainer.evaluate(bad).get(), "99");
  EXPECT_REJECTED(trainer.evaluate(Batch()), "0 shards");
  EXPECT_EQ(trainer.evaluate(good).get().at("loss"), loss);
  trainer.step(good, 0.01);
  EXPECT_NEAR(trainer.take_loss().get(), loss, 1e-5);
}

}  // namespace
}  // namespace troupe::test
