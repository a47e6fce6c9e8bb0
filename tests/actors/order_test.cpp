// Order between threads, and hazards between streams and workers.
#include <future>
#include <thread>

#include "support/fixture.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Order);

template <class Action>
auto on_stream(const Worker& worker, int stream, const Action& action) {
  const StreamGuard guard(worker.stream(stream));
  return action();
}

TEST_P(Order, ACallThatHappensBeforeAnotherThreadsRunsFirst) {
  const Tensor x = worker().full({1}, 1, DType::i64);
  std::mutex turn;
  std::uint64_t expected = 1;
  const auto play = [&](std::int64_t mine) {
    for (int i = 0; i < 500; ++i) {
      const std::lock_guard lock(turn);
      axpby(3, x, mine, 1, into(x));
      expected = (3 * expected) + mine;
    }
  };
  {
    const std::array players{std::jthread(play, 1), std::jthread(play, 2), std::jthread(play, 5)};
  }
  EXPECT_EQ(x.item<std::int64_t>().get(), static_cast<std::int64_t>(expected));
}

TEST_P(Order, AReadWaitsForAWriteOnAnotherStream) {
  runtime().reserve_streams(1);
  const Tensor x = worker().zeros({4});
  for (int round = 1; round <= 2; ++round) {
    delay(worker(), {});
    add_(x, 1);
    EXPECT_THAT(on_stream(worker(), 1, [&] { return floats(x); }), testing::Each(round));
  }
}

TEST_P(Order, AWriteWaitsForAReadOnAnotherStream) {
  runtime().reserve_streams(1);
  for (int round = 0; round < 2; ++round) {
    const Tensor x = worker().full({4}, 1);
    delay(worker(), {});
    const Tensor before = clone(x);
    on_stream(worker(), 1, [&] { return fill_(x, 2); });
    EXPECT_THAT(floats(before), testing::Each(1));
  }
}

TEST_P(Order, AWriteWaitsForAWriteOnAnotherStream) {
  runtime().reserve_streams(1);
  for (int round = 0; round < 2; ++round) {
    const Tensor x = worker().zeros({4});
    delay(worker(), {});
    fill_(x, 1);
    on_stream(worker(), 1, [&] { return fill_(slice(x, 0, 1, 3), 2); });
    EXPECT_THAT(floats(x), ElementsAre(1, 2, 2, 1));
  }
}

TEST_P(Order, StreamsOverlapOnDifferentPartsOfOneBuffer) {
  runtime().reserve_streams(1);
  rehearsed(worker(), [&](const Hold& hold) {
    const Tensor x = worker().zeros({8});
    const Tensor left = slice(x, 0, 0, 4);
    const Tensor right = slice(x, 0, 4, 8);
    hold.block(worker(), {.writes = {left}});
    const auto free = on_stream(worker(), 1, [&] { return add_(right, 1).download<float>(); });
    const auto held = on_stream(worker(), 1, [&] { return x.download<float>(); });
    ASSERT_TRUE(free.wait_for(patience));
    EXPECT_TRUE(hold.released() || !held.wait_for(20ms));
    hold.release();
    EXPECT_THAT(held.get(), ElementsAre(0, 0, 0, 0, 1, 1, 1, 1));
  });
}

TEST_P(Order, ReadersDoNotWaitForEachOther) {
  runtime().reserve_streams(1);
  rehearsed(worker(), [&](const Hold& hold) {
    const Tensor x = worker().full({4}, 3);
    hold.block(worker(), {.reads = {x}});
    EXPECT_TRUE(on_stream(worker(), 1, [&] { return x.download<float>(); }).wait_for(patience));
  });
}

TEST_P(Order, ACopyWaitsForItsSourceAndHoldsBackTheNextWrite) {
  for (const bool peer_access : {true, false}) {
    start({.workers = 2, .simulated_gpus = 2, .peer_access = peer_access});
    for (int round = 0; round < 2; ++round) {
      const Tensor x = worker(0).zeros({4});
      delay(worker(0), {}, 10ms);
      add_(x, 1);
      EXPECT_THAT(floats(x.to(worker(1))), testing::Each(1));

      delay(worker(1), {});
      const Tensor copy = x.to(worker(1));
      fill_(x, 7);
      EXPECT_THAT(floats(copy), testing::Each(1));
    }
  }
}

TEST_P(Order, CrossingCopiesAndCollectivesFromManyThreadsDoNotDeadlock) {
  start({.workers = 4, .simulated_gpus = 2, .limits = {.inbox_commands = 2, .flight_commands = 2}});
  const auto cross = [&](int first) {
    const Worker a = worker(first);
    const Worker b = worker((first + 1) % 4);
    const Worker c = worker((first + 2) % 4);
    Tensor x = a.full({3}, 1);
    for (int i = 0; i < 15; ++i) {
      all_reduce({x.to(c), x, x.to(b)});
      barrier({c, a});
      x = x.to(b).to(a);
    }
    return floats(x);
  };
  std::vector<std::future<std::vector<float>>> results;
  results.reserve(4);
  for (int first = 0; first < 4; ++first)
    results.push_back(std::async(std::launch::async, cross, first));
  for (auto& result : results) EXPECT_THAT(result.get(), testing::Each(14348907));  // 3^15
}

}  // namespace
}  // namespace troupe::test
