// The formulas of SGD and AdamW, on whole flat buffers.
#include "train/optimizers.hpp"

#include <cmath>

#include <troupe/troupe.hpp>

#include "api/for_training.hpp"

namespace troupe::detail {

std::vector<double> step_scalars(const DataParallelOptions& options, double rate,
                                 std::int64_t step) {
  const auto* adam = std::get_if<AdamW>(&options.optimizer);
  if (adam == nullptr) return {rate};
  return {rate / (1 - std::pow(adam->beta1, step)), 1 / std::sqrt(1 - std::pow(adam->beta2, step)),
          1 - (rate * adam->weight_decay)};
}

void update_weights(const ModelState& model, const FlatLayout& layout,
                    const DataParallelOptions& options) {
  const auto body = [&](const Tensor& flat) {
    return slice(flat, 0, layout.offsets[0], layout.size);
  };
  const Tensor weights = body(model.master);
  latch_failure(model.latch, {model.gradient});
  const Tensor length = options.clip_norm ? norm(body(model.gradient)) : Tensor();
  Tensor factor = 1 / maximum(select(model.gradient, 0, 1), 1);
  if (options.clip_norm) factor = minimum(factor, *options.clip_norm / length);
  Tensor mean = body(model.gradient) * std::exchange(factor, {});

  const auto assign = [counts = model.latch == 0](const Tensor& to, const Tensor& value) {
    where(counts, value, to, into(to));
  };
  if (const auto* sgd = std::get_if<Sgd>(&options.optimizer)) {
    if (sgd->weight_decay != 0) mean = axpby(1, mean, sgd->weight_decay, weights);
    const Tensor velocity = body(model.moments[0]);
    assign(velocity, axpby(sgd->momentum, velocity, 1, mean));
    assign(weights, weights - (model.scalars[0] * velocity));
  } else {
    const auto& adam = std::get<AdamW>(options.optimizer);
    const Tensor first = body(model.moments[0]), second = body(model.moments[1]);
    assign(first, axpby(adam.beta1, first, 1 - adam.beta1, mean));
    assign(second, axpby(adam.beta2, second, 1 - adam.beta2, mean * mean));
    assign(weights,
           (weights * model.scalars[2]) -
               (first * model.scalars[0] / ((sqrt(second) * model.scalars[1]) + adam.epsilon)));
  }
  if (options.compute != DType::f32) copy_(body(model.compute), weights);
}

}  // namespace troupe::detail
