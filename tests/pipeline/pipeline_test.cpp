// Pipelines give one worker's results, keep their bounds, and confine a failure to its micro-batch.
#include <future>
#include <thread>

#include "support/array.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

// Three layers of tanh(x w), whose loss is half the squared distance to the target.
struct TanhStack {
  explicit TanhStack(const std::vector<Worker>& workers) {
    Generator generator{.seed = 3};
    for (const Worker& worker : workers) {
      weights.push_back(worker.random({6, 6}, Normal{.stddev = 0.5}, DType::f64, &generator));
      gradients.push_back(worker.zeros({6, 6}, DType::f64));
    }
  }

  Tensor forward(int layer, const Tensor& x) const { return tanh(matmul(x, weights[layer])); }
  Tensor backward(int layer, const Tensor& x, const Tensor& y, const Tensor& error) const {
    const Tensor inner = tanh_grad(error, y);
    matmul(transpose(x), inner, {.beta = 1}, into(gradients[layer]));
    return matmul(inner, transpose(weights[layer]));
  }
  void update() const {
    for (int layer = 0; layer < 3; ++layer) {
      weights[layer] -= gradients[layer] * 0.01;
      fill_(gradients[layer], 0);
    }
  }

  std::vector<Stage> stages() {
    std::vector<Stage> all;
    for (int layer = 0; layer < 3; ++layer) {
      const auto ahead = [this, layer](MicroBatch& batch) {
        delay(weights[layer].worker(), {}, std::chrono::microseconds(random() % 300));
        most_held[layer] = std::max(most_held[layer], ++held[layer]);
        return batch.saved = {forward(layer, batch.inputs[0])};
      };
      const auto back = [this, layer](MicroBatch& batch, const Tensors& errors) -> Tensors {
        --held[layer];
        return {backward(layer, batch.inputs[0], batch.saved[0],
                         errors.empty() ? batch.saved[0] - batch.targets[0] : errors[0])};
      };
      all.push_back({weights[layer].worker(), ahead, back});
    }
    return all;
  }

  Tensors weights, gradients;
  std::mt19937 random{1};
  std::array<int, 3> held{}, most_held{};
};

Stage adding(const Group& place, double amount) {
  return {place, [amount](MicroBatch& batch) -> Tensors { return {batch.inputs[0] + amount}; }};
}

TROUPE_BACKEND_SUITE(Pipelines);

TEST_P(Pipelines, BothSchedulesGiveOneWorkersWeights) {
  start({.workers = 3, .simulated_gpus = 2, .limits = {.inbox_commands = 1, .flight_commands = 1}});
  const Tensor x = worker().random({20, 6}, Normal{}, DType::f64), target = tanh(x * 2);
  const TanhStack alone({worker(), worker(), worker()});
  for (int step = 0; step < 4; ++step) {
    Tensors ys{x};
    for (int layer = 0; layer < 3; ++layer) ys.push_back(alone.forward(layer, ys.back()));
    Tensor error = ys[3] - target;
    for (int layer = 2; layer >= 0; --layer)
      error = alone.backward(layer, ys[layer], ys[layer + 1], error);
    alone.update();
  }

  std::vector<Tensors> inputs, targets;
  for (int row = 0; row < 20; row += 4) {
    inputs.push_back({slice(x, 0, row, row + 4)});
    targets.push_back({slice(target, 0, row, row + 4)});
  }
  for (const auto schedule :
       {PipelineSchedule::gpipe, PipelineSchedule::one_forward_one_backward}) {
    TanhStack stack(runtime().workers());
    Pipeline pipeline(stack.stages(), {.queue_capacity = 1});
    for (int step = 0; step < 4; ++step) {
      EXPECT_EQ(pipeline.train(inputs, targets, schedule).size(), 5);
      stack.update();
    }
    for (int layer = 0; layer < 3; ++layer)
      EXPECT_TRUE(
          matches(stack.weights[layer], download(alone.weights[layer]), {.absolute = 1e-12}));
    EXPECT_EQ(stack.most_held,
              (schedule == PipelineSchedule::gpipe ? std::array{5, 5, 5} : std::array{3, 2, 1}));
  }
}

TEST_P(Pipelines, StreamSeveralTensorsThroughAGroupFromSeveralThreads) {
  const Group pair = start({.workers = 3}).world().subgroup({2, 1});
  const Stage split{worker(0), [](MicroBatch& batch) -> Tensors {
                      delay(batch.inputs[0].worker(), {},
                            std::chrono::microseconds(batch.index * 37 % 200));
                      return {batch.inputs[0], batch.inputs[0] * 10};
                    }};
  const Stage join{pair, [&pair](MicroBatch& batch) {
                     const Tensors parts{batch.inputs[0] + 0,
                                         batch.inputs[1].to(pair.workers()[1])};
                     pair.all_reduce(parts);
                     return Tensors{parts[1]};
                   }};
  Pipeline pipeline({split, join, adding(worker(0), 1)}, {.queue_capacity = 1});
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&pipeline, source = worker(1)] {
      std::vector<Future<Tensors>> answers(30);
      for (int i = 0; i < 30; ++i) answers[i] = pipeline.submit({source.full({2}, i)});
      for (int i = 0; i < 30; ++i)
        EXPECT_THAT(floats(answers[i].get()[0]), testing::Each((11 * i) + 1));
    });
  }
}

TEST_P(Pipelines, AStalledStageFillsTheQueuesAndThenBlocksTheSender) {
  rehearsed(worker(), [&](const Hold& hold) {
    const Stage stalled{worker(1), [&](MicroBatch& batch) {
                          hold.block(batch.inputs[0].worker());
                          return batch.inputs;
                        }};
    Pipeline pipeline({adding(worker(0), 1), stalled}, {.queue_capacity = 1});
    const Tensor x = worker().zeros({1});
    // One in the stalled stage, one in the queue before it, and one in the first queue.
    for (int i = 0; i < 3; ++i) pipeline.submit({x});
    auto fourth = std::async(std::launch::async, [&] { return pipeline.submit({x}); });
    if (!hold.released()) {
      EXPECT_EQ(fourth.wait_for(50ms), std::future_status::timeout);
    }
    hold.release();
    EXPECT_THAT(floats(fourth.get().get()[0]), ElementsAre(1));
  });
}

TEST_P(Pipelines, AStageThatThrowsFailsItsOwnMicroBatchWithItsOwnMessage) {
  const auto picky = [](MicroBatch& batch) {
    if (batch.index == 1) throw std::runtime_error("no ones, please");
    return batch.inputs;
  };
  int backwards = 0;
  const auto back = [&](MicroBatch& batch, const Tensors& /*gradients*/) {
    if (batch.index == 2) throw std::runtime_error("nor twos");
    ++backwards;
    return batch.inputs;
  };
  Pipeline pipeline({{worker(0), adding(worker(0), 1).forward, back}, {worker(1), picky, back}});
  const Tensors x{worker().zeros({1})};
  EXPECT_THAT(floats(pipeline.submit(x).get()[0]), ElementsAre(1));
  EXPECT_FAILS(user_function, pipeline.submit(x).get(), "stage 1, micro-batch 1",
               "no ones, please");
  EXPECT_THAT(floats(pipeline.submit(x).get()[0]), ElementsAre(1));

  const auto results = pipeline.train({x, x, x, x}, {});
  EXPECT_FAILS(user_function, results[1].get(), "no ones");
  EXPECT_FAILS(user_function, results[2].get(), "nor twos");
  EXPECT_THAT(floats(results[3].get()[0]), ElementsAre(1));
  EXPECT_EQ(backwards, 4);
}

TEST_P(Pipelines, ReportEachStagesBusyTimeAndTheBubble) {
  const auto taking = [&](int index, std::chrono::microseconds time) {
    return Stage{worker(index), [time](MicroBatch& batch) {
                   delay(batch.inputs[0].worker(), {.writes = batch.inputs}, time);
                   return batch.inputs;
                 }};
  };
  Pipeline pipeline({taking(0, 2ms), taking(1, 10ms)});
  for (int i = 0; i < 4; ++i) pipeline.submit({worker().zeros({1})});
  const PipelineReport report = pipeline.take_report();
  EXPECT_THAT(report.busy_seconds, ElementsAre(testing::Ge(0.0079), testing::Ge(0.039)));
  EXPECT_GE(report.seconds, 0.041);
  EXPECT_NEAR(report.bubble,
              1 - ((report.busy_seconds[0] + report.busy_seconds[1]) / 2 / report.seconds), 1e-9);
  EXPECT_EQ(pipeline.take_report().seconds, 0);
  EXPECT_REJECTED(pipeline.submit({}), "at least one input");
  EXPECT_REJECTED(pipeline.train({}, {}), "stage 0 has no backward");
  EXPECT_REJECTED(Pipeline(std::vector<Stage>{}), "no stages");
}

}  // namespace
}  // namespace troupe::test
