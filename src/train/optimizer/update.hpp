// One step of an optimiser, as ordinary ops.
#pragma once

#include <troupe/collectives.hpp>

#include "api/internal.hpp"
#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// The update of what one worker holds of one part. Its methods are called in their order.
class Update {
 public:
  /// Sets the model's latch if the gradient or the buffers turn out to have failed. `gradient` is
  /// the model's, or with several shards, its shard of their sum. The header has so many numbers.
  Update(const ModelState& model, Tensor gradient, std::int64_t header_size);

  /// Has the device decide whether the step counts, and keeps the buffers if so. `used` is not 0
  /// for each parameter that the step has used, or undefined if every step has used every one.
  void decide(const Tensor& used);
  /// For a section whose rule is element-wise.
  void apply(const FlatIndex::Section& section) const;
  /// For a parameter whose rule is not. `whole` has its weights, its gradient's sum and its state.
  Updated call_for(std::size_t parameter, const Tensors& whole) const;
  /// Keeps its own share of what this worker's part has of those results.
  void keep(const FlatIndex::Section& section, std::size_t parameter, const Updated& own) const;
  /// After a section's weights. The average and the compute weights follow them, unless those have
  /// to be gathered.
  void follow(const FlatIndex::Section& section) const;

  const ModelState* model;
  Tensor gradient, norm, header;

 private:
  StepScalars step_;
  /// By parameter, as in `step_`. Undefined without `used`.
  Tensor counts_, numbers_;
};

/// Gives each the norm and the header of all, and a latch that is set if any is.
void join_updates(const Group& group, std::span<Update> updates);
/// Takes part in the others' `join_updates`, with gradients that have failed.
void fail_joined_updates(const Group& group, const ModelStates& models, std::int64_t header_size);

/// An update that goes op by op may fail after some of its ops have run. This follows it, and
/// leaves `unsealed_steps` at 0 unless that is so. A program's update is one graph, which says so
/// itself.
void seal_update(const ModelState& model, const Tensor& steps_before);

}  // namespace troupe::detail
