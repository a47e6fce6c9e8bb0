// Stages and shards, with replicas in several processes, and tensors on a group of several.
#include "job/scenarios.hpp"
#include "support/layouts.hpp"
#include "support/whole_batch.hpp"

namespace troupe::test {
namespace {

// Each process is one replica.
int stages_in(const Runtime& runtime) { return runtime.world().size() / runtime.process_count(); }

void layouts_give_the_same_weights(Runtime& runtime) {
  for (const bool recorded : {false, true}) {
    check_layout(runtime.world(),
                 {.record = recorded, .stages = stages_in(runtime), .micro_batches = 2});
  }
  check_layout(runtime.world(),
               {.tensor_workers = stages_in(runtime), .distribute = {{"table", 0}}});
  EXPECT_REJECTED(layered_trainer(runtime.world(), {.tensor_workers = runtime.world().size()}),
                  "several processes");
}

void bad_steps_on_a_grid(Runtime& runtime) {
  for (const bool recorded : {false, true}) {
    check_bad_steps_on(runtime.world(), {.record = recorded,
                                         .stages = stages_in(runtime),
                                         .micro_batches = 2,
                                         .shard_optimizer = recorded});
  }
  forget_failures(runtime);
}

void a_checkpoint_changes_its_layout(Runtime& runtime) {
  DataParallel unbroken = layered_trainer(runtime.worker(0));
  train_layered(unbroken, 0, 2);
  DataParallel grid = layered_trainer(
      runtime.world(), {.stages = stages_in(runtime), .micro_batches = 1, .shard_optimizer = true});
  grid.restore(unbroken.state());
  for (DataParallel* each : {&unbroken, &grid}) train_layered(*each, 2, 3);
  DataParallel replicas = layered_trainer(runtime.world());
  replicas.restore(grid.state());
  for (DataParallel* each : {&unbroken, &replicas}) train_layered(*each, 4, 5);
  EXPECT_TRUE(same_state(replicas.state(), unbroken.state()));
}

void a_layer_that_throws(Runtime& runtime) {
  for (const bool recorded : {false, true}) {
    bool throws = false;
    const auto pass_on = [&](const Weights& w, const Tensors& in) {
      return Tensors{in[0] * w["a"]};
    };
    const auto finish = [&](const Weights& w, const Tensors& in) {
      if (throws) throw std::runtime_error("boom");
      return Tensors{in[0] + w["b"]};
    };
    const Tensor zero = runtime.worker(0).zeros({});
    std::vector<DataParallel::Layer> layers(3, {{"a"}, pass_on});
    layers.push_back({{"b"}, finish});
    DataParallel trainer(runtime.world(), {{"a", zero}, {"b", clone(zero)}}, layers,
                         {.optimizer = Sgd{.momentum = 0},
                          .bucket_bytes = 1,
                          .record = recorded,
                          .stages = stages_in(runtime),
                          .micro_batches = 2,
                          .shard_optimizer = true});
    // Each number of rows is recorded anew.
    const auto step = [&](int rows) {
      const Tensor x = runtime.worker(0).zeros({rows * runtime.process_count()});
      trainer.step(shard(trainer.group(), {x}), rows);
    };
    step(1);
    throw_in_one_process_and_recover(runtime, trainer, throws, step);
    step(4);
    EXPECT_THAT(floats(trainer.weights()[1]), ElementsAre(testing::FloatEq(-5)));
  }
  forget_failures(runtime);
}

void sharded_weights(Runtime& runtime) {
  const Group world = runtime.world();
  check_layout(world, {.record = false, .micro_batches = 3, .shard_weights = true});
  check_layout(world, {.stages = stages_in(runtime), .micro_batches = 2, .shard_weights = true});
  check_layout(
      world,
      {.tensor_workers = stages_in(runtime), .distribute = {{"table", 0}}, .shard_weights = true});
  check_bad_steps_on(world, {.shard_weights = true});
  forget_failures(runtime);
}

// The buckets are all of one size, so nothing but the order tells them apart.
void sharded_weights_that_processes_use_differently(Runtime& runtime) {
  const Group world = runtime.world();
  const bool is_last = runtime.process() + 1 == runtime.process_count();
  bool waits = false, throws = false;
  const auto model = [&](const Weights& w, const Tensors& in) {
    Tensor sum_of_squares = in[0];
    for (int i = 0; i < 4; ++i) {
      const Tensor& weight = w[std::to_string(is_last ? 3 - i : i)];
      sum_of_squares = sum_of_squares + sum(weight * weight);
      if (i == 1 && is_last && waits) stop_gradient(sum_of_squares).download().get();
    }
    if (is_last && throws) throw Error(ErrorCode::peer, "boom");
    return sum_of_squares;
  };
  std::vector<Parameter> parameters;
  parameters.reserve(4);
  for (int i = 0; i < 4; ++i)
    parameters.push_back({std::to_string(i), runtime.worker(0).full({256}, i + 1)});
  DataParallel trainer(world, parameters, model,
                       {.optimizer = Sgd{.momentum = 0}, .bucket_bytes = 1, .shard_weights = true});
  const Batch batch = shard(world, {runtime.worker(0).zeros({world.size()})});
  const char* cause = is_last ? "boom" : "has thrown in process";
  for (const bool waiting : {false, true, false}) {
    waits = waiting;
    throws = true;
    EXPECT_FAILS(peer, trainer.step(batch, 0.25), cause);
    EXPECT_FAILS(peer, trainer.accumulate(batch), cause);
    throws = false;
    EXPECT_THROW(trainer.step(is_last ? Batch() : batch, 0.25), Error);
    trainer.step(batch, 0.25);
  }
  const Tensors weights = trainer.weights();
  for (int i = 0; i < 4; ++i)
    EXPECT_THAT(floats(weights[i]), testing::Each(testing::FloatEq(static_cast<float>(i + 1) / 8)));
}

void sharded_weights_need_little_memory(Runtime& runtime) {
  check_memory_with_sharded_weights(runtime, /*recorded=*/true);
}

void sharded_weights_in_8_bits(Runtime& runtime) { check_float8_gathers(runtime.world()); }

void batch_norm_over_all_processes(Runtime& runtime) { check_whole_batch(runtime.world(), {}); }

void tensors_on_the_world(Runtime& runtime) {
  const Group world = runtime.world();
  const Tensor own = runtime.worker(0).full({2, 3}, runtime.process());
  EXPECT_EQ(floats(replicate(own, world)), std::vector<float>(6, 0));
  EXPECT_EQ(floats(replicate(own.download().get(), world)), std::vector<float>(6, 0));
  EXPECT_REJECTED(distribute(own, world, runtime.process() % 2), "processes differ", "split");
  EXPECT_REJECTED(value_and_grad([&](const Tensors& x) { return replicate(x[0], world); }, {own}),
                  "several processes");
  const Tensor drawn = world.random({7}, Uniform{});
  EXPECT_EQ(floats(world.all_gather(drawn.parts())[0]),
            floats(concatenate(Tensors(world.size(), drawn))));
  EXPECT_THAT(to_string(distribute(own, world, 1)), HasSubstr("several processes"));
}

}  // namespace

std::vector<std::pair<const char*, Scenario>> layout_scenarios() {
  return {{"layouts", layouts_give_the_same_weights},
          {"bad steps on a grid", bad_steps_on_a_grid},
          {"a checkpoint changes its layout", a_checkpoint_changes_its_layout},
          {"a layer that throws", a_layer_that_throws},
          {"sharded weights", sharded_weights},
          {"sharded weights that processes use differently",
           sharded_weights_that_processes_use_differently},
          {"sharded weights need little memory", sharded_weights_need_little_memory},
          {"sharded weights in 8 bits", sharded_weights_in_8_bits},
          {"batch norm over all processes", batch_norm_over_all_processes},
          {"tensors on the world", tensors_on_the_world}};
}

}  // namespace troupe::test
