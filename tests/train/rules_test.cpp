// Update rules of a user's, groups with several rules, the average, and schedules of the rate.
#include <cmath>

#include "support/layouts.hpp"

namespace troupe::test {
namespace {

using testing::Each;
using testing::FloatNear;

UpdateRule rule_with(std::function<Updated(const UpdateInputs&)> update,
                     bool is_elementwise = false) {
  return {.name = "Own",
          .state = {"sum"},
          .update = std::move(update),
          .is_elementwise = is_elementwise};
}

// Its loss is the sum of the weights, for each row.
DataParallel summing_trainer(const Group& group, const DataParallelOptions& options) {
  const auto model = [](const Weights& w, const Tensors& in) {
    return in[0] + sum(w["a"]) + sum(w["b"]);
  };
  const Worker first = group.workers()[0];
  return {group, {{"a", first.zeros({2, 3})}, {"b", first.zeros({200})}}, model, options};
}
void step_once(DataParallel& trainer) {
  trainer.step(shard(trainer.group(), {trainer.group().workers()[0].zeros({4})}), 1);
}

TROUPE_BACKEND_SUITE(UpdateRules);

TEST_P(UpdateRules, OneOfWholeParametersGivesOneWorkersStateOnAnyLayout) {
  const Group world = start({.workers = 4}).world();
  const auto check = [&](const Group& group, DataParallelOptions layout) {
    layout.groups = {
        {.names = {"table", "a.weight", "b.bias"}, .optimizer = rule_of_whole_parameters()},
        {.names = {"b.weight"}, .rate_factor = 0.5, .optimizer = Sgd{}}};
    layout.average_decay = 0.5;
    check_layout(group, layout, {PipelineSchedule::one_forward_one_backward});
    check_bad_steps_on(group, layout);
  };
  stderr_of([&] {
    check(world.subgroup({0, 1, 2}), {});
    check(world, {.record = false, .stages = 2});
    check(world, {.tensor_workers = 2, .distribute = {{"table", 0}}, .shard_weights = true});
    stop();
  });
}

TEST_P(UpdateRules, OneThatChangesIsCalledAtEachStepAndMayThrow) {
  for (const bool recorded : {false, true}) {
    double size = 1;
    int calls_until_it_throws = -1;
    const UpdateRule rule = rule_with([&](const UpdateInputs& in) {
      if (calls_until_it_throws-- == 0) throw std::runtime_error("boom");
      return Updated{in.weights - (size * in.gradient), {in.weights}};
    });
    DataParallel trainer =
        summing_trainer(runtime().world(), {.optimizer = rule, .record = recorded});
    Optimizer optimizer({{"a", worker().zeros({3})}, {"b", worker().zeros({3})}},
                        {.optimizer = rule});
    const auto step_optimizer = [&] {
      for (const char* name : {"a", "b"}) fill_(optimizer.gradient(name), 1);
      optimizer.step(1);
    };
    for (const double each : {1, 1, 1, 10}) {
      size = each;
      step_once(trainer);
      step_optimizer();
      calls_until_it_throws = 1;
      EXPECT_THROW(step_once(trainer), std::runtime_error);
      calls_until_it_throws = 1;
      EXPECT_THROW(step_optimizer(), std::runtime_error);
    }
    for (const NamedArrays& state : {trainer.state(), optimizer.state()}) {
      EXPECT_THAT(state.at("weights.a").to_vector<float>(), Each(-13));
      EXPECT_THAT(state.at("sum.b").to_vector<float>(), Each(-3));
      EXPECT_THAT(state.at("steps").to_vector<std::int64_t>(), ElementsAre(4));
    }
  }
}

TEST_P(UpdateRules, OneThatWouldGoWrongInSilenceIsRefused) {
  const auto make = [&](const OptimizerRule& rule) {
    return summing_trainer(runtime().world(), {.optimizer = rule});
  };
  const auto moved_by = [&](const std::function<Tensor(const UpdateInputs&)>& change,
                            bool is_elementwise = false) {
    return make(rule_with([=](const UpdateInputs& in) { return Updated{change(in), in.state}; },
                          is_elementwise));
  };
  using In = const UpdateInputs&;
  const Tensor outside = worker().zeros({});
  EXPECT_REJECTED(moved_by([](In in) { return in.weights / norm(in.gradient); }, true), "Own",
                  "norm is not element-wise");
  EXPECT_REJECTED(
      moved_by([](In in) { return in.weights * (in.weights.rank() > 1 ? 0.9 : 1); }, true),
      "depend on the shape");
  EXPECT_REJECTED(moved_by([](In in) { return add_(in.state[0], 1); }), "update rule's input");
  EXPECT_REJECTED(moved_by([&](In in) { return in.weights + add_(outside, 1); }),
                  "declare that as state");
  EXPECT_REJECTED(moved_by([](In in) { return random_(empty_like(in.weights), Normal{}); }),
                  "random");
  EXPECT_REJECTED(moved_by([](In in) { return in.weights * in.step.item<float>().get(); }),
                  "use `where`");
  EXPECT_REJECTED(moved_by([](In in) { return sum(in.weights); }), "for a", "f32[2, 3]");
  EXPECT_REJECTED(make(rule_with([](In in) { return Updated{in.weights}; })), "declares 1");
  EXPECT_REJECTED(make(UpdateRule{"Own", {"weights"}, [](In in) { return Updated{in.weights}; }}),
                  "a name of its own");
  EXPECT_REJECTED(make(Muon{}), "for b", "only matrices", "AdamW");
  EXPECT_REJECTED(summing_trainer(worker(), {.optimizer = rule_of_whole_parameters(),
                                             .groups = {{.names = {"a"}, .weight_decay = 0.1}}}),
                  "RowScaled declares none");
  EXPECT_REJECTED(summing_trainer(worker(), {.groups = {{.names = {"*"}},
                                                        {.names = {"a"}, .optimizer = Muon{}}}}),
                  "list it first");
}

TEST_P(UpdateRules, MuonMovesEachSingularValueAboutAlike) {
  const Tensor gradient = worker().upload(std::array<float, 6>{100, 0, 0, 10, 0, 0}, {3, 2});
  for (const Tensor& each : {gradient, transpose(gradient)}) {
    Optimizer optimizer({{"w", worker().zeros(each.shape())}}, {.optimizer = Muon{}});
    copy_(optimizer.gradient("w"), each);
    optimizer.step(1);
    const double scale = each.size(0) == 3 ? std::sqrt(1.5) : 1;
    EXPECT_THAT(floats(optimizer.weight("w") / -scale + where(each == 0, 1, 0)),
                Each(FloatNear(1, 0.35)));
    EXPECT_EQ(floats(optimizer.weight("w") * (1 - sign(each))), floats(worker().zeros({6})));
  }
}

TEST_P(UpdateRules, TheAverageStartsFromTheFirstStepAndIsSaved) {
  const DataParallelOptions plain{.optimizer = Sgd{.momentum = 0}};
  DataParallelOptions options = plain;
  options.average_decay = 0.75;
  DataParallel trainer = summing_trainer(runtime().world(), options),
               without = summing_trainer(worker(), plain);
  for (const double wanted : {-1.0, -1.25, -1.6875}) {
    step_once(trainer);
    EXPECT_THAT(floats(trainer.averaged_weights()["b"]), Each(wanted));
  }
  DataParallel resumed = summing_trainer(worker(), options);
  resumed.restore(trainer.state());
  EXPECT_THAT(floats(resumed.averaged_weights()["a"]), Each(-1.6875));
  EXPECT_THAT(stderr_of([&] { without.restore(trainer.state()); }),
              HasSubstr("average_decay of 0.75 and is"));
  EXPECT_THAT(stderr_of([&] { resumed.restore(without.state()); }),
              HasSubstr("was Sgd momentum=0 and is"));
  EXPECT_THAT(floats(resumed.averaged_weights()["a"]), Each(-3));
  EXPECT_REJECTED(without.averaged_weights(), "average_decay");
}

TEST_P(UpdateRules, ACheckpointKnowsEachParametersRule) {
  const Scratch folder;
  const auto with = [&](const OptimizerRule& rule) {
    return summing_trainer(worker(), {.groups = {{.names = {"a"}, .optimizer = rule}}});
  };
  DataParallel first = with(Muon{}), same = with(Muon{}), changed = with(Muon{.momentum = 0.5}),
               other = with(AdamW{});
  step_once(first);
  save_checkpoint(folder / "run", first);
  EXPECT_EQ(stderr_of([&] { load_checkpoint(folder / "run", same); }), "");
  for (DataParallel* each : {&first, &same}) step_once(*each);
  EXPECT_TRUE(same_state(same.state(), first.state(), 0));
  EXPECT_THAT(stderr_of([&] { load_checkpoint(folder / "run", changed); }),
              HasSubstr("the rule of a was Muon momentum=0.95"));
  EXPECT_FAILS(file, load_checkpoint(folder / "run", other), "first_moment.a is missing");
}

TEST(RateSchedule, RisesStaysAndFalls) {
  const auto rates = [](const RateSchedule& schedule) {
    std::vector<double> all;
    for (const int step : {0, 1, 2, 4, 5, 6, 8, 16})
      all.push_back(std::round(100 * schedule(step)));
    return all;
  };
  EXPECT_THAT(
      rates(
          {.peak = 2, .steps = 8, .warmup = 2, .hold = 2, .decay = RateDecay::linear, .final = 1}),
      ElementsAre(0, 100, 200, 200, 175, 150, 100, 100));
  EXPECT_THAT(rates({.peak = 1, .steps = 8, .warmup = 2}),
              ElementsAre(0, 50, 100, 75, 50, 25, 0, 0));
  EXPECT_THAT(rates({.peak = 1, .warmup = 4, .decay = RateDecay::inverse_sqrt}),
              ElementsAre(0, 25, 50, 100, 89, 82, 71, 50));
  EXPECT_THAT(rates({.peak = 1, .decay = RateDecay::none}), Each(100));
  EXPECT_REJECTED(rates({.peak = 1, .warmup = 4}), "steps is 0");
}

}  // namespace
}  // namespace troupe::test
