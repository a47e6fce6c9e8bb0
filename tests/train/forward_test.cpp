// Training a model that is only a forward pass.
#include <atomic>

#include "support/collectives.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(ForwardModels);

TEST_P(ForwardModels, TrainAsTheHandWrittenPassDoes) {
  const Group world = start({.workers = 3, .simulated_gpus = 2}).world();
  const Array by_hand = train_briefly(worker(), {}, 10, 32)[0];
  const double travelled = distance(by_hand, train_briefly(worker(), {}, 0, 32)[0]);
  for (const bool recorded : {false, true}) {
    const std::vector<Array> replicas = train_briefly(
        world, {.bucket_bytes = 1 << 10, .record = recorded}, 10, 32, /*by_hand=*/false);
    EXPECT_LT(distance(replicas[0], by_hand), 1e-4 * travelled);
    for (const Array& replica : replicas) EXPECT_TRUE(matches(replica, replicas[0]));
  }
}

TEST_P(ForwardModels, TiedUnusedAndFrozenWeightsAreRight) {
  const Group world = runtime().world();
  const auto one = [&](double value) { return worker().full({1}, value); };
  // Only a batch of two rows for each worker uses "rare".
  const auto model = [](const Weights& w, const Tensors& shard) {
    const Tensor x = cast(shard[0], w["tied"].dtype());
    const Tensor y = (x * w["tied"] * w["frozen"]) + w["tied"] + cast(w["offset"], x.dtype());
    return x.size(0) == 2 ? y + w["rare"] : y;
  };
  for (const bool recorded : {false, true}) {
    for (const DType compute : {DType::f32, DType::bf16}) {
      DataParallel trainer(
          world, {{"rare", one(0)}, {"tied", one(1)}, {"frozen", one(3)}, {"unused", one(5)}},
          model,
          {.optimizer = Sgd{.momentum = 0},
           .compute = compute,
           .bucket_bytes = 1,
           .record = recorded,
           .groups = {{.names = {"frozen"}, .frozen = true}},
           .buffers = {{"offset", one(10)}}});
      trainer.step(shard(world, {worker().full({4}, 2)}), 1);
      EXPECT_EQ(trainer.take_loss().get(), 17);
      trainer.accumulate(shard(world, {worker().full({2}, 0)}));
      trainer.step(shard(world, {worker().full({6}, 4)}), 1);
      EXPECT_THAT(floats(concatenate(trainer.weights(1))), ElementsAre(-1, 1 - 7 - 10, 3, 5));
      EXPECT_THAT(floats(cast(trainer.named_weights(1)["tied"], DType::f32)), ElementsAre(-16));
    }
  }
}

TEST_P(ForwardModels, TheMeanIsOverTheirItemsAndMistakesAreNamed) {
  const Group world = runtime().world();
  const Batch batch{{vector_on(worker(0), {0, 0, 6})}, {vector_on(worker(1), {1, 2})}};
  const auto loss_of = [&](const std::function<Losses(const Weights&, const Tensors&)>& model) {
    DataParallel trainer(world, {{"w", worker().full({}, 1)}}, model);
    trainer.step(batch, 1);
    return trainer.take_loss().get();
  };
  EXPECT_FLOAT_EQ(loss_of([](const Weights& w, const Tensors& x) { return x[0] * w["w"]; }),
                  9.0 / 5);
  EXPECT_FLOAT_EQ(loss_of([](const Weights& w, const Tensors& x) {
                    return Losses(sum(x[0] * w["w"]), sum(x[0] != 0));
                  }),
                  3);
  EXPECT_REJECTED(loss_of([](const Weights& w, const Tensors& x) { return mean(x[0] * w["w"]); }),
                  "a loss for each item");
  EXPECT_REJECTED(loss_of([](const Weights& w, const Tensors&) { return w.within("layer.")["w"]; }),
                  "no weight or buffer named layer.w");
  EXPECT_REJECTED(
      loss_of([](const Weights& w, const Tensors& x) { return x[0] * mul_(w["w"], 2); }), "mul_",
      "only the optimiser may change");
  EXPECT_REJECTED(loss_of([](const Weights&, const Tensors& x) { return x[0] * 2; }),
                  "depend on no trained weight");
}

TEST_P(ForwardModels, AMeanOverTheRowsIsRefusedThoughItLeavesAMultipleOfThem) {
  const Tensor x = reshape(worker().arange(0, 24, 1, DType::f32), {2, 3, 4});
  const auto loss_of = [&](const std::function<Tensor(const Tensor&)>& finish) {
    DataParallel trainer(
        worker(), {{"w", worker().full({4}, 1)}},
        [&](const Weights& w, const Tensors& in) { return finish(in[0] * w["w"]); });
    trainer.step({{x}}, 1);
    return trainer.take_loss().get();
  };
  using Finish = Tensor (*)(const Tensor&);
  for (const Finish finish : std::initializer_list<Finish>{
           [](const Tensor& y) { return mean(y, 0); },
           [](const Tensor& y) { return 2 * mean(sum(y, -3), 0) + mean(y); },
           [](const Tensor& y) { return stack({mean(y), max(y), min(y), mean(abs(y))}); },
           [](const Tensor& y) { return mean(reshape(y, {6, 4}), 0); }})
    EXPECT_REJECTED(loss_of(finish), "a loss for each item");
  for (const Finish finish : std::initializer_list<Finish>{
           [](const Tensor& y) { return reshape(mean(y, -1), {-1}); },
           [](const Tensor& y) { return mean(reshape(y, {6, 4}), 1); },
           [](const Tensor& y) {
             return stack({mean(transpose(select(y, 0, 0))), mean(transpose(select(y, 0, 1)))});
           },
           [](const Tensor& y) { return mean(transpose(mean(y, 1)), 0); },
           [](const Tensor& y) { return reshape(y + mean(y, 0), {-1}) / 2; }})
    EXPECT_FLOAT_EQ(loss_of(finish), 11.5);
}

TEST_P(ForwardModels, BucketsAreReducedDuringTheBackwardPassInAnyOrderOfTheParameters) {
  if (on_cuda()) GTEST_SKIP() << "it counts the collectives that reach a host device";
  for (const std::string listed : {"abc", "cba", "bca"}) {
    std::atomic<int> collectives = 0;
    const auto count = [&](int index, DeviceCall call) {
      if (index == 1 && call == DeviceCall::collective) ++collectives;
      return Fault::none;
    };
    const Group world = start({.workers = 2, .simulated_gpus = 2, .inject_fault = count}).world();
    std::vector<Parameter> parameters;
    for (const char name : listed) parameters.push_back({{name}, worker().full({64}, 1)});
    // It is called when the gradients of b and c have been sent, and before that of a.
    int so_far = 0;
    const auto rule = [&](const Tensors& errors, const Tensors& /*inputs*/,
                          const Tensors& /*outputs*/) {
      world.barrier().get();
      so_far = collectives;
      return errors;
    };
    const auto model = [&](const Weights& w, const Tensors& shard) {
      return with_gradient([](const Tensors& x) { return x; }, rule, {w["a"] * shard[0]})[0] *
             w["b"] * w["c"];
    };
    DataParallel trainer(world, parameters, model, {.bucket_bytes = 1, .record = false});
    for (int step = 0; step < 2; ++step) {
      world.barrier().get();
      collectives = 0;
      trainer.step(shard(world, {worker().zeros({2, 64})}), 1);
    }
    world.barrier().get();
    EXPECT_GT(so_far, 0) << listed;
    EXPECT_EQ(3 * so_far, 2 * collectives) << listed;
    stop();
  }
}

TEST_P(ForwardModels, APlainLoopAddsUpItsGradients) {
  Optimizer optimizer({{"a", worker(0).full({1}, 2)}, {"b", worker(1).full({1}, 3)}},
                      {.optimizer = Sgd{.momentum = 0}});
  const auto model = [&](const Weights& w) { return w["a"].to(worker(1)) * w["b"]; };
  EXPECT_EQ(optimizer.backward(model).item<float>().get(), 6);
  optimizer.backward(model);
  optimizer.step(0.5);
  EXPECT_THAT(floats(optimizer.named_weights()["a"]), ElementsAre(-1));
  EXPECT_THAT(floats(optimizer.named_weights()["b"]), ElementsAre(1));

  const auto broken = [](const Tensors&, const Tensors&, const Tensors&) -> Tensors {
    throw std::runtime_error("boom");
  };
  EXPECT_THROW(optimizer.backward([&](const Weights& w) {
    return with_gradient([](const Tensors& x) { return x; }, broken, {w["a"]})[0].to(worker(1)) +
           w["b"];
  }),
               std::runtime_error);
  optimizer.step(1);
  EXPECT_THAT(optimizer.clear_error().error.value_or(Error(ErrorCode::device, "")).what(),
              HasSubstr("boom"));
  EXPECT_THAT(floats(optimizer.named_weights()["b"]), ElementsAre(1));
  stop();
  unobserved();
}

}  // namespace
}  // namespace troupe::test
