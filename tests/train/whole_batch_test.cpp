// A trainer whose model sees the whole batch, and losses whose items have weights.
#include "support/whole_batch.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(WholeBatch);

TEST_P(WholeBatch, BatchNormOverAllReplicasGivesOneWorkersWeights) {
  const Group world = start({.workers = 3}).world();
  check_whole_batch(world, {});
  check_whole_batch(world, {.bucket_bytes = 1, .record = false});
  check_whole_batch(world, {.shard_optimizer = true});
}

TEST_P(WholeBatch, WhatItCannotDoIsAnError) {
  const std::vector<Parameter> parameters{{"w", worker().zeros({2})}};
  const auto model = [](const Weights& w, const Tensors& shard) { return shard[0] * w["w"]; };
  const Group world = runtime().world();
  EXPECT_REJECTED(DataParallel(world, parameters, model, {.micro_batches = 2, .whole_batch = true}),
                  "whole_batch cannot");
  DataParallel trainer(world, parameters, model, {.whole_batch = true});
  EXPECT_REJECTED(trainer.step({{worker(0).zeros({3, 2})}, {worker(1).zeros({3, 1})}}, 1),
                  "shard 1 cannot be joined");
}

TEST_P(WholeBatch, WithoutItClassWeightsStillGiveTheMeanOverAllShards) {
  const Tensor logits = worker().random({5, 3}, Normal{}),
               labels = vector_on<int>(worker(), {0, 0, 0, 2, 1});
  const auto losses = [](const Tensor& x, const Tensor& y, LossReduction reduction) {
    const Tensor weight = x.worker().arange(1, 4, 1, DType::f32);
    return cross_entropy(x, y, {.weight = weight, .label_smoothing = 0.1, .reduction = reduction})
        .loss;
  };
  const auto mean_by = [&](LossReduction reduction) {
    DataParallel trainer(runtime().world(), {{"shift", worker().zeros({3})}},
                         [&](const Weights& w, const Tensors& shard) {
                           return losses(shard[0] + w["shift"], shard[1], reduction);
                         });
    trainer.step(shard(trainer.group(), {logits, labels}), 0);
    return trainer.take_loss().get();
  };
  const float wanted = floats(losses(logits, labels, LossReduction::mean))[0];
  EXPECT_NEAR(mean_by(LossReduction::none), wanted, 1e-6);
  EXPECT_NEAR(mean_by(LossReduction::sum), wanted, 1e-6);
  EXPECT_REJECTED(mean_by(LossReduction::mean), "weighs the classes");
}

}  // namespace
}  // namespace troupe::test
