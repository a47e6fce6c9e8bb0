// A model with batch norm, trained with `whole_batch`, beside one worker that has all rows.
#pragma once

#include "support/fixture.hpp"

namespace troupe::test {

/// Every process of the group calls it. Some shards have no rows.
inline void check_whole_batch(const Group& group, DataParallelOptions options) {
  const Worker first = group.workers()[0];
  Generator draws{.seed = 3};
  const auto drawn = [&](const Shape& shape) {
    return first.random(shape, Normal{}, DType::f32, &draws);
  };
  const std::vector<Parameter> parameters{
      {"filter", drawn({4, 2, 3})}, {"gain", drawn({4})}, {"unused", drawn({2})}};
  options.buffers = {{"mean", first.zeros({4})}, {"variance", first.full({4}, 1)}};
  const auto model = [](const Weights& w, const Tensors& shard) {
    const Tensor y = batch_norm(conv1d(shard[0], w["filter"]), w["mean"], w["variance"], w["gain"],
                                {}, /*training=*/true);
    return cross_entropy(mean(tanh(y), 2), shard[1], {.weight = exp(stop_gradient(w["gain"]))})
        .loss;
  };
  DataParallel alone(first, parameters, model, {.buffers = options.buffers});
  options.whole_batch = true;
  DataParallel together(group, parameters, model, options);
  for (const std::int64_t rows : {7, 7, 1, 7, 5, 7}) {
    const Tensors batch{drawn({rows, 2, 6}), remainder(first.arange(0, rows), 4)};
    const Batch shards = shard(group, batch);
    if (rows == 5) {
      alone.accumulate({batch});
      together.accumulate(shards);
      continue;
    }
    alone.step({batch}, 0.1);
    together.step(shards, 0.1);
  }
  EXPECT_NEAR(together.take_loss().get(), alone.take_loss().get(), 1e-5);
  for (const auto& [name, wanted] : alone.named_weights().all()) {
    EXPECT_THAT(floats(together.named_weights()[name]),
                testing::Pointwise(testing::FloatNear(1e-5), floats(wanted)))
        << name;
  }
}

}  // namespace troupe::test
