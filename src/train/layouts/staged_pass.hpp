// The forward and backward passes of one batch, for a model that troupe differentiates.
#pragma once

#include "train/layered_model.hpp"
#include "train/model_calls.hpp"
#include "train/layouts/reducer.hpp"

namespace troupe::detail {

/// Writes the gradients and the header of each member whose shard has rows, and tells the reducer.
/// False if the first call of the model has vouched for the whole step.
bool send_staged_passes(const LayeredModel& model, const ModelGrid& grid, MicroBatching batching,
                        const Batch& batch, Reducer& reducer, const ModelCalls& calls);

/// In their place, with weights that are sharded across processes. The others' call then throws.
void abandon_staged_passes(const ModelGrid& grid, MicroBatching batching);

}  // namespace troupe::detail
