// One call of the model for all replicas, with `whole_batch`.
#pragma once

#include "train/layered_model.hpp"
#include "train/layouts/reducer.hpp"
#include "train/model_calls.hpp"

namespace troupe::detail {

/// The rows of every rank's shard. It throws unless the shards can be joined, and across processes
/// it blocks.
std::vector<std::int64_t> rows_by_rank(const ModelGrid& grid, const Batch& batch);

/// As `send_staged_passes`, but for the members with no rows too.
bool send_whole_batch_pass(const LayeredModel& model, const ModelGrid& grid, const Batch& batch,
                           const std::vector<std::int64_t>& rows, const ModelCalls& calls);

}  // namespace troupe::detail
