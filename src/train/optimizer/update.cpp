// The formulas of SGD and AdamW, on whole flat tensors. They fuse into one kernel.
#include "train/optimizer/update.hpp"

#include <cmath>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

// The latch, the norm's square, the loss and the items.
constexpr std::int64_t joined_numbers = 4;

StepScalars decide(const Update& update) {
  const ModelState& model = *update.model;
  const Settings& settings = model.index->settings;
  const auto* adam = std::get_if<AdamW>(&settings.optimizer);
  return decide_step(
      {model.steps, slice(model.tallies, 0, 1, 3), model.gradient_norm, model.loss_sums},
      {update.norm, model.latch, model.rate, update.loss_and_items,
       settings.clip_norm.value_or(INFINITY), adam != nullptr ? adam->beta1 : 0,
       adam != nullptr ? adam->beta2 : 0});
}

// The same for each chunk, by its own parameter's use and count of steps.
StepScalars for_each_chunk(const StepScalars& step, const ModelState& model, const Tensor& used) {
  const Tensor& missed = model.missed_steps;
  add_(missed, cast(logical_and(step.counts, used == 0), DType::i64));
  const auto spread = [&](const Tensor& values) {
    return gather_rows(values, model.parameter_of_chunk);
  };
  StepScalars each = step;
  each.counts = spread(logical_and(step.counts, used != 0));
  const auto* adam = std::get_if<AdamW>(&model.index->settings.optimizer);
  if (adam == nullptr) return each;
  const Tensor own_steps = cast(maximum(model.steps - missed, 1), DType::f64);
  // A parameter that has missed nothing gets the very bits that it would with one count for all.
  const auto corrected = [&](const Tensor& usual, const Tensor& own) {
    return spread(where(missed == 0, usual, cast(own, DType::f32)));
  };
  each.size =
      corrected(step.size, cast(model.rate, DType::f64) / (1 - pow(adam->beta1, own_steps)));
  each.second_scale = corrected(step.second_scale, 1 / sqrt(1 - pow(adam->beta2, own_steps)));
  return each;
}

// 0, or NaN if the step has left a value in a buffer that is not finite, and was not so before.
Tensor spoilt_part(const ModelState::Buffers& buffers) {
  const auto& [live, kept] = buffers;
  const Tensor is_as_it_was =
      logical_or(live == kept, kept != kept);  // NOLINT(misc-redundant-expression)
  return cast(sum(where(is_as_it_was, 0, live * 0)), DType::f32);
}

void assign_if(const Tensor& counts, const Tensor& to, const Tensor& value) {
  where(counts, value, to, into(to));
}

Value weight_decay_of(const ModelState& model) {
  return model.weight_decays.defined() ? Value(model.weight_decays)
                                       : Value(model.index->settings.usual().weight_decay);
}

Tensor times_rate_factor(const ModelState& model, const Tensor& x) {
  return model.rate_factors.defined() ? x * model.rate_factors : x;
}

void update_by(const Sgd& sgd, const ModelState& model, const Tensor& gradient,
               const StepScalars& step) {
  const FlatIndex& index = *model.index;
  const Tensor weights = index.trained(model.master), velocity = index.trained(model.moments[0]);
  const Tensor rate = times_rate_factor(model, model.rate);
  Tensor mean = gradient * step.factor;
  if (sgd.weight_decay != 0 || model.weight_decays.defined())
    mean = axpby(1, mean, weight_decay_of(model), weights);
  assign_if(step.counts, velocity, axpby(sgd.momentum, velocity, 1, std::exchange(mean, {})));
  assign_if(step.counts, weights, weights - (rate * velocity));
}

void update_by(const AdamW& adam, const ModelState& model, const Tensor& gradient,
               const StepScalars& step) {
  const FlatIndex& index = *model.index;
  const Tensor weights = index.trained(model.master);
  const Tensor first = index.trained(model.moments[0]), second = index.trained(model.moments[1]);
  const Tensor size = times_rate_factor(model, step.size);
  const Tensor kept = 1 - (times_rate_factor(model, model.rate) * weight_decay_of(model));
  {
    const Tensor mean = gradient * step.factor;
    assign_if(step.counts, first, axpby(adam.beta1, first, 1 - adam.beta1, mean));
    assign_if(step.counts, second, axpby(adam.beta2, second, 1 - adam.beta2, mean * mean));
  }
  assign_if(
      step.counts, weights,
      (weights * kept) - (first * size / ((sqrt(second) * step.second_scale) + adam.epsilon)));
}

}  // namespace

Update::Update(const ModelState& model, Tensor gradient)
    : model(&model), gradient(std::move(gradient)), loss_and_items(slice(model.gradient, 0, 0, 2)) {
  Tensors made{model.gradient};
  if (model.index->shards > 1) made.push_back(model.index->trained(this->gradient));
  for (const auto& [type, each] : model.buffers) made.push_back(each.live);
  latch_failure(model.latch, made);
  norm = troupe::norm(model.index->trained_here_alone(this->gradient));
  for (const auto& [type, each] : model.buffers) {
    if (is_floating(type)) norm = norm + spoilt_part(each);
  }
}

void Update::apply() const {
  const FlatIndex& index = *model->index;
  StepScalars step = decide(*this);
  // These come first: a program is cut where the shards' weights can be gathered.
  for (const auto& [type, each] : model->buffers) assign_if(step.counts, each.kept, each.live);
  model->put_buffers_back();
  if (used.defined() && used.count() != 0) step = for_each_chunk(step, *model, used);
  std::visit([&](const auto& kind) { update_by(kind, *model, index.trained(gradient), step); },
             index.settings.optimizer);
  if (index.settings.compute != DType::f32 && !index.gathers_compute())
    copy_(index.trained(model->compute), index.trained(model->master));
}

void join_updates(const Group& group, std::span<Update> updates) {
  Tensors sums;
  for (const Update& update : updates) {
    const Tensor& sum = sums.emplace_back(update.model->worker.zeros({joined_numbers}, DType::f64));
    copy_(select(sum, 0, 0), update.model->latch);
    if (update.is_duplicate) continue;
    const Tensor wide = cast(update.norm, DType::f64);
    mul(wide, wide, into(select(sum, 0, 1)));
    copy_(slice(sum, 0, 2, 4), update.loss_and_items);
  }
  sum_gradients(group, sums);
  for (std::size_t i = 0; i < updates.size(); ++i) {
    copy_(updates[i].model->latch, select(sums[i], 0, 0) != 0);
    updates[i].norm = cast(sqrt(select(sums[i], 0, 1)), DType::f32);
    updates[i].loss_and_items = cast(slice(sums[i], 0, 2, 4), DType::f32);
  }
}

void fail_joined_updates(const Group& group, const ModelStates& models) {
  Tensors sums;
  for (const ModelState* model : models)
    sums.push_back(cast(slice(model->gradient, 0, 0, joined_numbers), DType::f64));
  sum_gradients(group, sums);
}

void seal_update(const ModelState& model, const Tensor& steps_before) {
  add_(model.unsealed_steps, model.steps - steps_before);
  Tensors written = model.persistent();
  if (!model.index->gathers_compute()) written.push_back(model.compute);
  // This fails if any of them has.
  const Tensor outcome = model.worker.zeros({});
  latch_failure(outcome, written);
  where(outcome >= 0, 0, model.unsealed_steps, into(model.unsealed_steps));
}

}  // namespace troupe::detail
