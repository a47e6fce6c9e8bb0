// One replica's weights as its stages' passes get them, and what becomes of their gradients.
#pragma once

#include "train/layouts/reducer.hpp"
#include "train/layouts/stage_links.hpp"
#include "train/layouts/weight_shards.hpp"

namespace troupe::detail {

/// It lasts for one step. A stage borrows a copy of an earlier stage's weight, and gives back its
/// gradient.
class StageWeights {
 public:
  /// `reducer` is null in an evaluation, and `shards` unless the weights are sharded.
  StageWeights(const ModelGrid& grid, Reducer* reducer, WeightShards* shards, std::size_t member);

  /// So that every backward pass can add to them.
  void zero_gradients() const;

  /// For a forward pass, by its stage's uses.
  std::vector<PassInput> inputs(const Pass& pass);
  /// What the stage's layers may not write.
  Tensors read_only(int stage) const;

  /// Whether each micro-batch has gradients of its own. Otherwise later ones add to the first's.
  bool is_by_micro_batch() const { return shards_ != nullptr; }
  void before_backward(const Pass& pass, Pullback& pullback);
  /// These three are for a backward pass after which the gradients are complete. The last is also
  /// for one in another process.
  void note_complete(const Pass& pass, std::size_t use, const Tensor& gradient);
  void after_complete(const Pass& pass);
  void return_borrowed(int stage);

 private:
  const Group& group_of(std::size_t part) const { return grid_.stage_group(member_, part); }
  bool is_trained(const StagePlan::Use& use) const;
  PassInput owned(const StagePlan::Use& use, int micro_batch) const;
  Tensor room_for_gradient(const StagePlan::Use& use, const PassInput& input) const;
  void set_ready(std::size_t owner, std::size_t parameter) const;

  const ModelGrid& grid_;
  StageLinks links_;
  Reducer* reducer_;
  WeightShards* shards_;
  std::size_t member_;
  /// By stage and use: those that stay the same in all of the step's passes.
  std::vector<std::vector<PassInput>> lasting_;
  /// By name: gradients that have yet to go back, and those that have.
  NamedTensors owed_;
  std::map<std::string, Tensors> returned_;
};

}  // namespace troupe::detail
