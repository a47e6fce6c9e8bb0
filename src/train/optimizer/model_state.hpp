// What one worker holds of a model: a copy of all of it, or of a part.
#pragma once

#include "api/grad/pullback.hpp"
#include "train/optimizer/flat_index.hpp"

namespace troupe::detail {

/// For `read_only`.
inline constexpr const char* trainers_weight =
    "a trainer's weight, of which there may be other copies; change it with set_weight";

/// Every parameter and buffer is a view of a few flat tensors.
struct ModelState {
  /// The model writes `live`. A step that counts makes that the one that is `kept`.
  struct Buffers {
    Tensor live, kept;
  };

  /// It starts as zeros.
  ModelState(const Worker& worker, std::shared_ptr<const FlatIndex> shared_index, int replica = 0);

  /// What lasts from step to step. Without the shards, it is what all replicas have alike.
  Tensors persistent(bool with_shards = true) const;
  /// It holds nothing that the first replica does not.
  bool is_duplicate() const { return replica != shard; }
  /// Every tensor that has weights.
  Tensors all_weights() const { return {compute, master, columns[FlatIndex::frozen_column]}; }
  /// Of one of the two columns that have weights, in the compute type.
  const Tensor& compute_weights(std::size_t column) const {
    return column == FlatIndex::master_column ? compute : columns[column];
  }
  /// Where the weights are sharded: what it has of a bucket of those.
  Tensor piece_of_weights(std::size_t bucket) const {
    const std::size_t column = index->weights_column(bucket);
    return index->columns[column].holding(index->buckets[bucket]).of(compute_weights(column));
  }
  void put_buffers_back() const;
  Future<OptimizerStats> stats() const;

  Worker worker;
  std::shared_ptr<const FlatIndex> index;
  /// Its rank among the copies, and which shard it is.
  int replica, shard;
  /// By the index's columns. The first is `master`.
  Tensors columns;
  /// In f32 with one shard, `compute` is `master` itself. So it is where the weights are sharded:
  /// then it and the gradient are a shard too. The gradient ends with the trained parameters.
  Tensor master, compute, gradient;
  std::map<DType, Buffers> buffers;
  /// For each chunk of the shard's trained parameters. Undefined if all have their rule's decay,
  /// and the plain rate.
  Tensor weight_decays, rate_factors;
  /// For each such chunk, its parameter's number.
  Tensor parameter_of_chunk;

  /// i64 [3]: the steps that have counted, those that were skipped, and the latest of those in a
  /// row.
  Tensor tallies;
  /// i64, by parameter: how many of the steps that have counted have left it alone.
  Tensor missed_steps;
  /// These are scalars. `steps` is a view of the tallies.
  Tensor rate, steps, gradient_norm;
  /// Not 0 if an update has counted, and is not known to be complete. See `seal_update`.
  Tensor unsealed_steps;
  /// In f64, the sum of the headers of the steps that have counted.
  Tensor header_sums;
  /// It is 1 from a step that has failed on the device until its error is cleared. No update counts
  /// then.
  Tensor latch;

  /// By parameter. A frozen one's gradient has no memory until it is written. These three are empty
  /// where the weights are sharded.
  Tensors weight_views, gradient_views;
  /// The weights as users get them.
  Tensors read_only_views;
  Tensors buffer_views;
};

using ModelStates = std::vector<const ModelState*>;

/// Adds the weights that are not frozen, and the tensors that they started from.
void note_trained(TrainedTensors& trained, const ModelStates& models,
                  const std::vector<Parameter>& parameters, const Settings& settings);

/// Clears the failures of the steps so far, and lets later ones count. If there were any, the
/// gradients and `others` become zeros.
ClearedError clear_step_errors(const ModelStates& models, const Tensors& others = {});

}  // namespace troupe::detail
