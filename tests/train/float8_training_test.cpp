// A trainer's products in 8 bits.
#include <cmath>

#include "support/layouts.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Float8Training);

Tensor drawn_matrix(const Worker& worker, const Shape& shape, std::uint64_t seed) {
  Generator generator{seed};
  return cast(cast(random_(worker.empty(shape), Normal{0, 0.25}, &generator), DType::bf16),
              DType::f32);
}

double distance_between(const Tensor& got, const Tensor& wanted) {
  return (norm(got - wanted) / norm(wanted)).item<float>().get();
}

// What the 8 bits stand for.
Tensor rounded_to(DType type, const Tensor& x) {
  const auto [values, scale] = quantize(x, type);
  return cast(values, DType::f32) * scale;
}

DataParallelOptions with_float8(DataParallelOptions options = {}) {
  options.compute = DType::bf16;
  options.fp8 = true;
  options.fp8_least_size = 2;
  return options;
}

// One weight is stored either way round, and the input has two uses.
TEST_P(Float8Training, GradientsAreProductsOfTheRoundedOperands) {
  for (const std::int64_t rows : {5, 16, 150}) {
    SCOPED_TRACE(rows);
    const Tensor x = drawn_matrix(worker(), {rows, 32}, 1),
                 w = drawn_matrix(worker(), {144, 32}, 2), bias = drawn_matrix(worker(), {144}, 3),
                 dy = drawn_matrix(worker(), {rows, 144}, 4);
    DataParallel trainer(
        worker(), {{"x", x}, {"w", w}, {"turned", contiguous(transpose(w))}, {"bias", bias}},
        [](const Weights& weights, const Tensors& shard) {
          const Tensor y = linear(weights["x"], weights["w"], weights["bias"]) +
                           matmul(weights["x"], weights["turned"]);
          return sum(cast(y, DType::f32) * shard[0], 1);
        },
        with_float8());
    trainer.step({{dy}}, static_cast<double>(rows));

    const Tensor x8 = rounded_to(DType::e4m3, x), w8 = rounded_to(DType::e4m3, w),
                 dy8 = rounded_to(DType::e5m2, dy), dw = matmul(transpose(dy8), x8);
    const Tensors after = trainer.weights();
    EXPECT_LT(distance_between(x - after[0], 2 * matmul(dy8, w8)), 5e-3);
    EXPECT_LT(distance_between(w - after[1], dw), 5e-3);
    EXPECT_LT(distance_between(w - transpose(after[2]), dw), 5e-3);
    EXPECT_LT(distance_between(bias - after[3], sum(dy, 0)), 5e-3);
    EXPECT_GT(distance_between(w - after[1], matmul(transpose(dy), x)), 2e-2);
    const Tensor terms = ((2 * linear(x8, w8)) + bias) * dy;
    EXPECT_NEAR(trainer.take_loss().get() * static_cast<double>(rows),
                sum(terms).item<float>().get(), 0.02 * norm(terms).item<float>().get());
  }
}

class TwoLayers {
 public:
  TwoLayers(const Group& group, const DataParallelOptions& options, bool recomputes = false)
      : worker_(group.workers()[0]), trainer(group, parameters(), layers(recomputes), options) {}

  void step(const Tensor& x) {
    const std::int64_t rows = x.size(0) / trainer.group().size();
    Batch batch;
    for (const Worker& worker : trainer.group().workers()) {
      const std::int64_t first = rows * std::ssize(batch);
      batch.push_back({cast(slice(x, 0, first, first + rows), DType::bf16).to(worker)});
    }
    trainer.step(batch, 1e-4);
  }

  /// What three steps have added to the weights. The last replays a program.
  Tensor train() {
    for (int seed = 0; seed < 3; ++seed) step(drawn_matrix(worker_, {24, 32}, 10 + seed));
    const NamedArrays state = trainer.state();
    Tensors changes;
    for (const auto& [name, initial] : parameters())
      changes.push_back(reshape(worker_.upload(state.at("weights." + name)) - initial, {-1}));
    return concatenate(changes);
  }

 private:
  std::vector<Parameter> parameters() const {
    return {{"up", drawn_matrix(worker_, {64, 32}, 1)},
            {"down", drawn_matrix(worker_, {32, 64}, 2)},
            {"again", drawn_matrix(worker_, {32, 32}, 3)},
            {"head", drawn_matrix(worker_, {10, 32}, 4)}};
  }

  static std::vector<DataParallel::Layer> layers(bool recomputes) {
    return {{{"up", "down"},
             [recomputes](const Weights& weights, const Tensors& x) {
               const auto block = [&] {
                 return linear(linear(x[0], weights["up"], {}, Activation::gelu), weights["down"]);
               };
               return Tensors{recomputes ? recompute(block) : block()};
             }},
            {{"again", "head"}, [](const Weights& weights, const Tensors& x) {
               const Tensor y =
                   cast(linear(linear(x[0], weights["again"]), weights["head"]), DType::f32);
               return Tensors{sum(y * y, 1)};
             }}};
  }

  Worker worker_;

 public:
  DataParallel trainer;
};

TEST_P(Float8Training, LayoutsThatCutTheRowsAlikeAgree) {
  const Group world = start({.workers = 4}).world(), two = world.subgroup({0, 1});
  const Tensor wanted = TwoLayers(two, with_float8({.micro_batches = 2})).train();
  const auto distance = [&](const Group& group, DataParallelOptions layout,
                            bool recomputes = false) {
    layout.micro_batches = 2;
    return distance_between(TwoLayers(group, with_float8(layout), recomputes).train(), wanted);
  };
  // Any other cut has other scales, and so other rounding.
  const double alike = 0.01;
  EXPECT_LT(distance(two, {.record = false}), alike);
  EXPECT_LT(distance(two, {}, /*recomputes=*/true), alike);
  EXPECT_LT(distance(two, {.shard_weights = true}), alike);
  EXPECT_LT(distance(two, {.record = false, .shard_weights = true}, /*recomputes=*/true), alike);
  EXPECT_LT(
      distance(world,
               {.stages = 2, .schedule = PipelineSchedule::zero_bubble, .shard_weights = true}),
      alike);
  EXPECT_LT(distance(world, {.stages = 2, .schedule = PipelineSchedule::zero_bubble}), alike);
  EXPECT_GT(distance_between(TwoLayers(two, {.compute = DType::bf16}).train(), wanted), 2 * alike);
}

TEST_P(Float8Training, ShardedWeightsAreGatheredIn8Bits) {
  check_float8_gathers(start({.workers = 3}).world());
}

TEST_P(Float8Training, OtherLayoutsStayNearBf16) {
  const Group world = runtime().world();
  const Tensor wanted = TwoLayers(world, {.compute = DType::bf16}).train();
  for (const DataParallelOptions& layout :
       {DataParallelOptions{.tensor_workers = 2, .distribute = {{"up", 0}, {"down", 1}}},
        DataParallelOptions{.whole_batch = true}}) {
    TwoLayers model(world, with_float8(layout));
    EXPECT_THAT(distance_between(model.train(), wanted),
                testing::AllOf(testing::Gt(0.02), testing::Lt(0.15)));
  }
}

TEST_P(Float8Training, ItListsItsChoicesAndItsStateFitsATrainerWithout) {
  DataParallelOptions options = with_float8();
  TwoLayers model(worker(), options), plain(worker(), {.compute = DType::bf16});
  model.train();
  EXPECT_THAT(model.trainer.fp8_products(),
              ElementsAre(ProductChoice{32, 10, false, "its sizes are not multiples of 16"},
                          ProductChoice{32, 32, true}, ProductChoice{32, 64, true},
                          ProductChoice{64, 32, true}));
  plain.trainer.restore(model.trainer.state());
  EXPECT_TRUE(same_state(plain.trainer.state(), model.trainer.state(), 0));

  options.fp8_least_size = 32;
  TwoLayers small(worker(), options);
  EXPECT_EQ(floats(small.train()), floats(TwoLayers(worker(), {.compute = DType::bf16}).train()));
  EXPECT_EQ(small.trainer.fp8_products()[0].reason, "it is narrower than fp8_least_size");
  EXPECT_EQ(small.trainer.fp8_products()[1].reason, "it has fewer rows than fp8_least_size");
}

TEST_P(Float8Training, ALargeLossStaysInBf16InOnePieceOrMany) {
  const auto loss = [&](const DataParallelOptions& options, std::size_t bytes) {
    DataParallel trainer(
        worker(), {{"w", drawn_matrix(worker(), {32, 32}, 1)}},
        [&](const Weights& weights, const Tensors& shard) {
          return linear_cross_entropy(shard[0], weights["w"], shard[1], {.logits_bytes = bytes});
        },
        options);
    trainer.step({{cast(drawn_matrix(worker(), {32, 32}, 2), DType::bf16), worker().arange(0, 32)}},
                 0.1);
    EXPECT_EQ(trainer.fp8_products().size(), options.fp8 ? 1 : 0);
    return trainer.take_loss().get();
  };
  for (const std::size_t bytes : {1024, 4096})
    EXPECT_EQ(loss(with_float8(), bytes), loss({.compute = DType::bf16}, bytes));
}

TEST_P(Float8Training, OnlyAnInfinityOrNanSkipsAStep) {
  TwoLayers model(worker(), with_float8({.clip_norm = 1}));
  std::int64_t skipped = 0;
  for (const double value : {0.0, 1e-37, 1e6, double{INFINITY}, double{NAN}, 1.0}) {
    const Tensor x = worker().full({8, 32}, value < 1 ? value : 1);
    fill_(select(select(x, 0, 2), 0, 3), value);
    model.step(x);
    skipped += std::isfinite(value) ? 0 : 1;
    EXPECT_EQ(model.trainer.stats().get().skipped_steps, skipped) << value;
  }
}

TEST_P(Float8Training, WhatCannotUseItIsRefused) {
  EXPECT_REJECTED(TwoLayers(worker(), {.fp8 = true}), "fp8 needs bf16");
  EXPECT_REJECTED(TwoLayers(worker(), {.compute = DType::bf16, .fp8 = true, .fp8_least_size = 0}),
                  "fp8_least_size is 0");
  EXPECT_REJECTED(TwoLayers(worker(), {.buffers = {{"base", worker().zeros({2}, DType::e4m3)}}}),
                  "the buffer base is e4m3");
  const auto by_hand = [](const Replica& /*replica*/, const Tensors& shard) { return shard[0]; };
  EXPECT_REJECTED(DataParallel(worker(), {{"w", worker().zeros({2})}}, by_hand, with_float8()),
                  "fp8 needs a model that is only a forward pass");
}

}  // namespace
}  // namespace troupe::test
