// Where a stage is a group, a weight is put together from the same parameter of each of its parts.
#include "train/layouts/stage_weights.hpp"

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"

namespace troupe::detail {

Tensor carry(const Tensor& tensor, const Group& to, Direction direction) {
  if (!tensor.defined()) return tensor;
  Tensors parts = raw_parts(tensor);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Worker& worker = to.workers()[i];
    if (parts[i].worker() == worker) continue;
    const StreamGuard guard(worker.side_stream(static_cast<int>(direction)));
    parts[i] = parts[i].to(worker);
  }
  return tensor.is_on_group() ? join_parts(to, tensor, std::move(parts)) : parts[0];
}

StageWeights::StageWeights(const ModelGrid& grid, Reducer& reducer, WeightShards* shards,
                           std::size_t member)
    : grid_(grid), reducer_(reducer), shards_(shards), member_(member) {
  for (const StagePlan::Stage& stage : grid.plan.stages) {
    std::vector<PassInput>& own = lasting_.emplace_back(stage.uses.size());
    for (std::size_t i = 0; i < own.size(); ++i) {
      const StagePlan::Use& use = stage.uses[i];
      const bool is_borrowed = use.user != use.owner;
      if (is_borrowed || shards == nullptr) own[i] = owned(use, WeightShards::whole_step);
      if (!is_borrowed) continue;
      own[i].value = carry(own[i].value, group_of(use.user), Direction::onward);
      own[i].destination = room_for_gradient(use, own[i]);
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
    has_trained_ = has_trained_ || all[i].is_traced;
  }
  return all;
}

Tensors StageWeights::read_only(int stage) const {
  const StagePlan::Stage& own = grid_.plan.stages[stage];
  Tensors all;
  for (std::size_t part = own.first_part; part < own.end_part; ++part)
    all.insert(all.end(), {grid_.at(member_, part).compute, grid_.at(member_, part).master});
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
    owed_.emplace_back(&own, gradient);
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
    reducer_.set_ready(member_, owner + i, parameter);
}

void StageWeights::return_borrowed() {
  for (const auto& [use, gradient] : std::exchange(owed_, {}))
    returned_[use->name].push_back(carry(gradient, group_of(use->owner), Direction::back));
}

}  // namespace troupe::detail
