// A replicated weight's gradient is the sum of its copies'. Each copy's goes where that replica's
// own would, so the buckets add them up as in any other step.
#include "train/layouts/whole_batch_pass.hpp"

#include <bit>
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
void put_headers(const ModelGrid& grid, const Tensor& losses, const Value& count) {
  const Group& group = grid.heads();
  const Tensor* counted = count.tensor();
  require_of(trainer_name, losses.group() == group,
             "the model must return its losses on the group that its batch is on");
  const Tensors of_losses = raw_parts(losses),
                of_count = counted != nullptr ? raw_parts(replicate(*counted, group)) : Tensors{};
  for (std::size_t member = 0; member < grid.members(); ++member) {
    const ModelState& copy = grid.at(member, 0);
    const bool is_first = group.rank_of(copy.worker) == 0;
    put_losses(copy, is_first || losses.split_axis() ? of_losses[member] : copy.worker.zeros({}));
    put_count(copy, !is_first ? Value(0) : counted != nullptr ? Value(of_count[member]) : count);
    if (grid.crosses_processes()) put_latch(copy);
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
                           const std::vector<std::int64_t>& rows, Reducer& reducer,
                           const ModelCalls& calls) {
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
    read_only.insert(read_only.end(), {copy->compute, copy->master});

  std::optional<Value> given;
  calls.watch.begin_call();
  calls.enter(0);
  TracedPass pass(inputs, read_only, grid.trained,
                  [&](const Tensors& values) { return model.call(stage, values, given); });
  calls.note_pass(pass.pullback);
  for (const std::int64_t each : rows) calls.note(each);
  if (given && given->tensor() == nullptr)
    calls.note(std::bit_cast<std::uint64_t>(given->scalar().real()));
  calls.leave();
  for (const std::size_t input : pass.reached_inputs()) calls.use.note(0, inputs[input].parameter);
  pass.check_losses(trainer_name, std::ranges::any_of(inputs, &PassInput::is_traced));
  put_headers(grid, pass.pullback.outputs[0],
              count_of_items(calls.watch, pass.pullback, given, whole));
  calls.watch.uneven_losses.clear();
  if (!grid.crosses_processes() && calls.replay_if_vouched()) return false;

  for (std::size_t member = 0; member < grid.members(); ++member)
    reducer.set_header_ready(member, 0);
  pass.backward({}, /*adds=*/false, [&](std::size_t input, const Tensor& /*gradient*/) {
    for (std::size_t member = 0; member < grid.members(); ++member)
      reducer.set_ready(member, 0, inputs[input].parameter);
  });
  return true;
}

}  // namespace troupe::detail
