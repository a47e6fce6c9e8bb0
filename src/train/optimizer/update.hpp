// One step of an optimiser, as ordinary ops.
#pragma once

#include <troupe/collectives.hpp>

#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// The update of what one worker holds.
struct Update {
  /// Sets the model's latch if the gradient or the buffers turn out to have failed. `gradient` is
  /// the model's, or with several shards, its shard of their sum.
  Update(const ModelState& model, Tensor gradient);

  /// Updates the model at its `rate`, unless the step must not count. The gradient is divided by
  /// its number of items, if that is not 0. Compute weights that have to be gathered stay as they
  /// are.
  void apply() const;

  const ModelState* model;
  Tensor gradient, norm, loss_and_items;
  /// By parameter, not 0 if the step has used it. Undefined if every step has used every one.
  Tensor used{};
  /// Another worker has the same norm, loss and items.
  bool is_duplicate = false;
};

/// Gives each the norm, the loss and the items of all, and a latch that is set if any is. There is
/// one for each of the group's workers.
void join_updates(const Group& group, std::span<Update> updates);
/// Takes part in the others' `join_updates`, with gradients that have failed.
void fail_joined_updates(const Group& group, const ModelStates& models);

/// An update that goes op by op may fail after some of its ops have run. This follows it, and
/// leaves `unsealed_steps` at 0 unless that is so. A program's update is one graph, which says so
/// itself.
void seal_update(const ModelState& model, const Tensor& steps_before);

}  // namespace troupe::detail
