// The first member to ask for a bucket gathers it for all.
#include "train/layouts/weight_shards.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {

WeightShards::WeightShards(const ModelGrid& grid, std::vector<Pass> passes)
    : grid_(grid), passes_(std::move(passes)), has_sum_(grid.parts.size()) {
  if (grid.crosses_processes()) order_.emplace(trainer_name, grid.everyone);
  if (!is_evaluation()) float8_ = std::vector<Float8Shards>(grid.parts.begin(), grid.parts.end());
  if (!order_) return;
  for (const StagePlan::Stage& stage : grid.plan.stages) {
    for (const StagePlan::Use& use : stage.uses) {
      const std::optional<std::size_t> parameter =
          grid.parts[use.owner].index->find_parameter(use.name);
      if (use.user == use.owner || !parameter) continue;
      for (std::size_t part = use.owner; part < use.owner + grid.plan.tensor_workers; ++part)
        gathered(whole_step, &Round::forward, part, grid.parts[part].index->bucket_of(*parameter));
    }
  }
}

void WeightShards::begin_pass() {
  const Pass& pass = passes_[begun_++];
  const StagePlan::Stage& stage = grid_.plan.stages[pass.stage];
  for (std::size_t part = stage.first_part;
       order_ && pass.kind != PassKind::weight_gradients && part < stage.end_part; ++part) {
    for (std::size_t bucket = 0; bucket < grid_.parts[part].index->buckets.size(); ++bucket)
      gathered(pass.micro_batch, pass.is_forward() ? &Round::forward : &Round::backward, part,
               bucket);
  }
}

void WeightShards::end_pass() {
  const Pass& pass = passes_[ended_++];
  const StagePlan::Stage& stage = grid_.plan.stages[pass.stage];
  for (std::size_t part = stage.first_part; part < stage.end_part; ++part) {
    if (pass.gives_inputs()) round(pass.micro_batch, part).backward.clear();
    if (pass.gives_weights()) scatter(part, std::move(round(pass.micro_batch, part).gradients));
    if (pass.gives_weights() || is_evaluation()) rounds_.erase({pass.micro_batch, part});
  }
}

void WeightShards::finish() {
  if (order_) order_->end(/*has_failed=*/false);
}

void WeightShards::abandon() {
  if (!order_) return;
  rounds_.clear();
  while (ended_ < passes_.size()) begun_ == ended_ ? begin_pass() : end_pass();
  if (order_) order_->end(/*has_failed=*/true);
}

WeightShards::Round& WeightShards::round(int micro_batch, std::size_t part) {
  const auto [found, is_new] = rounds_.try_emplace({micro_batch, part});
  const std::size_t count = grid_.parts[part].index->buckets.size();
  if (is_new)
    found->second = {Buckets(count), Buckets(count), Buckets(count, Tensors(grid_.members()))};
  return found->second;
}

const Tensors& WeightShards::gathered(int micro_batch, Buckets Round::* direction, std::size_t part,
                                      std::size_t bucket) {
  Round& own = round(micro_batch, part);
  Tensors& wholes = (own.*direction)[bucket];
  if (!wholes.empty()) return wholes;
  const ModelPart& owner = grid_.parts[part];
  Tensors shards;
  for (const ModelState& copy : owner.copies) {
    shards.push_back(copy.piece_of_weights(bucket));
    wholes.push_back(
        copy.worker.empty({owner.index->buckets[bucket].size()}, copy.compute.dtype()));
  }
  gather_weights(owner.group, shards, wholes, /*floats=*/true);
  if (!float8_.empty())
    std::ranges::copy(float8_[part].gather(bucket, wholes), std::back_inserter(own.float8_copies));
  return wholes;
}

const Tensor& WeightShards::gradient(int micro_batch, std::size_t member, std::size_t part,
                                     std::size_t bucket) {
  const ModelState& copy = grid_.at(member, part);
  Tensor& own = round(micro_batch, part).gradients[bucket][member];
  if (!own.defined()) own = copy.worker.empty({copy.index->buckets[bucket].size()});
  return own;
}

PassInput WeightShards::input(int micro_batch, std::size_t member, std::size_t part,
                              std::size_t parameter) {
  const FlatIndex& index = *grid_.parts[part].index;
  const FlatIndex::Entry& entry = index.parameters[parameter];
  const std::size_t bucket = index.bucket_of(parameter);
  const std::int64_t first = index.buckets[bucket].begin;
  const Tensor& weights = gathered(micro_batch, &Round::forward, part, bucket)[member];
  const bool is_trained = !entry.treatment.frozen;
  if (is_trained) grid_.trained.add_copy(weights);
  return {read_only(entry.view(weights, first), trainers_weight), is_trained,
          is_trained ? entry.view(gradient(micro_batch, member, part, bucket), first) : Tensor(),
          parameter};
}

void WeightShards::gather_again(const Pass& pass, std::size_t member, Pullback& pullback) {
  const StagePlan::Stage& stage = grid_.plan.stages[pass.stage];
  for (std::size_t part = stage.first_part; part < stage.end_part; ++part) {
    Round& own = round(pass.micro_batch, part);
    for (std::size_t bucket = 0; bucket < own.forward.size(); ++bucket) {
      if (own.forward[bucket].empty()) continue;
      pullback.read_anew(std::exchange(own.forward[bucket][member], {}), [&] {
        return gathered(pass.micro_batch, &Round::backward, part, bucket)[member];
      });
    }
  }
}

void WeightShards::pad(int micro_batch, std::size_t member, std::size_t part,
                       std::size_t parameter) {
  const FlatIndex& index = *grid_.parts[part].index;
  const FlatIndex::Bucket& bucket = index.buckets[index.bucket_of(parameter)];
  const FlatIndex::Entry& entry = index.parameters[parameter];
  const auto next = std::ranges::upper_bound(bucket.parameters, parameter);
  const std::int64_t end =
      next != bucket.parameters.end() ? index.parameters[*next].offset : bucket.end;
  fill_(slice(gradient(micro_batch, member, part, index.bucket_of(parameter)), 0,
              entry.offset + entry.shape.count() - bucket.begin, end - bucket.begin),
        0);
}

Tensors WeightShards::replicated_gradients(int micro_batch, std::size_t member, std::size_t part) {
  const FlatIndex& index = *grid_.parts[part].index;
  Tensors all;
  for (std::size_t bucket = 0; bucket < index.trained_buckets().size(); ++bucket) {
    const std::vector<std::size_t>& parameters = index.buckets[bucket].parameters;
    if (!parameters.empty() && !index.parameters[parameters[0]].is_split())
      all.push_back(gradient(micro_batch, member, part, bucket));
  }
  return all;
}

void WeightShards::scatter(std::size_t part, Buckets gradients) {
  const ModelPart& owner = grid_.parts[part];
  const std::span buckets = owner.index->trained_buckets();
  const std::int64_t largest = std::ranges::max(buckets, {}, &Span::size).size();
  // For members that have had no rows in this micro-batch.
  Tensors zeros(grid_.members());
  std::vector<std::pair<Tensor, Tensor>> additions;
  for (std::size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    Tensors sums;
    for (std::size_t member = 0; member < grid_.members(); ++member) {
      const ModelState& copy = owner.copies[member];
      Tensor& own = gradients[bucket][member];
      if (!own.defined() && !zeros[member].defined()) zeros[member] = copy.worker.zeros({largest});
      if (!own.defined()) own = slice(zeros[member], 0, 0, buckets[bucket].size());
      const Tensor share = owner.index->in_shard(buckets[bucket]).of(copy.gradient);
      sums.push_back(has_sum_[part] ? additions.emplace_back(share, empty_like(share)).second
                                    : share);
    }
    scatter_gradients(owner.group, std::exchange(gradients[bucket], {}), sums, /*floats=*/true);
  }
  for (const auto& [share, sum] : additions) add_(share, sum);
  has_sum_[part] = true;
}

}  // namespace troupe::detail
