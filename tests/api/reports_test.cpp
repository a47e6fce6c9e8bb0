// Each failure is an `Error`, and reaches the party that it concerns once.
#include "support/fixture.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Reports);

TEST_P(Reports, AFailureThatAnotherWorkersFutureThrowsIsNotReportedAsUnobserved) {
  for (const bool peer_access : {true, false}) {
    start({.workers = 2, .peer_access = peer_access});
    for (int round = 0; round < 100; ++round) {
      Tensor failed = worker(0).zeros({2});
      round % 2 == 0
          ? spoil(failed)
          : static_cast<void>(failed = gather_rows(failed, vector_on<int>(worker(0), {7})));
      EXPECT_THROW(failed.to(worker(1)).download().get(), Error);
    }
    worker(1).synchronize();
    // No `get` on this worker has thrown them.
    EXPECT_THROW(worker(0).synchronize(), Error);
    stop();
    EXPECT_THAT(unobserved(), testing::IsEmpty());
  }
}

TEST_P(Reports, ADownloadThatTheHostCannotHoldIsAnError) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer ends the process instead";
#endif
  const Tensor huge = broadcast_to(worker().zeros({1}), {std::int64_t{1} << 50});
  EXPECT_FAILS(out_of_memory, huge.download(), "download", "no room");
  EXPECT_FAILS(out_of_memory, huge.download<float>(), "download", "no room");
  EXPECT_FAILS(out_of_memory, HostArray(huge.shape(), DType::f32), "no room");
}

TEST_P(Reports, ManyFailuresThatAreSeenLaterAreNotReportedMeanwhile) {
  std::vector<Future<HostArray>> futures;
  for (int i = 0; i < 100; ++i) {
    const Tensor failed = worker().zeros({2});
    spoil(failed);
    futures.push_back(failed.download());
  }
  futures.back().wait_for(patience);
  for (const Future<HostArray>& future : futures) EXPECT_FAILS(user_function, future.get(), "boom");
  runtime().synchronize();
}

TEST_P(Reports, AStageThatCallsItsOwnPipelineFailsItsMicroBatch) {
  std::optional<Pipeline> pipeline;
  const auto stage = [&](MicroBatch& batch) {
    if (batch.index == 0) pipeline->take_report();
    return batch.inputs;
  };
  pipeline.emplace(std::vector<Stage>{{worker(), stage}});
  EXPECT_FAILS(wrong_thread, pipeline->submit({worker().zeros({1})}).get(), "its own pipeline");
  EXPECT_EQ(pipeline->submit({worker().zeros({1})}).get().size(), 1);
}

TEST_P(Reports, APromiseMayBeKeptAfterItsRuntimeHasEnded) {
  Promise<int> kept(worker());
  std::optional<Promise<int>> dropped(worker());
  const Future<int> value = kept.future(), nothing = dropped->future();
  stop();
  EXPECT_FALSE(value.ready());
  kept.set_value(3);
  dropped.reset();
  EXPECT_EQ(value.get(), 3);
  EXPECT_FAILS(cancelled, nothing.get(), "dropped");
}

}  // namespace
}  // namespace troupe::test
