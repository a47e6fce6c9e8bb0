// Recorded programs that are used in ways their recording could not foresee.
#include <set>

#include "support/fixture.hpp"

namespace troupe::test {
namespace {

using testing::Each;

TROUPE_BACKEND_SUITE(SafePrograms);

TEST_P(SafePrograms, NeverDrawAValueTwiceFromOneGenerator) {
  const auto draws = [&](Generator generator) {
    const Tensor x = worker().zeros({8}, DType::f64);
    const auto draw = [&] { random_(x, Uniform{}, &generator); };
    const std::array programs{record(draw), record(draw)};
    std::vector<double> all;
    for (int turn = 0; turn < 9; ++turn) {
      turn % 3 == 2 ? draw() : programs.at(turn % 3).run();
      std::ranges::copy(x.download<double>().get(), std::back_inserter(all));
    }
    return all;
  };
  const std::vector<double> values = draws({.seed = 3, .offset = 40});
  EXPECT_EQ(std::set(values.begin(), values.end()).size(), 72);
  EXPECT_EQ(draws({.seed = 3, .offset = 40}), values);
}

TEST_P(SafePrograms, ArgumentsKeepTheirTensors) {
  const Tensor a = worker().empty({1}), b = worker().empty({1}), out = worker().empty({1});
  const Program program = record({a, b}, [&] { sub(a, b, into(out)); });
  std::vector<Value> arguments;
  arguments.reserve(2);
  for (int i = 0; i < 2; ++i)
    arguments.emplace_back(slice(vector_on(worker(), {5, 2}), 0, i, i + 1));
  program.run(arguments);
  EXPECT_THAT(floats(out), ElementsAre(3));
}

TEST_P(SafePrograms, AResultHasNoValueBeforeTheFirstRun) {
  const Tensor x = worker().full({2}, 1);
  Tensor y, pinned;
  const Program program = record(
      [&] {
        y = x + 1;
        pinned = copy_(worker().empty_pinned({2}), y);
      },
      {.name = "plus one"});
  runtime().synchronize();
  EXPECT_REJECTED(floats(y), "plus one", "before it has run");
  EXPECT_REJECTED(floats(y * 2), "before it has run");
  const std::span address = pinned.host_data<float>().get();
  program.run();
  EXPECT_THAT(floats(y), Each(2));
  runtime().synchronize();
  EXPECT_THAT(address, Each(2));
}

TEST_P(SafePrograms, AnArenaThatCannotGrowStillServesSmallerPrograms) {
  start({.workers = 1, .limits = {.memory_bytes = 8 * mebibyte}});
  const Arena arena;
  const Tensor out = worker().zeros({});
  const auto make = [&](std::int64_t count) {
    return record([&] { sum(worker().full({count}, 1), into(out)); }, {.arena = arena});
  };
  const Program small = make(1000);
  small.run();
  const Program large = make(4 * mebibyte), medium = make(100'000);
  for (int round = 0; round < 2; ++round) {
    large.run();
    const Future<float> failed = out.item<float>();
    small.run();
    EXPECT_THAT(floats(out), ElementsAre(1000));
    EXPECT_FAILS(out_of_memory, failed.get(), "program");
    medium.run();
    EXPECT_THAT(floats(out), ElementsAre(100'000));
  }
}

TEST_P(SafePrograms, AFillGoesOnlyIfNothingCanSeeIt) {
  const Tensor x = worker().full({4}, 9), source = worker().full({4}, 2), seen = worker().empty({});
  const auto result = [&](const std::function<void()>& then) {
    fill_(x, 9);
    record([&] {
      fill_(x, 1);
      then();
    }).run();
    return floats(x);
  };
  EXPECT_THAT(result([&] { copy_(x, source); }), Each(2));
  EXPECT_THAT(result([&] { add_(x, source); }), Each(3));
  EXPECT_THAT(result([&] { fill_(slice(x, 0, 1, 4), 2); }), ElementsAre(1, 2, 2, 2));
  EXPECT_THAT(result([&] { fill_(slice(x, 0, 0, 4, 3), 2); }), ElementsAre(2, 1, 1, 2));
  EXPECT_THAT(result([&] { copy_(x, source * sum(x, into(seen))); }), Each(8));
}

}  // namespace
}  // namespace troupe::test
