// How a failure flows, and where it stops.
#include <future>

#include "support/fixture.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Errors);

Tensor bad_gather(const Worker& worker) {
  return gather_rows(worker.full({3, 2}, 1), vector_on<std::int32_t>(worker, {0, 7}));
}

TEST_P(Errors, FlowToDependantsOnOtherWorkersUnderTheOriginalName) {
  const Tensor x = worker(0).zeros({2, 2});
  const Tensor unrelated = worker(0).full({2}, 5);
  spoil(x);
  const auto result = sum(relu(x).to(worker(1))).item<float>();
  EXPECT_FAILS(user_function, result.get(), "spoil on worker 0", "boom");
  EXPECT_FAILS(user_function, result.get(), "boom");
  EXPECT_THAT(floats(add(unrelated, 1).to(worker(1))), ElementsAre(6, 6));
}

TEST_P(Errors, MarkOnlyTheBytesThatWouldHaveBeenWritten) {
  const Tensor x = worker().full({4}, 1);
  spoil(slice(x, 0, 2, 4));
  EXPECT_THAT(floats(slice(x, 0, 0, 2)), ElementsAre(1, 1));
  EXPECT_FAILS(user_function, floats(x), "boom");
}

TEST_P(Errors, ASkippedUpdateLeavesTheModelIntact) {
  const Tensor weights = vector_on(worker(), {1, 2});
  const Tensor velocity = worker().zeros({2});
  const Tensor gradient = worker().full({2}, 1);
  spoil(gradient);
  sgd_(weights, velocity, gradient, 1);
  EXPECT_FAILS(user_function, floats(weights), "boom");

  const ClearedError cleared = weights.clear_error().get();
  EXPECT_THAT(cleared.error.value_or(Error(ErrorCode::device, "none")).what(), HasSubstr("boom"));
  EXPECT_TRUE(cleared.intact);
  EXPECT_THAT(floats(weights), ElementsAre(1, 2));
  EXPECT_FALSE(weights.clear_error().get().error.has_value());
  EXPECT_FALSE(gradient.clear_error().get().intact) << "its function did run";
}

TEST_P(Errors, OverwritingClearsAMarkButUpdatingDoesNot) {
  for (const Tensor& x : {worker().zeros({2, 3}), fill_(worker().empty_padded({2, 3}), 0)}) {
    spoil(select(x, 0, 1));
    EXPECT_FAILS(user_function, floats(add_(x, 1)), "boom");
    EXPECT_THAT(floats(fill_(x, 4)), testing::Each(4));
  }
}

TEST_P(Errors, ABadIndexReachesDependantsThatWereAlreadyLaunched) {
  rehearsed(worker(), [&](const Hold& hold) {
    const Tensor total = worker(1).zeros({});
    hold.block(worker(0));
    add_(total, sum(bad_gather(worker(0))).to(worker(1)));
    const auto result = total.item<float>();
    worker(1).memory();  // Everything is launched, and the gather has not run.
    const bool launched_first = !hold.released();
    hold.release();
    EXPECT_FAILS(bad_index, result.get(), "gather_rows on worker 0", "index 7", "[0, 3)");
    const bool intact = total.clear_error().get().intact;
    EXPECT_TRUE(!launched_first || !intact);
  });
}

TEST_P(Errors, GoodIndicesLeaveNoDoubtBehind) {
  const Tensor table = worker().full({3, 2}, 1);
  const Tensor rows = vector_on<std::int64_t>(worker(), {0, 2});
  const Tensor total = worker().zeros({2, 2});
  for (int i = 0; i < 3000; ++i) add_(total, gather_rows(table, rows));
  EXPECT_THAT(floats(total), testing::Each(3000));
  EXPECT_NO_THROW(runtime().synchronize());
}

TEST_P(Errors, SynchronizeReportsAFailureOnce) {
  bad_gather(worker(1));
  EXPECT_NO_THROW(worker(0).synchronize());
  EXPECT_FAILS(bad_index, runtime().synchronize(), "gather_rows");
  EXPECT_NO_THROW(runtime().synchronize());

  EXPECT_FAILS(bad_index, floats(bad_gather(worker(1))), "gather_rows");
  EXPECT_NO_THROW(runtime().synchronize()) << "get() has reported it";
}

TEST_P(Errors, AStreamReportsOnlyItsOwnFailures) {
  runtime().reserve_streams(1);
  spoil(worker().zeros({1}));
  EXPECT_NO_THROW(worker().stream(1).synchronize());
  EXPECT_FAILS(user_function, worker().stream(0).synchronize(), "boom");
}

TEST_P(Errors, AFailureThatNobodyObservesGoesToTheHandlerOnce) {
  relu(bad_gather(worker(0))).to(worker(1)).download<float>();
  stop();
  EXPECT_THAT(unobserved(), ElementsAre(HasSubstr("gather_rows")));
}

TEST_P(Errors, ManyFailuresAreAllReported) {
  for (int i = 0; i < 100; ++i) spoil(worker().zeros({1}));
  EXPECT_FAILS(user_function, worker().synchronize(), "boom");
  stop();
  EXPECT_EQ(unobserved().size(), 99);
}

TEST_P(Errors, AMarkedMemberFailsEveryMemberOfItsCollectiveAndChangesNone) {
  start({.workers = 4, .simulated_gpus = 2});
  const Tensors members = filled(runtime().world(), 1);
  spoil(members[3]);
  all_reduce(members);
  for (const Tensor& member : members) {
    EXPECT_FAILS(user_function, floats(member), "spoil on worker 3");
    member.clear_error().get();
    EXPECT_THAT(floats(member), ElementsAre(1, 1));
  }
  all_reduce(members);
  EXPECT_THAT(floats(members[0]), ElementsAre(4, 4));
}

TEST_P(Errors, ABadIndexFailsEveryMemberOfACollective) {
  start({.workers = 3, .simulated_gpus = 2});
  for (int round = 0; round < 20; ++round) {
    delay(worker(1), {}, std::chrono::microseconds(50 * round));
    const std::vector members{worker(0).zeros({2, 2}), bad_gather(worker(1)),
                              worker(2).zeros({2, 2})};
    all_reduce(members);
    for (const Tensor& member : members) EXPECT_FAILS(bad_index, floats(member), "gather_rows");
  }
}

TEST_P(Errors, RunningOutOfMemoryFailsThatOpAlone) {
  const Tensor small = worker().full({2}, 1);
  const Tensor huge = worker().zeros({std::int64_t{1} << 42});
  EXPECT_FAILS(out_of_memory, floats(slice(huge, 0, 0, 1)), "full on worker 0",
               "17592186044416 bytes");
  EXPECT_FALSE(huge.clear_error().get().intact);
  EXPECT_THAT(floats(add(small, 1)), ElementsAre(2, 2));
}

TEST_P(Errors, CallbacksRunOffTheWorkerAndMaySendAndWait) {
  const Tensor x = worker().full({1}, 2);
  std::promise<float> seen;
  x.item<float>().then([](const Future<float>&) { throw std::runtime_error("careless"); });
  x.item<float>().then(
      [&](const Future<float>& value) { seen.set_value(mul(x, value.get()).item<float>().get()); });
  EXPECT_EQ(seen.get_future().get(), 4);
  stop();
  EXPECT_THAT(unobserved(), ElementsAre("callback: careless"));
}

TEST_P(Errors, AFailedCopyThroughTheHostChangesNoPieceOfItsDestination) {
  start({.workers = 2, .peer_access = false});
  const std::int64_t count = 5 << 20;
  const Tensor from = worker(0).full({count}, 1);
  const Tensor to = worker(1).zeros({count});
  spoil(select(from, 0, count - 1));
  EXPECT_FAILS(user_function, floats(select(copy_(to, from), 0, 0)), "boom");
  EXPECT_TRUE(to.clear_error().get().intact);
  EXPECT_EQ(max(to).item<float>().get(), 0);
  EXPECT_FAILS(user_function, worker(0).synchronize(), "boom");
}

TEST_P(Errors, ClearingOneColumnLeavesAnothersMark) {
  const Tensor x = worker().zeros({4, 4});
  spoil(select(x, 1, 1));
  select(x, 1, 0).clear_error().get();
  EXPECT_FAILS(user_function, floats(select(select(x, 1, 1), 0, 0)), "boom");
  select(x, 1, 1).clear_error().get();
  EXPECT_NO_THROW(floats(x));
}

TEST_P(Errors, SynchronizeHandsTheFailuresThatItDoesNotThrowToTheHandler) {
  const std::array kept{worker(0).zeros({1}), worker(0).zeros({1}), worker(1).zeros({1})};
  for (const Tensor& tensor : kept) spoil(tensor);
  EXPECT_FAILS(user_function, runtime().synchronize(), "worker 0");
  std::promise<void> delivered;
  worker().zeros({1}).item<float>().then([&](const auto&) { delivered.set_value(); });
  delivered.get_future().wait();
  EXPECT_THAT(unobserved(), ElementsAre(HasSubstr("worker 0"), HasSubstr("worker 1")));
}

TEST_P(Errors, SynchronizeDoesNotRepeatWhatGetThrewWhileTheStreamWasBusy) {
  const Tensor x = worker().zeros({1});
  delay(worker(), {});
  spoil(x);
  EXPECT_FAILS(user_function, floats(x), "boom");
  EXPECT_NO_THROW(worker().synchronize());
}

}  // namespace
}  // namespace troupe::test
