// The passes of one batch, for a model that troupe differentiates.
#pragma once

#include "train/layered_model.hpp"
#include "train/layouts/placed_batch.hpp"
#include "train/model_calls.hpp"

namespace troupe::detail {

/// Writes the header of each member whose shard has rows. Unless it is an evaluation, it also
/// writes their gradients, and tells the reducer. False if the first call of the model has vouched
/// for all.
bool send_staged_passes(const LayeredModel& model, const ModelGrid& grid, MicroBatching& batching,
                        const PlacedBatch& batch, const ModelCalls& calls);

/// In their place, with weights that are sharded across processes. The others' call then throws.
void abandon_staged_passes(const ModelGrid& grid, MicroBatching& batching);

}  // namespace troupe::detail
