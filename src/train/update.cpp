// The formulas of SGD and AdamW, on whole flat tensors. The scalars come first, so that they fuse
// into one small kernel and the rest into one large one.
#include "train/update.hpp"

#include <cmath>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

/// What the device decides about a step.
struct Decision {
  Tensor counts;
  /// For the gradient: its mean, and its clipping.
  Value factor;
};

Tensor is_finite_and_not_negative(const Tensor& x) { return logical_and(x >= 0, x < INFINITY); }

Decision decide(const ModelState& model, const Tensor& norm, const Tensor& items) {
  Value factor = 1;
  if (items.defined()) factor = where(items == 0, 1, 1 / items);
  const Tensor length = norm * factor;
  const Tensor finite =
      logical_and(is_finite_and_not_negative(length), is_finite_and_not_negative(model.rate));
  const Tensor healthy = model.latch == 0;
  if (const std::optional<double>& most = model.layout->settings.clip_norm)
    factor = minimum(factor, *most / norm);

  Decision decision{logical_and(finite, healthy), factor};
  where(healthy, cast(length, DType::f64), model.gradient_norm, into(model.gradient_norm));
  add_(model.skipped_steps, cast(logical_and(logical_not(finite), healthy), DType::i64));
  add_(model.steps, cast(decision.counts, DType::i64));
  return decision;
}

void assign_if(const Tensor& counts, const Tensor& to, const Tensor& value) {
  where(counts, value, to, into(to));
}

Value weight_decay_of(const ModelState& model) {
  return model.weight_decays.defined() ? Value(model.weight_decays)
                                       : Value(model.layout->settings.usual().weight_decay);
}

Tensor times_rate_factor(const ModelState& model, const Tensor& x) {
  return model.rate_factors.defined() ? x * model.rate_factors : x;
}

void update_by(const Sgd& sgd, const ModelState& model, const Decision& step) {
  const FlatLayout& layout = *model.layout;
  const Tensor weights = layout.trained(model.master), velocity = layout.trained(model.moments[0]);
  const Tensor rate = times_rate_factor(model, model.rate);
  Tensor mean = layout.trained(model.gradient) * step.factor;
  if (sgd.weight_decay != 0 || model.weight_decays.defined())
    mean = axpby(1, mean, weight_decay_of(model), weights);
  assign_if(step.counts, velocity, axpby(sgd.momentum, velocity, 1, std::exchange(mean, {})));
  assign_if(step.counts, weights, weights - (rate * velocity));
}

void update_by(const AdamW& adam, const ModelState& model, const Decision& step) {
  const FlatLayout& layout = *model.layout;
  const Tensor weights = layout.trained(model.master);
  const Tensor first = layout.trained(model.moments[0]), second = layout.trained(model.moments[1]);
  const auto correction = [&](double beta) { return 1 - pow(beta, cast(model.steps, DType::f64)); };
  const Tensor second_scale = cast(1 / sqrt(correction(adam.beta2)), DType::f32);
  const Tensor size = times_rate_factor(
      model, cast(cast(model.rate, DType::f64) / correction(adam.beta1), DType::f32));
  const Tensor kept = 1 - (times_rate_factor(model, model.rate) * weight_decay_of(model));
  {
    const Tensor mean = layout.trained(model.gradient) * step.factor;
    assign_if(step.counts, first, axpby(adam.beta1, first, 1 - adam.beta1, mean));
    assign_if(step.counts, second, axpby(adam.beta2, second, 1 - adam.beta2, mean * mean));
  }
  assign_if(step.counts, weights,
            (weights * kept) - (first * size / ((sqrt(second) * second_scale) + adam.epsilon)));
}

}  // namespace

Tensor examine_gradient(const ModelState& model) {
  Tensors made{model.gradient};
  for (const auto& [type, each] : model.buffers) made.push_back(each.live);
  latch_failure(model.latch, made);
  return norm(model.layout->trained(model.gradient));
}

Tensor update_weights(const ModelState& model, const Tensor& norm, const Tensor& items) {
  const FlatLayout& layout = *model.layout;
  const Decision step = decide(model, norm, items);
  std::visit([&](const auto& optimizer) { update_by(optimizer, model, step); },
             layout.settings.optimizer);
  if (layout.settings.compute != DType::f32)
    copy_(layout.trained(model.compute), layout.trained(model.master));
  for (const auto& [type, each] : model.buffers) assign_if(step.counts, each.kept, each.live);
  model.put_buffers_back();
  return step.counts;
}

}  // namespace troupe::detail
