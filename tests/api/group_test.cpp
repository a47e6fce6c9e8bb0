// Groups and their collectives, within one process.
#include <thread>

#include "support/collectives.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Groups);

TEST_P(Groups, EveryCollectiveMatchesASerialReferenceForOneToEightWorkers) {
  for (const int gpus : on_cuda() ? std::vector{1} : std::vector{1, 3, 8}) {
    const Group world = start({.workers = 8, .simulated_gpus = gpus}).world();
    std::vector<int> ranks;
    for (const int rank : {5, 2, 7, 0, 3, 6, 1, 4}) {
      ranks.push_back(rank);
      check_collectives(world.subgroup(ranks), (10 * gpus) + rank, 10);
    }
  }
}

TEST_P(Groups, WorkersWithSmsOfTheirOwnShareOutAnAllReduce) {
  const Group world = start({.workers = 4, .split_sms = true}).world();
  check_collectives(world, 1, 30);
  Tensors members;
  for (const Worker& each : world.workers()) members.push_back(each.full({100'003}, 1));
  delay(worker(2), {.writes = {members[2]}});
  world.all_reduce({members[0], members[1], add_(members[2], 1), members[3]});
  for (const Tensor& member : members) EXPECT_THAT(floats(member), testing::Each(5));
}

TEST_P(Groups, ReduceTakesMoreWorkersThanOneKernelDoes) {
  const Group world = start({.workers = 35}).world();
  check_collectives(world, 3, 1);
}

TEST_P(Groups, ThreadsCallOnOverlappingGroupsAtOnce) {
  const Group world = start({.workers = 4, .simulated_gpus = 3}).world();
  std::vector<std::jthread> threads;
  for (const std::vector<int>& ranks : {std::vector{0, 1, 2}, {3, 2, 1}, {1, 0}, {0, 1, 2}}) {
    threads.emplace_back(check_collectives, world.subgroup(ranks).tagged(std::ssize(threads)),
                         threads.size(), 10);
  }
}

TEST_P(Groups, CrossingSendsWithRandomDelaysArriveInOrder) {
  const Group world =
      start({.workers = 2, .limits = {.inbox_commands = 2, .flight_commands = 1}}).world();
  std::vector<std::jthread> threads;
  for (const Worker& own : world.workers()) {
    threads.emplace_back([&world, own] {
      std::mt19937 random(own.index());
      for (int i = 0; i < 50; ++i) {
        delay(own, {}, std::chrono::microseconds(random() % 300));
        world.send(own.full({3}, (2 * i) + own.index()), 1 - own.index());
        EXPECT_THAT(floats(world.receive(own.empty({3}), 1 - own.index())),
                    testing::Each((2 * i) + 1 - own.index()));
      }
    });
  }
}

TEST_P(Groups, AProductSplitWithinSubgroupsTrainsAcrossThem) {
  // Ranks 0 and 1 hold the two halves of a weight, and so do 2 and 3, for other samples.
  const Group world = start({.workers = 4, .simulated_gpus = 2}).world();
  Cases cases(worker(), 1);
  const Tensor x = upload(worker(), cases.values({6, 8}, DType::f64), DType::f64);
  const Tensor weight = upload(worker(), cases.values({8, 5}, DType::f64), DType::f64);
  Tensors xs, ys, gradients;
  for (int rank = 0; rank < 4; ++rank) {
    const int rows = rank / 2 * 3, columns = rank % 2 * 4;
    xs.push_back(slice(slice(x, 0, rows, rows + 3), 1, columns, columns + 4).to(worker(rank)));
    ys.push_back(matmul(xs[rank], slice(weight, 0, columns, columns + 4).to(worker(rank))));
  }
  world.subgroup({0, 1}).all_reduce({ys[0], ys[1]});
  world.subgroup({2, 3}).all_reduce({ys[2], ys[3]});
  for (int rank = 0; rank < 4; ++rank) gradients.push_back(matmul(transpose(xs[rank]), ys[rank]));
  world.subgroup({0, 2}).all_reduce({gradients[0], gradients[2]});
  world.subgroup({1, 3}).all_reduce({gradients[1], gradients[3]});
  const Tensor whole = world.subgroup({2, 3}).all_gather({gradients[2], gradients[3]})[0];
  EXPECT_TRUE(
      matches(whole, download(matmul(transpose(x), matmul(x, weight))), {.absolute = 1e-10}));
}

TEST_P(Groups, AFailedInputFailsEveryOutputAndLeavesTheOtherInputs) {
  const Group world = start({.workers = 3, .simulated_gpus = 2}).world();
  const Tensors x{worker(0).full({3}, 1), worker(1).full({3}, 1), worker(2).full({3}, 1)};
  spoil(x[1]);
  for (const Tensor& out : world.all_to_all(x)) EXPECT_FAILS(user_function, floats(out), "boom");
  EXPECT_THAT(floats(x[0]), testing::Each(1));
  world.broadcast(x, 0);
  EXPECT_THAT(floats(x[1]), testing::Each(1));
}

TEST_P(Groups, ASenderThatFinishesEarlyDoesNotHideTheRootsBadIndex) {
  const Group world = start({.workers = 2, .simulated_gpus = 2}).world();
  const Tensor indices = vector_on<int>(worker(0), {9});
  delay(worker(0), {}, 50ms);
  const Tensors x{gather_rows(worker(0).zeros({2}), indices), worker(1).zeros({1})};
  world.reduce(x, 0);
  EXPECT_TRUE(worker(1).when_done().wait_for(patience));
  EXPECT_FAILS(bad_index, floats(x[0]), "gather_rows");
  stop();
  unobserved();
}

TEST_P(Groups, RejectWhatDoesNotMatch) {
  const Group world = start({.workers = 3, .peer_timeout = 20ms}).world();
  const Group pair = world.subgroup({2, 0});
  const Tensor a = worker(2).zeros({3}), b = worker(0).zeros({3});
  EXPECT_REJECTED(pair.all_reduce({a, worker(0).zeros({4})}), "rank 0 has f32[3]",
                  "rank 1 has f32[4]");
  EXPECT_REJECTED(pair.all_reduce({a}), "2 members", "1 tensors");
  EXPECT_REJECTED(pair.all_reduce({a, worker(1).zeros({3})}), "worker 1 is not in the group");
  EXPECT_REJECTED(pair.broadcast({a, b}, 2), "no rank 2");
  EXPECT_REJECTED(pair.reduce_scatter({a, b}), "multiple of the group's size, 2");
  EXPECT_REJECTED(pair.all_gather({a, b}, {a, b}), "shape [6]");
  EXPECT_REJECTED(pair.all_reduce({cast(a, DType::i32), cast(b, DType::i32)}, ReduceOp::mean),
                  "floating");
  EXPECT_REJECTED(world.subgroup({1, 1}), "twice");
  EXPECT_REJECTED(Group({worker(0), worker(0)}), "twice");
  EXPECT_FAILS(timeout, pair.receive(b, 0), "rank 0 did not send");
  pair.send(a + 2, 1);
  EXPECT_REJECTED(pair.receive(worker(0).zeros({4}), 0), "rank 0 sent f32[3]", "rank 1");
  EXPECT_THAT(floats(pair.receive(b, 0)), testing::Each(2));
}

}  // namespace
}  // namespace troupe::test
