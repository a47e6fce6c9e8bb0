// Recorded programs: their arguments, results, random numbers, failures and memory.
#include <atomic>
#include <thread>

#include "support/array.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

using testing::Each;

// Too large to be copied, so a graph holds its address.
constexpr std::int64_t large = 300'000;

TROUPE_BACKEND_SUITE(Programs);

TEST_P(Programs, RecordingRunsNothingAndEveryRunWritesTheResults) {
  const Tensor x = vector_on(worker(), {1, 2});
  Tensor total;
  const Program program = record([&] { total = sum(mul_(x, 2) + 1); });
  EXPECT_THAT(floats(x), ElementsAre(1, 2));
  program.run();
  const Future<float> first = total.item<float>();
  add_(x, 1);
  program.run();
  EXPECT_EQ(first.get(), 8);
  EXPECT_EQ(total.item<float>().get(), 18);
}

TEST_P(Programs, ArgumentsAreTakenAtEachCallEvenWithManyRunsInFlight) {
  const Tensor table = worker().arange(0, 400, 1, DType::f32);
  const Tensor rows = worker().arange(0, 400);
  const Tensor pair = slice(rows, 0, 0, 2);
  const Tensor scale = worker().full({}, -1);
  const Tensor out = worker().zeros({2});
  const Program program = record({pair, scale, out}, [&] {
    mul(softmax(gather_rows(table, pair) * 0) + gather_rows(table, pair), scale, into(out));
  });
  const Tensor all = worker().zeros({3, 2});
  std::vector<Future<std::vector<float>>> results;
  delay(worker(), {});
  for (int i = 0; i < 300; ++i) {
    const Tensor target = select(all, 0, i % 3);
    program.run({slice(rows, 0, i, i + 2), i, target});
    results.push_back(target.download<float>());
  }
  for (int i = 0; i < 300; ++i)
    ASSERT_THAT(results[i].get(), ElementsAre((i + 0.5) * i, (i + 1.5) * i));
  EXPECT_THAT(floats(out), Each(0));
  program.run();
  EXPECT_THAT(floats(out), ElementsAre(-0.5, -1.5));
}

TEST_P(Programs, ViewsOfAParameterFollowItToAnyNumberOfAddresses) {
  const Tensor weights = worker().zeros({large});
  const Tensor x = worker().full({1, 4}, 1);
  Tensor y;
  const Program program = record({weights}, [&] {
    y = softmax(matmul(x, reshape(slice(weights, 0, 8, 16), {4, 2}))) + sum(weights);
  });
  const Tensor stack =
      cast(unsqueeze(worker().arange(0, 20), 1), DType::f32) + worker().zeros({large});
  std::vector<Future<std::vector<float>>> results;
  for (int i = 0; i < 40; ++i) {
    program.run({select(stack, 0, i % 20)});
    results.push_back(y.download<float>());
  }
  for (int i = 0; i < 40; ++i) ASSERT_THAT(results[i].get(), Each((i % 20 * large) + 0.5));
}

TEST_P(Programs, AResultCanBeTheNextRunsArgument) {
  for (const std::int64_t size : {std::int64_t{4}, large}) {
    const Tensor x = worker().full({size}, 1);
    const Tensor next = worker().zeros({size});
    const Program program = record({x}, [&] {
      fill_(next, 10);
      add_(next, max(x));
    });
    program.run();
    program.run({next});
    EXPECT_THAT(floats(next), Each(21));
  }
}

TEST_P(Programs, RandomOpsDrawWhatEagerCallsWould) {
  Generator own{.seed = 4};
  std::vector<Tensor> drawn;
  const auto draw = [&] {
    drawn = {worker().random({50}, Normal{}), dropout(worker().full({50}, 1), 0.5, &own).y,
             worker(1).random({50}, Uniform{}), worker().random({50}, Uniform{})};
  };
  std::vector<std::vector<float>> expected;
  runtime().seed(3);
  for (int run = 0; run < 3; ++run) {
    draw();
    for (const Tensor& tensor : drawn) expected.push_back(floats(tensor));
  }
  const Generator after = worker().generator();

  runtime().seed(3);
  own = {.seed = 4};
  const Program program = record(draw);
  std::vector<Future<std::vector<float>>> results;
  for (int run = 0; run < 3; ++run) {
    program.run();
    for (const Tensor& tensor : drawn) results.push_back(tensor.download<float>());
  }
  for (std::size_t i = 0; i < results.size(); ++i) EXPECT_EQ(results[i].get(), expected[i]) << i;
  EXPECT_NE(expected[1], expected[5]);
  EXPECT_EQ(worker().generator(), after);
}

TEST_P(Programs, ABadIndexFailsItsOwnRunAlone) {
  const Tensor table = vector_on(worker(), {10, 20});
  const Tensor indices = vector_on<int>(worker(), {0, 5, 1});
  const Tensor index = slice(indices, 0, 0, 1);
  Tensor y;
  const Program program = record({index}, [&] {
    const Tensor counts = scatter_add_rows_(worker().zeros({2}), index, worker().full({1}, 1));
    const Tensor row = (gather_rows(table, index) + sum(counts)).to(worker(1));
    y = concatenate({unsqueeze(row, 0), unsqueeze(row, 0)}, 1);
    y = y * max(y) / max(y);
  });
  delay(worker(), {});
  std::vector<Future<std::vector<float>>> results;
  for (int i = 0; i < 3; ++i) {
    program.run({slice(indices, 0, i, i + 1)});
    results.push_back(y.download<float>());
  }
  EXPECT_THAT(results[0].get(), Each(11));
  EXPECT_FAILS(bad_index, results[1].get(), "scatter_add_rows_ on worker 0", "index 5");
  EXPECT_THAT(results[2].get(), Each(21));
}

TEST_P(Programs, AFailedArgumentLeavesTheModelIntact) {
  const Tensor model = worker().full({4}, 5);
  const Tensor twin = worker(1).full({4}, 5);
  const Tensor x = worker().full({4}, 1);
  const Program program = record({x}, [&] {
    const std::vector gradients{x * 2, worker(1).full({4}, 1)};
    all_reduce(gradients);
    sub_(model, gradients[0]);
    sub_(twin, gradients[1]);
  });
  const Tensor bad = clone(x);
  spoil(bad);
  program.run({bad});
  for (const Tensor& replica : {model, twin}) {
    EXPECT_FAILS(user_function, floats(replica), "boom");
    EXPECT_TRUE(replica.clear_error().get().intact);
  }
  program.run();
  EXPECT_THAT(floats(model), Each(2));
  EXPECT_THAT(floats(twin), Each(2));
}

TEST_P(Programs, AUsersFunctionRunsEveryTimeUnlessItIsCapturable) {
  for (const bool capturable : {false, true}) {
    const Tensor x = worker().full({1}, 0);
    const Tensor cell = worker().empty_pinned({1});
    int calls = 0;
    Tensor y;
    const Program program = record({x}, [&] {
      copy_(cell, x);
      worker().launch({.name = "halve", .writes = {cell}, .capturable = capturable},
                      [&calls, cell](LaunchContext& context) {
                        ++calls;
                        context.enqueue([value = context.write<float>(cell)] {
                          if (*value < 0) throw std::runtime_error("negative");
                          *value /= 2;
                        });
                      });
      y = cell + 1;
    });
    std::vector<Future<float>> results;
    for (const int value : {4, -1, 8}) {
      program.run({value});
      results.push_back(y.item<float>());
    }
    EXPECT_EQ(results[0].get(), 3);
    EXPECT_FAILS(user_function, results[1].get(), "halve on worker 0", "negative");
    EXPECT_EQ(results[2].get(), 5);
    EXPECT_EQ(calls, capturable ? 1 : 3);
  }
}

TEST_P(Programs, ARunWaitsForTheLastRunsReadersOnOtherWorkers) {
  const Tensor step = worker().zeros({});
  const Tensor total = worker(1).zeros({64});
  const Program program = record({step}, [&] {
    delay(worker(1), {}, 2ms);
    add_(total, (worker().full({64}, 1) * step).to(worker(1)));
  });
  for (int i = 1; i <= 10; ++i) program.run({i});
  EXPECT_THAT(floats(total), Each(55));
}

TEST_P(Programs, ShareAnArenaThatGrowsToTheLargest) {
  runtime().reserve_streams(1);
  const Arena arena;
  std::vector<Tensor> totals;
  std::vector<Program> programs;
  for (const std::int64_t size : {1024, 4096, 2048}) {
    const Tensor& total = totals.emplace_back(worker().zeros({}));
    programs.push_back(record(
        [&] {
          const Tensor ones = worker().full({size}, size);
          delay(worker(), {.reads = {ones}}, 1ms);
          max(ones, into(total));
        },
        {.arena = arena}));
    programs.back().run();
  }
  EXPECT_EQ(arena.bytes(), 4096 * sizeof(float));
  for (int i = 0; i < 12; ++i) {
    const StreamGuard guard(worker().stream(i % 2));
    programs[i % 3].run();
  }
  EXPECT_THAT(floats(concatenate(
                  {unsqueeze(totals[0], 0), unsqueeze(totals[1], 0), unsqueeze(totals[2], 0)})),
              ElementsAre(1024, 4096, 2048));
}

TEST_P(Programs, RecordingLeavesOtherThreadsAloneAndAnyThreadMayRun) {
  const Tensor count = worker().zeros({3});
  const Program program = record([&] {
    add_(count, max(count * 0) + 1);
    std::thread([&] { EXPECT_THAT(floats(add_(count, 100)), Each(100)); }).join();
  });
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int run = 0; run < 50; ++run) program.run();
    });
  }
  threads.clear();
  EXPECT_THAT(floats(count), Each(300));
}

TEST_P(Programs, WhatCannotBeRecordedThrowsAndEndsTheRecording) {
  const Tensor x = worker().full({1}, 1);
  const Future<float> earlier = x.item<float>();
  const Program inner = record([&] { add_(x, 1); });
  const std::vector<std::function<void()>> actions{[&] { x.download<float>(); },
                                                   [&] { earlier.get(); },
                                                   [&] { runtime().synchronize(); },
                                                   [&] { vector_on(worker(), {1}); },
                                                   [&] { worker().stream().record(); },
                                                   [&] { barrier(runtime().workers()); },
                                                   [&] { runtime().seed(1); },
                                                   [&] { inner.run(); },
                                                   [&] { record([] {}); }};
  for (const auto& action : actions) {
    EXPECT_REJECTED(record([&] { add_(x, 1), action(); }), "cannot be recorded");
  }
  EXPECT_REJECTED(record([] {}), "no ops");
  const Runtime other(on_target({.workers = 1}));
  EXPECT_REJECTED(record([&] { add_(x, 1), other.worker(0).zeros({1}); }), "two runtimes");
  EXPECT_REJECTED(
      worker().launch({.random_counters = 1, .capturable = true}, [](LaunchContext&) {}),
      "same numbers");
  EXPECT_THAT(floats(add_(x, 1)), ElementsAre(2));
}

TEST_P(Programs, BadArgumentsSayWhatToChange) {
  const Tensor x = worker().full({2, 2}, 1);
  const Tensor y = worker().zeros({2, 2});
  const Tensor fixed = worker().full({2, 2}, 1);
  const auto body = [&] { add(x, fixed, into(y)); };
  EXPECT_REJECTED(record({x, select(x, 0, 0)}, body), "must not overlap");
  EXPECT_REJECTED(record({select(x, 0, 0)}, body), "add", "partly outside");
  const Program program = record({x, y}, body, {.name = "mine"});
  EXPECT_REJECTED(program.run({x}), "mine", "2 parameters");
  EXPECT_REJECTED(program.run({transpose(x), y}), "argument 0", "strides");
  EXPECT_REJECTED(program.run({x.to(worker(1)), y}), "argument 0", "worker 1");
  EXPECT_REJECTED(program.run({x, cast(y, DType::f64)}), "argument 1", "f64");
  EXPECT_REJECTED(program.run({x, 1}), "cannot be a number");
  EXPECT_REJECTED(program.run({1e300, y}), "too large");
  EXPECT_REJECTED(program.run({x, fixed}), "must not overlap");
  EXPECT_REJECTED(Program().run(), "empty");
  EXPECT_THAT(floats(y), Each(0));
  stop();
  EXPECT_FAILS(stopped, program.run(), "mine");
}

TEST_P(Programs, ACheckOfIndicesFollowsItsArgumentsAndReportsToItsOwnRun) {
  const std::array tables{worker().full({mebibyte}, 1), worker().full({mebibyte}, 2)};
  const Tensor index = worker().zeros({1}, DType::i32), out = worker().zeros({1});
  const Program program =
      record({tables[0]}, [&] { mul(gather_rows(tables[0], index), 10, into(out)); });
  for (const int which : {0, 0, 0, 1, 1, 0}) {
    program.run({tables[which]});
    EXPECT_THAT(floats(out), ElementsAre(10 * (which + 1)));
  }
  Tensors results;
  for (const int at : {0, -1, 0, 0}) {
    fill_(index, at);
    program.run();
    results.push_back(clone(out));
  }
  EXPECT_FAILS(bad_index, floats(results[1]), "index -1");
  for (const int good : {0, 2, 3}) EXPECT_THAT(floats(results[good]), ElementsAre(10));
}

TEST_P(Programs, TunedProductsGiveTheSameValues) {
  start({.workers = 1, .tune_products = true});
  const Tensor a = worker().full({48, 200}, 0.5);
  const Tensor b = slice(worker().full({40, 201}, 3), 1, 1, 201);
  const Tensor c = worker().full({48, 40}, 1);
  const Program program =
      record([&] { add_(c, linear(a, b, worker().full({40}, -100), Activation::relu)); });
  program.run();
  matmul(a, transpose(b), {.beta = 1}, into(c));
  EXPECT_THAT(floats(c), Each(501));
}

}  // namespace
}  // namespace troupe::test
