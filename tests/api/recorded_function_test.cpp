// Functions that record themselves.
#include <thread>

#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(RecordedFunctions);

TEST_P(RecordedFunctions, RecordOnceForEachFormAndLeaveEarlierResultsAlone) {
  int calls = 0;
  const Tensor offset = worker().zeros({});
  const RecordedFunction function([&](const Tensors& x) {
    ++calls;
    return Tensors{(x[0] * x[1]) + offset, x[0]};
  });
  const Tensor a = vector_on(worker(), {1, 2, 3, 4});
  const Tensors first = function({slice(a, 0, 0, 2), slice(a, 0, 2, 4)});
  fill_(offset, 10);
  const Tensors second = function({slice(a, 0, 2, 4), slice(a, 0, 2, 4)});
  EXPECT_EQ(calls, 1);
  EXPECT_THAT(floats(function({slice(a, 0, 0, 4, 2), slice(a, 0, 0, 2)})[0]), ElementsAre(11, 16));
  EXPECT_THAT(floats(function({a, a})[0]), ElementsAre(11, 14, 19, 26));
  EXPECT_EQ(calls, 3);
  fill_(a, 0);
  EXPECT_THAT(floats(first[0]), ElementsAre(3, 8));
  EXPECT_THAT(floats(first[1]), ElementsAre(1, 2));
  EXPECT_THAT(floats(second[0]), ElementsAre(19, 26));
}

TEST_P(RecordedFunctions, SimplyRunInsideARecordingOrATracedCallAndMayHoldOne) {
  const RecordedFunction cube([](const Tensors& x) { return Tensors{x[0] * x[0] * x[0]}; });
  const RecordedFunction slope([&](const Tensors& x) {
    return value_and_grad([&](const Tensors& own) { return cube(own)[0]; }, x).gradients;
  });
  const Tensor a = vector_on(worker(), {1, 2});
  EXPECT_THAT(floats(cube({a})[0]), ElementsAre(1, 8));
  EXPECT_THAT(floats(slope({a})[0]), ElementsAre(3, 12));
  EXPECT_THAT(floats(slope({a + 2})[0]), ElementsAre(27, 48));
  const Program program = record([&] { copy_(a, cube({a})[0]); });
  program.run();
  program.run();
  EXPECT_THAT(floats(a), ElementsAre(1, 512));
}

TEST_P(RecordedFunctions, WriteTheirArgumentsDrawAnewAndOutliveAMistake) {
  const RecordedFunction function([](const Tensors& x) {
    add_(x[0], x[1]);
    return Tensors{x[0].worker().random({2}, Normal{})};
  });
  const Tensor a = worker().zeros({2}), b = worker().zeros({2}), one = worker().full({2}, 1);
  EXPECT_REJECTED(function({a, worker().zeros({3})}), "add_");
  EXPECT_NE(floats(function({a, one})[0]), floats(function({b, one})[0]));
  function({a, one});
  EXPECT_THAT(floats(concatenate({a, b})), ElementsAre(2, 2, 1, 1));
}

TEST_P(RecordedFunctions, ServeManyThreads) {
  const RecordedFunction twice([](const Tensors& x) { return Tensors{x[0] + x[0]}; });
  const Worker own = worker();
  std::vector<std::jthread> threads;
  for (const int thread : {0, 1, 2, 3}) {
    threads.emplace_back([&, thread] {
      for (int i = 0; i < 30; ++i)
        EXPECT_THAT(floats(twice({own.full({1 + (i % 3)}, thread + i)})[0]),
                    testing::Each(2 * (thread + i)));
    });
  }
}

}  // namespace
}  // namespace troupe::test
