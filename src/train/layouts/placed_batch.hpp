// A batch, checked, with what each process needs to know of the other shards.
#pragma once

#include "train/header.hpp"
#include "train/layouts/model_grid.hpp"

namespace troupe::detail {

/// Throws unless it has a shard for each of the grid's heads here, which can be cut into `pieces`.
void check_batch(const ModelGrid& grid, const Batch& batch, int pieces);

/// Lists of numbers by replica, of which this process gives those of its own. It gets all of them.
std::vector<std::vector<std::int64_t>> meet_with_lists(
    Lockstep& lockstep, const std::vector<std::vector<std::int64_t>>& own);

struct PlacedBatch {
  /// `lockstep` is null unless replicas span processes.
  PlacedBatch(const ModelGrid& grid, const Batch& batch, Lockstep* lockstep);

  /// 0 for one that it knows nothing of.
  std::int64_t rows_of(int replica) const {
    return counts[replica].empty() ? 0 : counts[replica][0];
  }

  /// By member. Empty if its first stage is in another process.
  Batch shards;
  /// By replica. It has all of them if they span processes, and otherwise those here.
  std::vector<RowCounts> counts;
};

}  // namespace troupe::detail
