// Schedules as data: those that troupe has, those that are refused, and training with each.
#include "pipeline/drawing.hpp"
#include "support/layouts.hpp"

namespace troupe::test {
namespace {

using enum PassKind;

TEST(Schedule, EachOfTroupesHasTheIdleTimeThatTheoryGives) {
  for (int stages = 1; stages <= 6; ++stages) {
    for (int pieces = 1; pieces <= 14; ++pieces) {
      SCOPED_TRACE(testing::Message() << stages << " stages, " << pieces << " micro-batches");
      const ScheduleDrawing all = draw_schedule(gpipe_schedule(stages, pieces)),
                            plain =
                                draw_schedule(one_forward_one_backward_schedule(stages, pieces)),
                            halves = draw_schedule(zero_bubble_schedule(stages, pieces));
      EXPECT_EQ(all.length, 3 * (pieces + stages - 1));
      EXPECT_THAT(all.peak_micro_batches, testing::Each(pieces));
      EXPECT_NEAR(plain.idle_share, (stages - 1.0) / (pieces + stages - 1), 1e-12);
      EXPECT_EQ(plain.peak_micro_batches[0], std::min(stages, pieces));
      EXPECT_EQ(plain.peak_micro_batches.back(), 1);
      EXPECT_THAT(halves.peak_micro_batches, testing::Each(testing::Le(stages)));
      EXPECT_TRUE(pieces < stages || halves.length == (3 * pieces) + stages - 1) << halves.text;
      for (int chunks = 1; chunks <= 3; ++chunks) {
        const double length = draw_schedule(interleaved_schedule(stages, pieces, chunks)).length;
        EXPECT_TRUE(pieces % stages != 0 ||
                    length == 3.0 * ((pieces * chunks) + stages - 1) / chunks)
            << chunks;
      }
    }
  }
}

TEST(Schedule, IsDrawnWithALineForEachStage) {
  EXPECT_EQ(draw_schedule(zero_bubble_schedule(2, 2)).text,
            "stage 0  F0-F1-...I0-W0-I1-W1-  holds 2\n"
            "stage 1  ...F0-I0-F1-I1-W0-W1-  holds 2\n"
            "14.3% idle, over the time of 7 forward passes\n");
}

TEST(Schedule, IsDrawnWithEveryPassHoweverShort) {
  detail::PassOrder order("test", zero_bubble_schedule(2, 2));
  for (detail::Pass& pass : order.passes) {
    if (pass.kind == weight_gradients) pass.end = pass.start;
  }
  EXPECT_THAT(detail::draw_passes(order).text,
              testing::ContainsRegex("I0-+W\\.+I1-+W  holds 2\nstage 1 .*I1-+W\\.+W  holds 2"));
}

TEST(Schedule, ThatWouldSkipAPassOrDeadlockIsRefusedWithThePassNamed) {
  const auto changed = [](const std::function<void(Schedule&)>& change) {
    Schedule schedule = gpipe_schedule(3, 2);
    change(schedule);
    return draw_schedule(schedule);
  };
  EXPECT_REJECTED(changed([](Schedule& s) { s[1].pop_back(); }),
                  "the backward pass of micro-batch 1 on stage 1 is missing");
  EXPECT_REJECTED(changed([](Schedule& s) { s[2][3].kind = input_gradients; }),
                  "weight_gradients pass of micro-batch 1 on stage 2 is missing");
  EXPECT_REJECTED(changed([](Schedule& s) { s[0].push_back({weight_gradients, 0}); }),
                  "micro-batch 0 on stage 0 repeats");
  EXPECT_REJECTED(changed([](Schedule& s) { s[0].push_back({forward, 0, 1 << 20}); }),
                  "stage 0, chunk 1, is missing");
  EXPECT_REJECTED(changed([](Schedule& s) { s[0].push_back({forward, 1 << 30}); }),
                  "micro-batch 2 on stage 0 is missing");
  EXPECT_REJECTED(changed([](Schedule& s) { s[0][0].micro_batch = -1; }), "micro-batch -1");
  EXPECT_REJECTED(changed([](Schedule& s) { std::swap(s[2][0], s[2][2]); }),
                  "the backward pass of micro-batch 0 on stage 2 would wait for ever",
                  "comes after it");
  EXPECT_REJECTED(changed([](Schedule& s) { std::swap(s[1][1], s[1][2]); }), "would wait for ever",
                  "the backward pass of micro-batch 0 on stage 1",
                  "the forward pass of micro-batch 1 on stage 2");
  EXPECT_REJECTED(draw_schedule({}), "no stages");
  EXPECT_REJECTED(gpipe_schedule(2, 1 << 30), "at most");
}

TROUPE_BACKEND_SUITE(Schedules);

TEST_P(Schedules, EachGivesOneWorkersWeights) {
  const Group world = start({.workers = 4}).world();
  const std::vector<AnySchedule> schedules{PipelineSchedule::zero_bubble,
                                           interleaved_schedule(2, 3), odd_schedule(2, 3)};
  check_layout(world, {.stages = 2, .micro_batches = 3}, schedules);
  check_layout(world, {.stages = 2, .micro_batches = 3, .shard_weights = true}, schedules);
  check_layout(world.subgroup({0, 1}), {.record = false, .stages = 2},
               {interleaved_schedule(2, 3)});
  check_layout(world,
               {.stages = 2, .tensor_workers = 2, .distribute = {{"table", 0}}, .micro_batches = 3},
               {schedules[0], schedules[1]});
}

TEST_P(Schedules, TheFirstCallVouchesForAnyOfThem) {
  for (const Schedule& schedule :
       {interleaved_schedule(2, 4), zero_bubble_schedule(2, 4), odd_schedule(2, 4)}) {
    DataParallel trainer = layered_trainer(runtime().world(), {.stages = 2, .schedule = schedule});
    for (int step = 0; step < 4; ++step) trainer.step(layered_batch(trainer, step, 8), 0.01);
    EXPECT_GE(trainer.recording_stats().replayed, 2);
  }
}

TEST_P(Schedules, AWeightsProductWaitsForTheSecondHalf) {
  const auto layer = [](const std::string& name) {
    return DataParallel::Layer{{name}, [name](const Weights& w, const Tensors& in) {
                                 return Tensors{linear(in[0], w[name])};
                               }};
  };
  start({.workers = 1, .fuse = false});
  const auto products = [&](const Schedule& schedule) {
    DataParallel trainer(worker(), {{"a", worker().zeros({5, 3})}, {"b", worker().zeros({7, 5})}},
                         {layer("a"), layer("b")}, {.schedule = schedule});
    trainer.step({{worker().zeros({4, 3})}}, 0.1);
    const std::string text = trainer.dump();
    // The last forward pass comes before any of the gradient of b.
    return text.rfind("linear(") < text.find("f32[1, 7, 5] tensor0");
  };
  EXPECT_FALSE(products({{{forward, 0}, {backward, 0}, {forward, 1}, {backward, 1}}}));
  EXPECT_TRUE(products(
      {{{forward, 0}, {input_gradients, 0}, {forward, 1}, {backward, 1}, {weight_gradients, 0}}}));
}

TEST_P(Schedules, HasToFitTheOptions) {
  const Group world = runtime().world();
  EXPECT_REJECTED(layered_trainer(world, {.schedule = gpipe_schedule(2, 3)}),
                  "2 stages, but stages is 1");
  EXPECT_REJECTED(
      layered_trainer(world, {.stages = 2, .micro_batches = 4, .schedule = gpipe_schedule(2, 3)}),
      "3 micro-batches");
  EXPECT_REJECTED(layered_trainer(world, {.stages = 2, .schedule = interleaved_schedule(2, 4, 3)}),
                  "2 stages of 3 chunks");
}

TEST_P(Schedules, MeasuringOneChangesNothing) {
  const DataParallelOptions layout{.stages = 2, .schedule = zero_bubble_schedule(2, 3)};
  DataParallel plain = layered_trainer(runtime().world(), layout),
               measured = layered_trainer(runtime().world(), layout);
  for (DataParallel* each : {&plain, &measured}) each->accumulate(layered_batch(plain, 0, 6));
  const ScheduleDrawing drawing = measured.draw_schedule(layered_batch(plain, 1, 6));
  EXPECT_THAT(drawing.text,
              testing::ContainsRegex("stage 1 .*F.*I.*W.* MiB\n.*% idle, over .* ms"));
  EXPECT_GT(drawing.idle_share, 0);
  EXPECT_LT(drawing.idle_share, 1);
  EXPECT_THAT(drawing.peak_micro_batches, ElementsAre(2, 2));
  EXPECT_THAT(drawing.peak_bytes, ElementsAre(testing::Gt(0), testing::Gt(0)));
  for (DataParallel* each : {&plain, &measured}) each->step(layered_batch(plain, 2, 6), 0.02);
  EXPECT_TRUE(same_state(measured.state(), plain.state(), 0));
  EXPECT_EQ(measured.take_metrics().get(), plain.take_metrics().get());
}

}  // namespace
}  // namespace troupe::test
