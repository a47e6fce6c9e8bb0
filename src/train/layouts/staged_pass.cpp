// One thread sends every pass after those that it needs, and each copy right after the pass that
// makes it. Where replicas span processes, all of those go through the same order, and meet between
// each pass and its copies. So their collectives match, and no order of events can deadlock.
#include "train/layouts/staged_pass.hpp"

#include <algorithm>
#include <ranges>

#include "train/layouts/pass_clock.hpp"
#include "train/layouts/replica_passes.hpp"

namespace troupe::detail {
namespace {

// Whether leading with one micro-batch changes no worker's own order.
bool can_lead(const PassOrder& order) {
  return order.chunks == 1 && std::ranges::all_of(order.passes, [](const Pass& pass) {
           return !pass.is_forward() || pass.micro_batch != 0 || pass.start == pass.stage;
         });
}

void send_pass(const Pass& pass, std::vector<ReplicaPasses>& replicas,
               const ReplicaPasses::Common& common) {
  const ModelGrid& grid = common.grid;
  const ModelCalls& calls = common.calls;
  std::vector<std::vector<std::int64_t>> told(grid.heads().size());
  if (common.shards != nullptr) common.shards->begin_pass();
  // A collective cannot move up past a copy, so all of a pass's come before its copies.
  for (ReplicaPasses& replica : replicas)
    told[grid.replicas[replica.member()]] = replica.compute(pass);
  if (common.shards != nullptr) common.shards->end_pass();
  if (calls.lockstep != nullptr && pass.kind != PassKind::weight_gradients) {
    told = meet_with_lists(*calls.lockstep, told);
    for (const std::int64_t number : std::views::join(told)) calls.note(number);
  }
  for (ReplicaPasses& replica : replicas)
    replica.hand_over(pass, told[grid.replicas[replica.member()]]);
}

bool send_in_order(const ReplicaPasses::Common& common, std::span<const Pass> passes,
                   const PlacedBatch& batch) {
  const auto& [model, grid, calls, order, shards] = common;
  // Sharded weights need every process to go through all passes.
  bool may_vouch = !grid.shards_across_processes();
  std::vector<ReplicaPasses> replicas;
  for (std::size_t member = 0; member < grid.members(); ++member) {
    if (batch.rows_of(grid.replicas[member]) == 0) continue;
    replicas.emplace_back(common, replicas.size(), member, batch.shards[member],
                          batch.counts[grid.replicas[member]]);
    if (!may_vouch || grid.spans_processes || !can_lead(order)) continue;
    replicas[0].lead();
    may_vouch = false;
    if (calls.replay_if_vouched()) return false;
  }
  for (const Pass& pass : passes) {
    send_pass(pass, replicas, common);
    // Otherwise it is the last stage's first call that every shard has rows for.
    const auto is_left_out = [&](const RowCounts& rows) {
      return !rows.empty() && rows[0] != 0 && pass.micro_batch < order.micro_batches - rows[0];
    };
    if (!may_vouch || pass.stage + 1 != order.stages() ||
        std::ranges::any_of(batch.counts, is_left_out))
      continue;
    may_vouch = false;
    if (calls.replay_if_vouched()) return false;
  }
  return true;
}

}  // namespace

bool send_staged_passes(const LayeredModel& model, const ModelGrid& grid, MicroBatching& batching,
                        const PlacedBatch& batch, const ModelCalls& calls) {
  std::int64_t most_rows = grid.shards_across_processes() ? batching.pieces : 0;
  for (int replica = 0; replica < grid.heads().size(); ++replica)
    most_rows = std::max(most_rows, batch.rows_of(replica));
  const PassOrder& order = batching.order_for(calls.clock != nullptr ? batching.pieces : most_rows);
  if (calls.clock != nullptr) calls.clock->note_order(order);
  std::vector<Pass> forwards;
  if (calls.reducer == nullptr)
    std::ranges::copy_if(order.passes, std::back_inserter(forwards), &Pass::is_forward);
  const std::vector<Pass>& passes = calls.reducer == nullptr ? forwards : order.passes;
  std::optional<WeightShards> shards;
  if (grid.shards_weights()) shards.emplace(grid, passes);
  bool has_sent_all = false;
  try {
    has_sent_all =
        send_in_order({model, grid, calls, order, shards ? &*shards : nullptr}, passes, batch);
  } catch (...) {
    if (shards) shards->abandon();
    throw;
  }
  if (shards) shards->finish();
  if (calls.lockstep != nullptr && has_sent_all) calls.lockstep->meet();
  if (calls.lockstep != nullptr) calls.lockstep->end();
  return has_sent_all;
}

void abandon_staged_passes(const ModelGrid& grid, MicroBatching& batching) {
  WeightShards(grid, batching.order_for(batching.pieces).passes).abandon();
}

}  // namespace troupe::detail
