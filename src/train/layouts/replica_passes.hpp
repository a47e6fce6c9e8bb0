// One replica's passes over one shard, for those of its stages that are in this process.
#pragma once

#include "train/layered_model.hpp"
#include "train/layouts/stage_weights.hpp"
#include "train/model_calls.hpp"

namespace troupe::detail {

/// It is told of every pass, also of those in other processes, in the schedule's order. A shard
/// with fewer rows than there are micro-batches leaves out the first of those.
class ReplicaPasses {
 public:
  /// What all replicas share.
  struct Common {
    const LayeredModel& model;
    const ModelGrid& grid;
    const ModelCalls& calls;
    const PassOrder& order;
    /// Null unless the weights are sharded.
    WeightShards* shards;
  };

  /// `number` counts the replicas here that have rows.
  ReplicaPasses(const Common& common, std::size_t number, std::size_t member, const Tensors& shard,
                const RowCounts& rows);

  std::size_t member() const { return member_; }
  /// Takes its first micro-batch through all stages, ahead of the schedule.
  void lead();
  /// Returns what another process has to know to receive the results.
  std::vector<std::int64_t> compute(const Pass& pass);
  /// `told` is what that returned there.
  void hand_over(const Pass& pass, std::span<const std::int64_t> told = {});

 private:
  /// From a forward pass to the end of its backward pass.
  struct Held {
    TracedPass pass;
    std::vector<std::optional<Group>> output_groups{};
  };
  /// What goes from one stage to the next. Only between processes does it have forms.
  struct Handed {
    std::vector<TensorForm> forms{};
    std::vector<bool> is_traced{};
  };
  struct MicroBatchState {
    /// What its latest pass has given.
    Tensors flowing;
    RowCounts rows;
    /// What an earlier stage's call has left in the `ModelWatch`.
    std::vector<ModelWatch::UnevenLoss> uneven_losses;
    /// By stage. The second is what that stage has got.
    std::vector<std::optional<Held>> held;
    std::vector<Handed> handed;
    /// Of its forward passes so far.
    std::vector<std::uint64_t> marks;
  };
  /// How many micro-batches have begun each third of one stage's work.
  struct Progress {
    int forwards = 0, inputs = 0, weights = 0;
  };

  bool is_due(const Pass& pass) const {
    return pass.micro_batch > first_ ||
           (pass.micro_batch == first_ && !(pass.is_forward() && has_led_));
  }
  bool is_last(const Pass& pass) const { return pass.stage + 1 == std::ssize(stages_); }
  bool completes(int count) const { return weights_.is_by_micro_batch() || count == pieces_; }
  void cut(Tensors shard, const RowCounts& rows);
  void forward(const Pass& pass);
  void note_use(const StagePlan::Use& use, std::size_t parameter) const;
  void put_header(const TracedPass& pass, const Losses& outcome, const RowCounts& rows) const;
  std::vector<std::int64_t> describe_outputs(const Pass& pass);
  void send_input_gradients(const Pass& pass);
  void send_weight_gradients(const Pass& pass);
  void hand_onward(const Pass& pass, std::span<const std::int64_t> told);
  void hand_back(const Pass& pass);

  const LayeredModel& model_;
  const ModelGrid& grid_;
  const std::vector<StagePlan::Stage>& stages_;
  const ModelCalls& calls_;
  StageLinks links_;
  std::size_t first_call_, member_;
  bool has_halves_, has_led_ = false;
  /// How many micro-batches have rows, and the first of them.
  int pieces_, first_;
  std::vector<MicroBatchState> micro_batches_;
  std::vector<Progress> progress_;
  StageWeights weights_;
};

}  // namespace troupe::detail
