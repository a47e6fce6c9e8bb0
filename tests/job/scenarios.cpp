// Collectives, their failures and training, across processes.
#include "job/scenarios.hpp"

#include <thread>

namespace troupe::test {

namespace {

void every_collective(Runtime& runtime) {
  const Group world = runtime.world();
  check_collectives(world, 1, 10);
  check_collectives(world.subgroup({world.size() - 1, 1}), 2, 4);
}

// Each process starts them in another order.
void overlapping_groups(Runtime& runtime) {
  const Group world = runtime.world();
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int tag = 0; tag < 3; ++tag) {
    threads.emplace_back(
        [&runtime, tag,
         group = (tag == 2 ? world.subgroup({world.size() - 1, 1}) : world).tagged(tag)] {
          std::this_thread::sleep_for(5ms * ((tag + runtime.process()) % 3));
          for (int round = 0; round < 10; ++round) {
            const Tensors x = filled(group, tag + round);
            group.all_reduce(x);
            for (const Tensor& own : x)
              EXPECT_THAT(floats(own + 0), testing::Each(group.size() * (tag + round)));
          }
        });
  }
}

void expect_all_failed_and_intact(const Tensors& x, ErrorCode code,
                                  const std::vector<std::string>& words) {
  for (const Tensor& own : x) {
    EXPECT_TRUE(fails_with(code, words, [&] { floats(own); }));
    EXPECT_TRUE(own.clear_error().get().intact);
    EXPECT_THAT(floats(own), testing::Each(1));
  }
}

void mismatches(Runtime& runtime) {
  const Group world = runtime.world();
  const bool odd = runtime.process() == 1;
  const Tensors x = filled(world, 1);
  world.all_reduce(x, odd ? ReduceOp::max : ReduceOp::sum);
  expect_all_failed_and_intact(x, ErrorCode::invalid_argument,
                               {"process 0 (rank", "with sum", "process 1 (rank", "with max"});
  Tensors cut;
  for (const Tensor& own : x) cut.push_back(slice(own, 0, 0, odd ? 1 : 2));
  world.all_reduce(cut);
  expect_all_failed_and_intact(x, ErrorCode::invalid_argument, {"f32[2]", "f32[1]"});
  world.all_reduce(x);
  EXPECT_THAT(floats(x[0]), testing::Each(world.size()));
}

void a_bad_index_in_one_process(Runtime& runtime) {
  const Group world = runtime.world();
  Tensors x = filled(world, 1);
  const bool at_fault = runtime.process() == 1;
  if (at_fault) x[0] = gather_rows(x[0], vector_on<int>(x[0].worker(), {0, 9}));
  world.all_reduce(x);
  if (at_fault) {
    EXPECT_FAILS(bad_index, floats(x[0]), "gather_rows");
  }
  expect_all_failed_and_intact({x.begin() + (at_fault ? 1 : 0), x.end()}, ErrorCode::bad_index,
                               {"gather_rows", "index 9"});
}

void training(Runtime& runtime) {
  const Group one(runtime.worker(0));
  const Array alone = train_briefly(one, {}, 10, 32)[0];
  const double travelled = distance(alone, train_briefly(one, {}, 0, 32)[0]);
  // One process may record what another sends op by op.
  const DataParallelOptions options{.bucket_bytes = 1 << 10, .record = runtime.process() != 1};
  for (const bool by_hand : {true, false}) {
    for (const Array& replica : train_briefly(runtime.world(), options, 10, 32, by_hand))
      EXPECT_LT(distance(replica, alone), 1e-4 * travelled);
  }
}

void gradients(Runtime& runtime) { check_collective_gradients(runtime.world()); }

void a_checkpoint_that_one_process_lacks(Runtime& runtime) {
  const Scratch folder;
  const Worker first = runtime.worker(0);
  DataParallel trainer(
      runtime.world(), {{"w", first.zeros({1})}},
      [](const Replica& replica, const Tensors&) { return fill_(replica.gradient(0), 1); });
  save_checkpoint(folder / "only process 0 writes", trainer);
  EXPECT_FAILS(file, load_checkpoint(folder / "only process 0 writes", trainer),
               runtime.process() == 0 ? "another process" : "cannot open");
  trainer.step(shard(runtime.world(), {first.zeros({runtime.world().size()})}), 0.5);
  EXPECT_THAT(floats(trainer.weights()[0]), ElementsAre(-0.5));
}

}  // namespace

std::vector<std::pair<const char*, Scenario>> job_scenarios() {
  return {{"every collective", every_collective},
          {"overlapping groups", overlapping_groups},
          {"mismatches", mismatches},
          {"a bad index", a_bad_index_in_one_process},
          {"training", training},
          {"gradients", gradients},
          {"a checkpoint", a_checkpoint_that_one_process_lacks}};
}

}  // namespace troupe::test
