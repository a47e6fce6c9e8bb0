// Only the first stage's process has a shard, but every stage needs its number of rows.
#include "train/layouts/placed_batch.hpp"

#include <algorithm>

namespace troupe::detail {

void check_batch(const ModelGrid& grid, const Batch& batch, int pieces) {
  const std::vector<Worker>& heads = grid.heads().workers();
  require_of(trainer_name, batch.size() == heads.size(),
             "the batch has {} shards, but the group has {} {}", batch.size(), heads.size(),
             grid.plan.workers == 1 ? "workers in this process"
                                    : "replicas in this process; make it for `trainer.group()`");
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Worker& worker = heads[i];
    require_of(trainer_name, !batch[i].empty(), "shard {} has no tensors", i);
    for (const Tensor& tensor : batch[i]) {
      require_of(
          trainer_name, tensor.defined() && !tensor.is_on_group() && tensor.worker() == worker,
          "the tensors of shard {} must be on worker {}; make the batch with `shard` or a Loader",
          i, worker.index());
    }
    require_of(trainer_name, batch[i][0].rank() > 0,
               "the first tensor of shard {} needs a row for each sample", i);
    for (const Tensor& tensor : batch[i]) {
      require_of(
          trainer_name, pieces == 1 || (tensor.rank() > 0 && tensor.size(0) == batch[i][0].size(0)),
          "shard {} has tensors of {} and {}; micro-batches need the same rows in each, so set "
          "micro_batches to 1, or for packed sequences, let the Loader pack them",
          i, to_string(batch[i][0].shape()), to_string(tensor.shape()));
    }
  }
}

// The lists take turns, and each ends with a number below 0.
std::vector<std::vector<std::int64_t>> meet_with_lists(
    Lockstep& lockstep, const std::vector<std::vector<std::int64_t>>& own) {
  std::vector<std::int64_t> numbers;
  for (std::size_t list = 0; list < own.size(); ++list) {
    numbers.resize(std::max(numbers.size(), own[list].size() * own.size()), -1);
    for (std::size_t i = 0; i < own[list].size(); ++i)
      numbers[(i * own.size()) + list] = own[list][i];
  }
  numbers = lockstep.meet(numbers);
  std::vector<std::vector<std::int64_t>> all(own.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (numbers[i] >= 0) all[i % all.size()].push_back(numbers[i]);
  }
  return all;
}

PlacedBatch::PlacedBatch(const ModelGrid& grid, const Batch& batch, Lockstep* lockstep)
    : shards(grid.members()), counts(grid.heads().size()) {
  auto next = batch.begin();
  for (std::size_t member = 0; member < grid.members(); ++member) {
    if (grid.find(member, 0) != nullptr)
      counts[grid.replicas[member]] = row_counts(shards[member] = *next++);
  }
  if (lockstep != nullptr) counts = meet_with_lists(*lockstep, counts);
}

}  // namespace troupe::detail
