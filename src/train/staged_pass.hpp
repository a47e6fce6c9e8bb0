// The forward and backward passes of one batch, for a model that troupe differentiates.
#pragma once

#include "train/layered_model.hpp"
#include "train/reducer.hpp"

namespace troupe::detail {

/// Writes the gradients and the header of each member whose shard has rows, and tells the reducer.
void send_staged_passes(const LayeredModel& model, const ModelGrid& grid, MicroBatching batching,
                        const Batch& batch, Reducer& reducer);

}  // namespace troupe::detail
