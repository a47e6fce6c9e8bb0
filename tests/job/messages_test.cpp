// How many control messages a collective across processes takes.
#include <barrier>
#include <thread>

#include "bench/memory_bootstrap.hpp"
#include "support/fixture.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

// The messages that all processes send for the function that `prepare` returns.
template <class Prepare>
std::int64_t messages_for(int processes, const Prepare& prepare, const Options& options = {}) {
  const auto queues = std::make_shared<bench::MessageQueues>(processes);
  std::vector<std::int64_t> counts;
  std::barrier all(processes, [&]() noexcept { counts.push_back(queues->sent); });
  {
    std::vector<std::jthread> threads;
    threads.reserve(processes);
    for (int process = 0; process < processes; ++process) {
      threads.emplace_back([&, process, own = options]() mutable {
        own.backend = Backend::host;
        own.bootstrap = std::make_shared<bench::MemoryBootstrap>(queues, process);
        own.peer_timeout = patience;
        const Runtime runtime(own);
        const auto send = prepare(runtime);
        all.arrive_and_wait();
        send();
        runtime.synchronize();
        all.arrive_and_wait();
      });
    }
  }
  return counts.at(1) - counts.at(0);
}

// With no elements there is no data, which the host back end would send as messages too.
auto empty_all_reduce(const Runtime& runtime) {
  return [world = runtime.world(), empty = runtime.worker(0).zeros({0})] {
    world.all_reduce({empty});
  };
}

TEST(Jobs, SendFourControlMessagesForEachProcessHoweverManyThereAre) {
  for (const int processes : {2, 8, 64}) {
    EXPECT_EQ(messages_for(processes, empty_all_reduce), 4 * (processes - 1));
  }
}

TEST(Jobs, SendNoMoreForARunHoweverManyCollectivesItHolds) {
  const auto three_runs = [](const Runtime& runtime) {
    const auto all_reduce = empty_all_reduce(runtime);
    return [program = record([&] {
              for (int i = 0; i < 10; ++i) all_reduce();
            })] {
      for (int run = 0; run < 3; ++run) program.run();
    };
  };
  for (const bool in_graphs : {true, false}) {
    for (const int processes : {2, 8, 64}) {
      // The run that captures has two more, to confirm that.
      EXPECT_EQ(messages_for(processes, three_runs, {.collectives_in_graphs = in_graphs}),
                ((3 * 4) + (in_graphs ? 2 : 0)) * (processes - 1));
    }
  }
}

TEST(Jobs, LaunchARunsCollectivesFromItsGraphsOnceAllHaveCapturedThem) {
  std::atomic<int> exchanges = 0;
  const auto count = [&](int /*worker*/, DeviceCall call) {
    if (call == DeviceCall::collective) ++exchanges;
    return Fault::none;
  };
  const auto rotate = [](const Runtime& runtime) {
    return [&runtime] {
      const std::array x{runtime.worker(0).zeros({2}), runtime.worker(0).zeros({2})};
      const Program program = record({x[0]}, [&] { runtime.world().all_reduce({fill_(x[0], 1)}); });
      for (int run = 0; run < 10; ++run) program.run({x.at(runtime.process() * run % 2)});
      EXPECT_THAT(floats(x[0]), testing::Each(2));
    };
  };
  messages_for(2, rotate, {.inject_fault = count});
  // For each of process 1's two addresses, both processes capture it once.
  EXPECT_EQ(exchanges, 2 * 2);
}

TEST(Jobs, SendACollectiveOnTheResultOfOneThatHasNotFinished) {
  messages_for(2, [](const Runtime& runtime) {
    return [&runtime] {
      const Worker own = runtime.worker(0);
      const Tensors x = filled(runtime.world(), 1);
      const Hold hold(own);
      hold.block(own, {.writes = x});
      // A user's function has a verdict of its own, which this replaces.
      fill_(x[0], 1);
      for (int i = 0; i < 3; ++i) runtime.world().all_reduce(x);
      own.memory();
      EXPECT_FALSE(when_ready(x).ready());
      hold.release();
      EXPECT_THAT(floats(x[0]), testing::Each(8));
    };
  });
}

}  // namespace
}  // namespace troupe::test
