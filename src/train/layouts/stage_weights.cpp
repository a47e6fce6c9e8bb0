// Where a stage is a group, a weight is put together from the same parameter of each of its parts.
#include "train/layouts/stage_weights.hpp"

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"

namespace troupe::detail {

StageWeights::StageWeights(const ModelGrid& grid, Reducer* reducer, WeightShards* shards,
                           std::size_t member)
    : grid_(grid), links_(grid, member), reducer_(reducer), shards_(shards), member_(member) {
  for (const StagePlan::Stage& stage : grid.plan.stages) {
    std::vector<PassInput>& own = lasting_.emplace_back(stage.uses.size());
    for (std::size_t i = 0; i < own.size(); ++i) {
      const StagePlan::Use& use = stage.uses[i];
      const bool is_borrowed = use.user != use.owner;
      const std::size_t owner = grid.plan.stage_of(use.owner), user = grid.plan.stage_of(use.user);
      if ((is_borrowed || shards == nullptr) && links_.is_here(owner))
        own[i] = owned(use, WeightShards::whole_step);
      if (!is_borrowed) continue;
      own[i].value =
          links_.move(own[i].value, owner, user, links_.form_of(use, /*of_gradient=*/false));
      own[i].is_traced = is_trained(use) && links_.is_here(user);
      own[i].parameter = grid.parts[use.owner].index->find_parameter(use.name).value_or(0);
      own[i].destination = room_for_gradient(use, own[i]);
    }
  }
}

bool StageWeights::is_trained(const StagePlan::Use& use) const {
  const FlatIndex& index = *grid_.parts[use.owner].index;
  return reducer_ != nullptr && index.find_parameter(use.name) &&
         !index.entry_named(use.name).treatment.frozen;
}

void StageWeights::zero_gradients() const {
  for (std::size_t part = 0; part < grid_.parts.size(); ++part) {
    if (const ModelState* copy = grid_.find(member_, part))
      fill_(slice(copy->gradient, 0, FlatIndex::chunk, copy->gradient.count()), 0);
  }
  for (std::size_t stage = 0; stage < lasting_.size(); ++stage) {
    for (std::size_t i = 0; i < lasting_[stage].size(); ++i) {
      const StagePlan::Use& use = grid_.plan.stages[stage].uses[i];
      if (use.user == use.owner || !lasting_[stage][i].is_traced) continue;
      for (const Tensor& part : raw_parts(lasting_[stage][i].destination)) fill_(part, 0);
    }
  }
}

PassInput StageWeights::owned(const StagePlan::Use& use, int micro_batch) const {
  const std::optional<std::size_t> parameter =
      shards_ != nullptr ? grid_.parts[use.owner].index->find_parameter(use.name) : std::nullopt;
  const auto of_part = [&](std::size_t part) {
    return parameter ? shards_->input(micro_batch, member_, part, *parameter)
                     : pass_input(grid_.at(member_, part), use.name);
  };
  PassInput input = of_part(use.owner);
  if (reducer_ == nullptr) input = {input.value};
  for (Tensor PassInput::* field : {&PassInput::value, &PassInput::destination}) {
    if (grid_.plan.tensor_workers > 1 && (input.*field).defined())
      input.*field =
          grid_.join(member_, use.name, [&](std::size_t part) { return of_part(part).*field; });
  }
  return input;
}

Tensor StageWeights::room_for_gradient(const StagePlan::Use& use, const PassInput& input) const {
  if (!input.is_traced) return {};
  Tensors rooms;
  for (const Tensor& part : raw_parts(input.value))
    rooms.push_back(part.worker().empty(part.shape()));
  return join_parts(group_of(use.user), input.value, rooms);
}

std::vector<PassInput> StageWeights::inputs(const Pass& pass) {
  std::vector<PassInput> all = lasting_[pass.stage];
  for (std::size_t i = 0; i < all.size(); ++i) {
    const StagePlan::Use& use = grid_.plan.stages[pass.stage].uses[i];
    if (is_by_micro_batch() && use.user == use.owner) all[i] = owned(use, pass.micro_batch);
    if (is_by_micro_batch() && use.user != use.owner)
      all[i].destination = room_for_gradient(use, all[i]);
  }
  return all;
}

Tensors StageWeights::read_only(int stage) const {
  const StagePlan::Stage& own = grid_.plan.stages[stage];
  Tensors all;
  for (std::size_t part = own.first_part; part < own.end_part; ++part)
    std::ranges::copy(grid_.at(member_, part).all_weights(), std::back_inserter(all));
  for (std::size_t i = 0; i < own.uses.size(); ++i) {
    const StagePlan::Use& use = own.uses[i];
    if (!grid_.plan.shared_by_stages.contains(use.name)) continue;
    // A sharded weight is read-only itself.
    const auto view = grid_.views(member_).find(use.name);
    if (use.user != use.owner) {
      all.push_back(lasting_[stage][i].value);
    } else if (view != grid_.views(member_).end()) {
      all.push_back(view->second);
    }
  }
  return all;
}

void StageWeights::before_backward(const Pass& pass, Pullback& pullback) {
  if (shards_ != nullptr) shards_->gather_again(pass, member_, pullback);
}

void StageWeights::note_complete(const Pass& pass, std::size_t use, const Tensor& gradient) {
  const StagePlan::Use& own = grid_.plan.stages[pass.stage].uses[use];
  if (own.user != own.owner) {
    owed_[own.name] = gradient;
    return;
  }
  for (const Tensor& term : std::exchange(returned_[own.name], {})) add_(gradient, term);
  const FlatIndex& index = *grid_.parts[own.owner].index;
  const std::size_t parameter = index.find_parameter(own.name).value_or(0);
  for (std::size_t i = 0; shards_ != nullptr && i < grid_.plan.tensor_workers; ++i)
    shards_->pad(pass.micro_batch, member_, own.owner + i, parameter);
  if (grid_.plan.tensor_workers == 1 || index.parameters[parameter].is_split())
    set_ready(own.owner, parameter);
}

// Each copy of a replicated weight has the gradient of its own uses. Those are added up together.
void StageWeights::after_complete(const Pass& pass) {
  const StagePlan::Stage& stage = grid_.plan.stages[pass.stage];
  if (!is_by_micro_batch()) lasting_[pass.stage].clear();
  if (grid_.plan.tensor_workers == 1) return;
  const FlatIndex& index = *grid_.parts[stage.first_part].index;
  std::vector<Tensors> sums;
  for (std::size_t part = stage.first_part; part < stage.end_part; ++part) {
    const Tensors own = shards_ != nullptr
                            ? shards_->replicated_gradients(pass.micro_batch, member_, part)
                            : Tensors{index.replicated().of(grid_.at(member_, part).gradient)};
    sums.resize(own.size());
    for (std::size_t i = 0; i < own.size(); ++i) sums[i].push_back(own[i]);
  }
  for (const Tensors& each : sums) sum_gradients(group_of(stage.first_part), each);
  for (std::size_t i = 0; i < index.parameters.size(); ++i) set_ready(stage.first_part, i);
}

void StageWeights::set_ready(std::size_t owner, std::size_t parameter) const {
  for (std::size_t i = 0; i < grid_.plan.tensor_workers; ++i)
    reducer_->set_ready(member_, owner + i, parameter);
}

void StageWeights::return_borrowed(int stage) {
  for (const StagePlan::Use& use : grid_.plan.stages[stage].uses) {
    if (use.user == use.owner || !is_trained(use)) continue;
    const Tensor term =
        links_.move(std::exchange(owed_[use.name], {}), stage, grid_.plan.stage_of(use.owner),
                    links_.form_of(use, /*of_gradient=*/true));
    if (term.defined()) returned_[use.name].push_back(term);
  }
}

}  // namespace troupe::detail
