// Replicas whose stages are in several processes.
#include "job/scenarios.hpp"
#include "support/layouts.hpp"

namespace troupe::test {
namespace {

void each_schedule_across_processes(Runtime& runtime) {
  const Group world = runtime.world();
  check_layout(world, {.stages = 2, .micro_batches = 3},
               {PipelineSchedule::gpipe, PipelineSchedule::one_forward_one_backward,
                PipelineSchedule::zero_bubble, interleaved_schedule(2, 3)});
  check_layout(world,
               {.record = runtime.process() == 0,
                .groups = {{.names = {"*.weight"}, .optimizer = rule_of_whole_parameters()}},
                .average_decay = 0.5,
                .stages = 2},
               {odd_schedule(2, 3)});
  if (world.size() < 6) return;
  check_layout(world.subgroup({1, 2, 3, 4}),
               {.stages = 2, .tensor_workers = 2, .distribute = {{"table", 0}}, .micro_batches = 2},
               {PipelineSchedule::zero_bubble});
  EXPECT_REJECTED(layered_trainer(world, {.stages = 2, .shard_weights = true}),
                  "each replica in one process");
}

void bad_steps_across_processes(Runtime& runtime) {
  for (const bool recorded : {false, true})
    check_bad_steps_on(
        runtime.world(),
        {.record = recorded, .stages = 2, .micro_batches = 2, .shard_optimizer = recorded});
  forget_failures(runtime);
}

void steps_replay_and_states_load(Runtime& runtime) {
  DataParallel alone = layered_trainer(runtime.worker(0)),
               trainer = layered_trainer(runtime.world(), {.stages = 2});
  train_layered(alone, 0, 2);
  trainer.restore(alone.state());
  EXPECT_THAT(trainer.draw_schedule(layered_batch(trainer, 0, 24)).text,
              testing::ContainsRegex("stage 0 .*B.*\nstage 1 .*B"));
  for (DataParallel* each : {&alone, &trainer}) {
    each->set_weight("b.bias", runtime.worker(0).full({24}, 0.5));
    for (int step = 0; step < 5; ++step) each->step(layered_batch(*each, step, 14), 0.02);
  }
  EXPECT_GE(trainer.recording_stats().replayed, 3);
  EXPECT_TRUE(same_state(trainer.state(), alone.state()));
}

// Each row's loss is a + b, and the last stage counts its calls in a buffer.
void one_process_throws_or_waits(Runtime& runtime) {
  bool throws = false, waits = false, rule_throws = false;
  const bool is_last = runtime.process() + 1 == runtime.process_count();
  const auto layer = [&](const std::string& name) {
    return DataParallel::Layer{{name + "*"}, [&, name](const Weights& w, const Tensors& in) {
                                 if (throws && is_last) throw Error(ErrorCode::peer, "boom");
                                 if (waits && is_last) stop_gradient(in[0]).download().get();
                                 if (w.contains("b.calls")) add_(w["b.calls"], 1);
                                 return Tensors{in[0] + w[name]};
                               }};
  };
  const auto update = [&](const UpdateInputs& in) {
    if (rule_throws && is_last) throw std::runtime_error("boom");
    return Updated{in.weights - in.gradient};
  };
  const Tensor zero = runtime.worker(0).zeros({});
  DataParallel trainer(runtime.world(), {{"a", zero}, {"b", clone(zero)}}, {layer("a"), layer("b")},
                       {.optimizer = UpdateRule{"Plain", {}, update},
                        .buffers = {{"b.calls", zero}},
                        .stages = 2,
                        .micro_batches = 2});
  const Batch batch = shard(trainer.group(), {runtime.worker(0).zeros({6})});
  const char* cause = is_last ? "boom" : "has thrown in process";
  for (const bool waiting : {false, true, false}) {
    waits = waiting;
    throws = true;
    EXPECT_FAILS(peer, trainer.step(batch, 1), cause);
    EXPECT_FAILS(peer, trainer.evaluate(batch), cause);
    throws = false;
    EXPECT_THROW(trainer.step(is_last ? Batch(7) : batch, 1), Error);
    EXPECT_REJECTED(trainer.step(batch, is_last ? 1 : 2), "at the rate");
    trainer.step(batch, 1);
  }
  throw_in_one_process_and_recover(runtime, trainer, rule_throws,
                                   [&](int /*rows*/) { trainer.step(batch, 1); });
  EXPECT_EQ(trainer.evaluate(batch).get().at("loss"), -6);
  EXPECT_THAT(floats(trainer.named_weights()["b.calls"]), ElementsAre(6));
  forget_failures(runtime);
}

void metrics_have_to_agree(Runtime& runtime) {
  std::string name = std::to_string(runtime.process());
  DataParallel trainer(runtime.world(), {{"w", runtime.worker(0).zeros({})}},
                       [&](const Weights& w, const Tensors& in) {
                         return Losses(in[0] * w["w"]).with(name, in[0]);
                       });
  const auto batch = [&](int rows) {
    return shard(runtime.world(), {runtime.worker(0).full({rows}, 3)});
  };
  EXPECT_REJECTED(trainer.evaluate(batch(6)), "different metrics");
  // Only the last process has a row.
  trainer.step(batch(1), 0.1);
  EXPECT_THAT(trainer.take_metrics().get(), ElementsAre(testing::Pair("1", 3)));
  name = "later";
  EXPECT_EQ(trainer.evaluate(batch(1)).get().at(name), 3);
  EXPECT_REJECTED(trainer.step(batch(6), 0.1), "the metric later is new");
  forget_failures(runtime);
}

}  // namespace

std::vector<std::pair<const char*, Scenario>> stage_scenarios() {
  return {{"each schedule", each_schedule_across_processes},
          {"bad steps", bad_steps_across_processes},
          {"steps replay and states load", steps_replay_and_states_load},
          {"one process throws or waits", one_process_throws_or_waits},
          {"metrics have to agree", metrics_have_to_agree}};
}

}  // namespace troupe::test
