// One thread sends every pass after those that it needs, and each copy right after the pass that
// makes it. Copies run on the receiver's side streams, so they overlap with its passes.
#include "train/layouts/staged_pass.hpp"

#include <algorithm>
#include <bit>

#include <troupe/troupe.hpp>

#include "pipeline/order.hpp"
#include "train/header.hpp"
#include "train/layouts/stage_weights.hpp"

namespace troupe::detail {
namespace {

// Sums of it are those of the whole.
Tensor on_first_worker(const Tensor& x) {
  if (!x.is_on_group()) return x;
  return (x.split_axis() ? sum(cast(x, DType::f32)) : x).parts()[0];
}

/// One replica's passes.
class ReplicaPasses {
 public:
  /// `number` counts the replicas that have rows. A shard with fewer rows than there are
  /// micro-batches leaves out the first of those.
  ReplicaPasses(const LayeredModel& model, const ModelGrid& grid, Reducer& reducer,
                WeightShards* shards, const ModelCalls& calls, std::size_t number,
                std::size_t member, const Tensors& shard, int micro_batches)
      : model_(model),
        grid_(grid),
        stages_(grid.plan.stages),
        reducer_(reducer),
        calls_(calls),
        first_call_(number * micro_batches),
        member_(member),
        first_(micro_batches -
               static_cast<int>(std::min<std::int64_t>(shard[0].size(0), micro_batches))),
        micro_batches_(micro_batches),
        weights_(grid, reducer, shards, member) {
    cut(shard);
  }

  /// Takes its first micro-batch through all stages, ahead of the schedule. That is each stage's
  /// first pass anyway.
  void lead() {
    for (int stage = 0; stage < std::ssize(stages_); ++stage) {
      compute({stage, first_, false});
      hand_over({stage, first_, false});
    }
    has_led_ = true;
  }

  void compute(const Pass& pass) {
    if (is_due(pass)) pass.backward ? backward(pass) : forward(pass);
  }

  void hand_over(const Pass& pass) {
    if (!is_due(pass)) return;
    MicroBatchState& piece = micro_batches_[pass.micro_batch];
    if (!pass.backward && !is_last_stage(pass)) {
      const Group& next = group_of(stages_[pass.stage + 1].first_part);
      for (PassInput& each : piece.onward) each.value = carry(each.value, next, Direction::onward);
    }
    if (!pass.backward || pass.stage == 0) return;
    const std::vector<std::optional<Group>>& sources = piece.held.back().output_groups;
    for (std::size_t i = 0; i < piece.output_gradients.size(); ++i) {
      if (const std::optional<Group>& source = sources[i])
        piece.output_gradients[i] = carry(piece.output_gradients[i], *source, Direction::back);
    }
    weights_.return_borrowed();
  }

 private:
  struct Held {
    TracedPass pass;
    std::vector<std::optional<Group>> output_groups{};
  };
  /// Of one micro-batch.
  struct MicroBatchState {
    /// What its latest pass has given.
    std::vector<PassInput> onward;
    Tensors output_gradients;
    /// Its rows of the shard.
    Tensors inputs;
    /// What an earlier stage's call has left in the `ModelWatch`.
    std::vector<ModelWatch::UnevenLoss> uneven_losses;
    /// By stage, from the forward pass to the backward pass.
    std::vector<Held> held;
    /// Of its forward passes so far.
    std::vector<std::uint64_t> marks;
  };

  const ModelState& state(std::size_t part) const { return grid_.at(member_, part); }
  const Group& group_of(std::size_t part) const { return grid_.stage_group(member_, part); }
  bool has_groups() const { return grid_.plan.tensor_workers > 1; }
  bool is_due(const Pass& pass) const {
    return pass.micro_batch > first_ ||
           (pass.micro_batch == first_ && (pass.backward || !has_led_));
  }
  bool is_last_stage(const Pass& pass) const { return pass.stage + 1 == std::ssize(stages_); }
  bool is_last_piece(const Pass& pass) const {
    return pass.micro_batch + 1 == std::ssize(micro_batches_);
  }

  void cut(Tensors shard) {
    for (Tensor& tensor : shard) tensor = has_groups() ? replicate(tensor, group_of(0)) : tensor;
    const std::int64_t rows = shard[0].size(0), pieces = std::ssize(micro_batches_) - first_;
    for (std::int64_t piece = 0; piece < pieces; ++piece) {
      MicroBatchState& own = micro_batches_[first_ + piece];
      for (const Tensor& tensor : shard) {
        own.inputs.push_back(
            pieces == 1 ? tensor
                        : slice(tensor, 0, rows * piece / pieces, rows * (piece + 1) / pieces));
        own.onward.push_back({own.inputs.back()});
      }
    }
  }

  void forward(const Pass& pass) {
    const StagePlan::Stage& stage = stages_[pass.stage];
    MicroBatchState& piece = micro_batches_[pass.micro_batch];
    std::vector<PassInput> inputs = weights_.inputs(pass);
    for (PassInput& each : std::exchange(piece.onward, {})) inputs.push_back(std::move(each));
    std::optional<Value> count;
    if (pass.stage == 0) calls_.watch.begin_call();
    calls_.watch.uneven_losses = std::move(piece.uneven_losses);
    calls_.enter(first_call_ + pass.micro_batch - first_);
    Held& held = piece.held.emplace_back(Held{TracedPass(
        inputs, weights_.read_only(pass.stage), grid_.trained,
        [&](const Tensors& values) { return model_.call(stage, values, count); }, piece.marks)});
    Pullback& pullback = held.pass.pullback;
    piece.marks.push_back(pullback.mark());
    calls_.note_pass(pullback);
    if (count && count->tensor() == nullptr)
      calls_.note(std::bit_cast<std::uint64_t>(count->scalar().real()));
    calls_.leave();
    for (const std::size_t input : held.pass.reached_inputs()) {
      for (std::size_t i = 0; input < stage.uses.size() && i < grid_.plan.tensor_workers; ++i)
        calls_.use.note(stage.uses[input].owner + i, inputs[input].parameter);
    }

    if (is_last_stage(pass))
      put_header(held.pass, count, piece.inputs, /*adds=*/pass.micro_batch > first_);
    piece.uneven_losses = std::exchange(calls_.watch.uneven_losses, {});
    if (is_last_stage(pass)) piece.uneven_losses.clear();
    for (std::size_t i = 0; !is_last_stage(pass) && i < pullback.outputs.size(); ++i) {
      const Tensor& output = pullback.outputs[i];
      piece.onward.push_back({output, pullback.is_traced(i)});
      held.output_groups.push_back(output.defined() ? std::optional(output.group()) : std::nullopt);
      require_of(trainer_name,
                 !output.defined() || !output.is_on_group() ||
                     output.group() == group_of(stage.first_part),
                 "a layer hands on a tensor that is on another group than its stage's");
    }
    pullback.outputs.clear();
    // The next micro-batch may write the buffers before this one's backward pass.
    for (std::size_t part = stage.first_part; !is_last_piece(pass) && part < stage.end_part;
         ++part) {
      for (const auto& [type, each] : state(part).buffers) pullback.keep_from(each.live);
    }
  }

  void put_header(const TracedPass& pass, const std::optional<Value>& given, const Tensors& inputs,
                  bool adds) const {
    pass.check_losses(trainer_name, weights_.has_trained());
    const Tensor& losses = pass.pullback.outputs[0];
    Value count = count_of_items(calls_.watch, pass.pullback, given, inputs);
    const ModelState& copy = state(stages_.back().first_part);
    if (count.tensor() != nullptr && count.tensor()->count() == 1)
      count = on_first_worker(*count.tensor());
    put_count(copy, count, adds);
    put_losses(copy,
               has_groups() ? carry(on_first_worker(losses), group_of(stages_.back().first_part),
                                    Direction::onward)
                            : losses,
               adds);
    if (!adds && grid_.crosses_processes()) put_latch(copy);
  }

  void backward(const Pass& pass) {
    const StagePlan::Stage& stage = stages_[pass.stage];
    MicroBatchState& piece = micro_batches_[pass.micro_batch];
    for (std::size_t part = stage.first_part; is_last_piece(pass) && part < stage.end_part; ++part)
      reducer_.set_header_ready(member_, part);
    TracedPass& traced = piece.held.back().pass;
    weights_.before_backward(pass, traced.pullback);
    const bool is_apart = weights_.is_by_micro_batch(), completes = is_apart || is_last_piece(pass);
    const Tensors gradients = traced.backward(std::exchange(piece.output_gradients, {}),
                                              /*adds=*/!is_apart && pass.micro_batch > first_,
                                              [&](std::size_t input, const Tensor& gradient) {
                                                if (completes && input < stage.uses.size())
                                                  weights_.note_complete(pass, input, gradient);
                                              });
    piece.held.pop_back();
    if (completes) weights_.after_complete(pass);
    piece.output_gradients.assign(gradients.begin() + std::ssize(stage.uses), gradients.end());
  }

  const LayeredModel& model_;
  const ModelGrid& grid_;
  const std::vector<StagePlan::Stage>& stages_;
  Reducer& reducer_;
  const ModelCalls& calls_;
  std::size_t first_call_, member_;
  bool has_led_ = false;
  /// The first micro-batch that has rows.
  int first_;
  std::vector<MicroBatchState> micro_batches_;
  StageWeights weights_;
};

std::vector<Pass> passes_for(const ModelGrid& grid, MicroBatching batching) {
  return training_order(static_cast<int>(grid.plan.stages.size()), batching.pieces,
                        batching.schedule);
}

}  // namespace

bool send_staged_passes(const LayeredModel& model, const ModelGrid& grid, MicroBatching batching,
                        const Batch& batch, Reducer& reducer, const ModelCalls& calls) {
  // Then every process has the same passes, in the same order.
  const bool is_in_step = grid.shards_across_processes();
  std::int64_t most_rows = 0;
  for (const Tensors& shard : batch) most_rows = std::max(most_rows, shard[0].size(0));
  if (!is_in_step)
    batching.pieces = static_cast<int>(std::min<std::int64_t>(batching.pieces, most_rows));
  const std::vector<Pass> passes = passes_for(grid, batching);
  std::optional<WeightShards> shards;
  if (grid.shards_weights()) shards.emplace(grid, passes);
  try {
    std::vector<ReplicaPasses> replicas;
    for (std::size_t member = 0; member < batch.size(); ++member) {
      if (batch[member][0].size(0) == 0) continue;
      replicas.emplace_back(model, grid, reducer, shards ? &*shards : nullptr, calls,
                            replicas.size(), member, batch[member], batching.pieces);
      if (replicas.size() > 1 || is_in_step) continue;
      replicas[0].lead();
      if (calls.replay_if_vouched()) return false;
    }
    for (const Pass& pass : passes) {
      if (shards) shards->begin_pass();
      // A collective cannot move up past a copy, so all of a pass's come before its copies.
      for (ReplicaPasses& replica : replicas) replica.compute(pass);
      if (shards) shards->end_pass();
      for (ReplicaPasses& replica : replicas) replica.hand_over(pass);
    }
  } catch (...) {
    if (shards) shards->abandon();
    throw;
  }
  if (shards) shards->finish();
  return true;
}

void abandon_staged_passes(const ModelGrid& grid, MicroBatching batching) {
  WeightShards(grid, passes_for(grid, batching)).abandon();
}

}  // namespace troupe::detail
