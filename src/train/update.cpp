// The formulas of SGD and AdamW, on whole flat tensors. They fuse into one kernel.
#include "train/update.hpp"

#include <cmath>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

StepScalars decide(const ModelState& model, const Tensor& norm) {
  const Settings& settings = model.layout->settings;
  const auto* adam = std::get_if<AdamW>(&settings.optimizer);
  return decide_step({model.steps, model.skipped_steps, model.gradient_norm, model.loss_sums},
                     {norm, model.latch, model.rate, slice(model.gradient, 0, 0, 2),
                      settings.clip_norm.value_or(INFINITY), adam != nullptr ? adam->beta1 : 0,
                      adam != nullptr ? adam->beta2 : 0});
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

void update_by(const Sgd& sgd, const ModelState& model, const StepScalars& step) {
  const FlatLayout& layout = *model.layout;
  const Tensor weights = layout.trained(model.master), velocity = layout.trained(model.moments[0]);
  const Tensor rate = times_rate_factor(model, model.rate);
  Tensor mean = layout.trained(model.gradient) * step.factor;
  if (sgd.weight_decay != 0 || model.weight_decays.defined())
    mean = axpby(1, mean, weight_decay_of(model), weights);
  assign_if(step.counts, velocity, axpby(sgd.momentum, velocity, 1, std::exchange(mean, {})));
  assign_if(step.counts, weights, weights - (rate * velocity));
}

void update_by(const AdamW& adam, const ModelState& model, const StepScalars& step) {
  const FlatLayout& layout = *model.layout;
  const Tensor weights = layout.trained(model.master);
  const Tensor first = layout.trained(model.moments[0]), second = layout.trained(model.moments[1]);
  const Tensor size = times_rate_factor(model, step.size);
  const Tensor kept = 1 - (times_rate_factor(model, model.rate) * weight_decay_of(model));
  {
    const Tensor mean = layout.trained(model.gradient) * step.factor;
    assign_if(step.counts, first, axpby(adam.beta1, first, 1 - adam.beta1, mean));
    assign_if(step.counts, second, axpby(adam.beta2, second, 1 - adam.beta2, mean * mean));
  }
  assign_if(
      step.counts, weights,
      (weights * kept) - (first * size / ((sqrt(second) * step.second_scale) + adam.epsilon)));
}

}  // namespace

Tensor examine_gradient(const ModelState& model) {
  Tensors made{model.gradient};
  for (const auto& [type, each] : model.buffers) made.push_back(each.live);
  latch_failure(model.latch, made);
  return norm(model.layout->trained(model.gradient));
}

void update_weights(const ModelState& model, const Tensor& norm) {
  const FlatLayout& layout = *model.layout;
  const StepScalars step = decide(model, norm);
  std::visit([&](const auto& optimizer) { update_by(optimizer, model, step); },
             layout.settings.optimizer);
  if (layout.settings.compute != DType::f32)
    copy_(layout.trained(model.compute), layout.trained(model.master));
  for (const auto& [type, each] : model.buffers) assign_if(step.counts, each.kept, each.live);
  model.put_buffers_back();
}

}  // namespace troupe::detail
