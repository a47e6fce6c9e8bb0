// An element-wise rule works on whole flat tensors, so all of its ops fuse into one kernel.
#include "train/optimizer/update.hpp"

#include <algorithm>
#include <cmath>

#include <troupe/troupe.hpp>

#include "train/optimizer/rule_call.hpp"

namespace troupe::detail {
namespace {

// The latch and the norm's square come before the header.
constexpr std::int64_t joined_numbers = 2;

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

// A section's part of a shard that starts at `first`, as rows of one chunk each.
Tensor chunks_of(const Tensor& shard, const FlatIndex& index, Span section,
                 std::int64_t first = 0) {
  const Span own = index.in_shard({section.begin - first, section.end - first});
  return reshape(own.of(shard), {own.size() / FlatIndex::chunk, FlatIndex::chunk});
}

std::size_t position_in(const Group& group, const ModelState& model) {
  return std::ranges::find(group.workers(), model.worker) - group.workers().begin();
}

}  // namespace

Update::Update(const ModelState& model, Tensor gradient, std::int64_t header_size)
    : model(&model),
      gradient(std::move(gradient)),
      header(slice(model.gradient, 0, 0, header_size)) {
  Tensors made{model.gradient};
  if (model.index->shards > 1) made.push_back(model.index->trained(this->gradient));
  for (const auto& [type, each] : model.buffers) made.push_back(each.live);
  latch_failure(model.latch, made);
  norm = troupe::norm(model.index->trained_here_alone(this->gradient));
  for (const auto& [type, each] : model.buffers) {
    if (is_floating(type)) norm = norm + spoilt_part(each);
  }
}

void Update::decide(const Tensor& used) {
  step_ = decide_step({model->steps, slice(model->tallies, 0, 1, 3), model->gradient_norm,
                       slice(model->header_sums, 0, 0, header.count())},
                      {norm, model->latch, model->rate, header,
                       model->index->settings.clip_norm.value_or(INFINITY)});
  // These come first: a program is cut where the shards' weights can be gathered.
  for (const auto& [type, each] : model->buffers) assign_if(step_.counts, each.kept, each.live);
  model->put_buffers_back();
  if (!used.defined() || used.count() == 0) return;
  add_(model->missed_steps, cast(logical_and(step_.counts, used == 0), DType::i64));
  counts_ = logical_and(step_.counts, used != 0);
  numbers_ = cast(maximum(model->steps - model->missed_steps, 1), DType::f32);
}

void Update::apply(const FlatIndex::Section& section) const {
  const FlatIndex& index = *model->index;
  const UpdateRule& rule = index.settings.rules[section.rule];
  // These have no row for the header.
  const auto by_chunk = [&](const Tensor& table) {
    const auto [begin, end] = index.in_shard(section);
    return slice(table, 0, (begin / FlatIndex::chunk) - 1, (end / FlatIndex::chunk) - 1);
  };
  const auto own_or = [&](const Tensor& by_parameter, const Tensor& common) {
    return by_parameter.defined() ? gather_rows(by_parameter, by_chunk(model->parameter_of_chunk))
                                  : common;
  };
  const Tensor counts = own_or(counts_, step_.counts), number = own_or(numbers_, step_.number);
  const Tensor weights = chunks_of(model->master, index, section);
  Tensors state;
  for (std::size_t i = 0; i < rule.state.size(); ++i)
    state.push_back(
        chunks_of(model->columns[section.first_column + i], index, section, section.begin));
  const bool has_groups = model->rate_factors.defined();
  const Updated updated = call_rule(
      rule,
      {weights, chunks_of(gradient, index, section) * step_.factor, state,
       has_groups ? model->rate * by_chunk(model->rate_factors) : model->rate,
       has_groups ? Value(by_chunk(model->weight_decays)) : Value(rule.weight_decay.value_or(0)),
       number});
  for (std::size_t i = 0; i < state.size(); ++i) assign_if(counts, state[i], updated.state[i]);
  assign_if(counts, weights, updated.weights);
}

Updated Update::call_for(std::size_t parameter, const Tensors& whole) const {
  const auto& [weight_decay, rate_factor, frozen, rule] =
      model->index->parameters[parameter].treatment;
  return call_rule(model->index->settings.rules[rule],
                   {whole[0], whole[1] * step_.factor, Tensors(whole.begin() + 2, whole.end()),
                    rate_factor == 1 ? model->rate : model->rate * rate_factor, weight_decay,
                    numbers_.defined() ? select(numbers_, 0, static_cast<std::int64_t>(parameter))
                                       : step_.number});
}

void Update::keep(const FlatIndex::Section& section, std::size_t parameter,
                  const Updated& own) const {
  const FlatIndex& index = *model->index;
  const Tensor counts =
      counts_.defined() ? select(counts_, 0, static_cast<std::int64_t>(parameter)) : step_.counts;
  const auto write = [&](std::size_t column, const Tensor& values) {
    const auto [place, share] = index.share_of(parameter, index.columns[column], model->shard);
    const Tensor to = place.of(model->columns[column]);
    // In the shape that the rule's ops have, so that it fuses with them.
    if (share.size() == values.count())
      return assign_if(counts, reshape(to, values.shape()), values);
    assign_if(counts, to, share.of(reshape(values.is_contiguous() ? values : clone(values), {-1})));
  };
  for (std::size_t i = 0; i < own.state.size(); ++i) write(section.first_column + i, own.state[i]);
  write(FlatIndex::master_column, own.weights);
}

void Update::follow(const FlatIndex::Section& section) const {
  const FlatIndex& index = *model->index;
  const Tensor weights = chunks_of(model->master, index, section);
  if (const std::optional<double> decay = index.settings.average_decay) {
    // As PyTorch's, it starts from the first step's weights.
    const Tensor average = chunks_of(model->columns.back(), index, section);
    assign_if(step_.counts, average,
              where(step_.number == 1, weights, average + ((weights - average) * (1 - *decay))));
  }
  if (index.settings.compute != DType::f32 && !index.gathers_compute())
    copy_(chunks_of(model->compute, index, section), weights);
}

void join_updates(const Group& group, std::span<Update> updates) {
  const std::int64_t size = joined_numbers + updates[0].header.count();
  Tensors sums(group.workers().size());
  for (const Update& update : updates) {
    const Tensor own = update.model->worker.zeros({size}, DType::f64);
    copy_(select(own, 0, 0), update.model->latch);
    if (!update.model->is_duplicate()) {
      const Tensor wide = cast(update.norm, DType::f64);
      mul(wide, wide, into(select(own, 0, 1)));
      copy_(slice(own, 0, joined_numbers, size), update.header);
    }
    Tensor& sum = sums[position_in(group, *update.model)];
    sum = sum.defined() ? add_(sum, own) : own;
  }
  sum_gradients(group, sums);
  for (Update& update : updates) {
    const Tensor& sum = sums[position_in(group, *update.model)];
    copy_(update.model->latch, select(sum, 0, 0) != 0);
    update.norm = cast(sqrt(select(sum, 0, 1)), DType::f32);
    update.header = cast(slice(sum, 0, joined_numbers, size), DType::f32);
  }
}

void fail_joined_updates(const Group& group, const ModelStates& models, std::int64_t header_size) {
  Tensors sums(group.workers().size());
  for (const ModelState* model : models)
    sums[position_in(group, *model)] =
        cast(slice(model->gradient, 0, 0, joined_numbers + header_size), DType::f64);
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
