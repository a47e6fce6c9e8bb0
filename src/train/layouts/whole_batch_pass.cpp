// A replicated weight's gradient is the sum of its copies'. Each copy's goes where that replica's
// own would, so the buckets add them up as in any other step.
#include "train/layouts/whole_batch_pass.hpp"

#include <ranges>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "train/header.hpp"
#include "train/traced_pass.hpp"

namespace troupe::detail {
namespace {

PassInput replicated_input(const ModelGrid& grid, const std::string& name) {
  PassInput input = pass_input(grid.at(0, 0), name);
  for (Tensor PassInput::* field : {&PassInput::value, &PassInput::destination}) {
    if (!(input.*field).defined()) continue;
    Tensors copies;
    for (const ModelState* copy : grid.states) copies.push_back(pass_input(*copy, name).*field);
    input.*field = join_parts(grid.heads(), {}, std::move(copies));
  }
  return input;
}

// What is replicated counts once, on rank 0.
void put_headers(const ModelGrid& grid, const ModelCalls& calls, const Tally& tally) {
  const Group& group = grid.heads();
  const auto& [number, values, count] = tally;
  const Tensor* counted = count.tensor();
  require_of(trainer_name, values.group() == group,
             "the model must return its {} on the group that its batch is on",
             number == 0 ? "losses" : "metrics");
  const Tensors of_values = raw_parts(values),
                of_count = counted != nullptr ? raw_parts(replicate(*counted, group)) : Tensors{};
  for (std::size_t member = 0; member < grid.members(); ++member) {
    const Tensor& header = calls.headers[member];
    const bool is_first = grid.replicas[member] == 0;
    if (number == 0) clear_metrics(header, calls.metrics);
    put_sum(header, number,
            is_first || values.split_axis() ? of_values[member] : header.worker().zeros({}));
    put_count(header, number,
              !is_first            ? Value(0)
              : counted != nullptr ? Value(of_count[member])
                                   : count);
    if (number == 0 && grid.crosses_processes() && calls.reducer != nullptr)
      put_latch(grid.at(member, 0));
  }
}

}  // namespace

std::vector<std::int64_t> rows_by_rank(const ModelGrid& grid, const Batch& batch) {
  std::vector<std::int64_t> rows(grid.heads().size());
  for (std::size_t member = 0; member < batch.size(); ++member) {
    const std::int64_t own = batch[member][0].size(0);
    rows[grid.heads().rank_of(grid.at(member, 0).worker)] = own;
    const auto fits = [own](const Tensor& tensor, const Tensor& first) {
      return tensor.rank() > 0 && tensor.size(0) == own && tensor.dtype() == first.dtype() &&
             std::ranges::equal(tensor.shape() | std::views::drop(1),
                                first.shape() | std::views::drop(1));
    };
    require_of(trainer_name, std::ranges::equal(batch[member], batch[0], fits),
               "shard {} cannot be joined to shard 0; with whole_batch, each tensor has a row for "
               "each sample, and the shards differ only in their rows",
               member);
  }
  return grid.crosses_processes() ? largest_in(trainer_name, grid.heads(), rows) : rows;
}

bool send_whole_batch_pass(const LayeredModel& model, const ModelGrid& grid, const Batch& batch,
                           const std::vector<std::int64_t>& rows, const ModelCalls& calls) {
  const StagePlan::Stage& stage = grid.plan.stages[0];
  std::vector<PassInput> inputs;
  inputs.reserve(stage.uses.size() + batch[0].size());
  for (const StagePlan::Use& use : stage.uses) inputs.push_back(replicated_input(grid, use.name));
  Tensors whole, read_only;
  for (std::size_t i = 0; i < batch[0].size(); ++i) {
    Tensors parts;
    for (const Tensors& shard : batch) parts.push_back(shard[i]);
    inputs.push_back({whole.emplace_back(join_rows(grid.heads(), rows, std::move(parts)))});
  }
  for (const ModelState* copy : grid.states)
    std::ranges::copy(copy->all_weights(), std::back_inserter(read_only));
  const bool trains = calls.reducer != nullptr;
  for (PassInput& input : inputs) input.is_traced = input.is_traced && trains;

  Losses outcome{Tensor()};
  calls.watch.begin_call();
  calls.enter(0);
  TracedPass pass(inputs, read_only, trains ? &grid.trained : nullptr,
                  [&](const Tensors& values) { return model.call(stage, values, outcome); });
  calls.note_pass(pass.pullback, outcome);
  for (const std::int64_t each : rows) calls.note(each);
  calls.leave();
  for (const std::size_t input : pass.reached_inputs()) calls.use->note(0, inputs[input].parameter);
  pass.check_losses(trainer_name, trains && grid.has_trained);
  for (const Tally& tally :
       tallies_of(calls.watch, pass.pullback, outcome, row_counts(whole), calls.metrics))
    put_headers(grid, calls, tally);
  outcome = Tensor();
  calls.watch.uneven_losses.clear();
  if (!grid.crosses_processes() && calls.replay_if_vouched()) return false;
  if (!trains) return true;

  for (std::size_t member = 0; member < grid.members(); ++member)
    calls.reducer->set_header_ready(member, 0);
  pass.backward({}, /*adds=*/false, [&](std::size_t input, const Tensor& /*gradient*/) {
    for (std::size_t member = 0; member < grid.members(); ++member)
      calls.reducer->set_ready(member, 0, inputs[input].parameter);
  });
  return true;
}

}  // namespace troupe::detail
