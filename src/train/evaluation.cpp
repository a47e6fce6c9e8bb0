// A trainer's passes that are no part of a step: evaluating, and measuring the schedule.
#include <algorithm>

#include <troupe/troupe.hpp>

#include "core/scope_exit.hpp"
#include "train/layouts/pass_clock.hpp"
#include "train/layouts/whole_batch_pass.hpp"
#include "train/trainer.hpp"

namespace troupe::detail {

void Trainer::send_aside(const char* who, ModelWatch& watch,
                         const std::function<void(Lockstep*)>& send) {
  require_of(who, std::holds_alternative<LayeredModel>(model_),
             "it needs a model that is only a forward pass; call your own on named_weights()");
  require_of(who, !is_recording(), "it cannot be part of a recording");
  optimizer.refuse_if_torn(who);
  optimizer.buffers.adopt_users_writes();
  std::vector<Generator> generators;
  for (const Worker& worker : grid.everyone.workers()) generators.push_back(worker.generator());
  const auto put_back = [&] {
    for (std::size_t i = 0; i < generators.size(); ++i)
      grid.everyone.workers()[i].set_generator(generators[i]);
    optimizer.buffers.undo_pass();
  };
  std::optional<Lockstep> lockstep;
  if (grid.crosses_processes()) lockstep.emplace(who, grid.everyone);
  const ModelWatch::Scope watching(watch);
  in_pass_ = true;
  const ScopeExit afterwards([this] { in_pass_ = false; });
  try {
    send(lockstep ? &*lockstep : nullptr);
    if (lockstep) lockstep->meet();
  } catch (...) {
    if (lockstep) lockstep->fail();
    put_back();
    throw;
  }
  put_back();
}

void Trainer::evaluate_batch(const Batch& batch, ModelWatch& watch, Lockstep* lockstep) {
  check_batch(grid, batch, batching_.pieces);
  if (lockstep != nullptr) lockstep->meet();
  if (!grid.spans_processes) lockstep = nullptr;
  const auto joined_rows = joins_batch_ ? rows_by_rank(grid, batch) : std::vector<std::int64_t>();
  const Batch inputs = evaluations_.rooms.prepare(batch);
  std::optional<HeldCall> held;
  if (records_ || grid.shards_weights())
    held.emplace(evaluations_.recordings, all_tensors_of(inputs));
  if (held && !records_) held->forbid_vouching();
  ModelCalls calls{
      held ? &*held : nullptr, watch, evaluations_.metrics, headers(), nullptr, nullptr, lockstep};
  for (Tensor& header : calls.headers) {
    if (header.defined()) header = header.worker().zeros({MetricNames::largest_header});
  }
  const PlacedBatch placed(grid, inputs, lockstep);
  for (const RowCounts& counts : placed.counts) {
    calls.note(counts.size());
    calls.note(counts.empty() ? 0 : counts[0]);
  }
  if (!send_model(placed, joined_rows, calls)) return;
  for (const Tensor& header : std::exchange(calls.headers, {})) {
    if (header.defined())
      add_(*std::ranges::find(evaluations_.sums, header.worker(), &Tensor::worker),
           cast(header, DType::f64));
  }
  if (held && held->is_holding() && !(records_ && held->run_program())) held->send_op_by_op();
}

Future<MetricMeans> Trainer::evaluate(const std::function<std::optional<Batch>()>& next) {
  ModelWatch watch;
  watch.evaluates = true;
  Tensors& sums = evaluations_.sums;
  send_aside("evaluate", watch, [&](Lockstep* lockstep) {
    for (const Worker& worker : std::span(grid.everyone.workers()).subspan(sums.size()))
      sums.push_back(worker.empty({MetricNames::largest_header}, DType::f64));
    for (const Tensor& each : sums) fill_(each, 0);
    while (const std::optional<Batch> batch = next()) {
      evaluate_batch(*batch, watch, lockstep);
      optimizer.buffers.undo_pass();
    }
  });
  if (grid.crosses_processes()) evaluations_.metrics.agree(grid.everyone);
  sum_gradients(grid.everyone, sums);
  return evaluations_.metrics.means(sums[0], /*with_loss=*/true);
}

ScheduleDrawing Trainer::draw_schedule(const Batch& batch) {
  std::optional<PassClock> clock;
  ModelWatch watch;
  watch.float8_least_size = watch_.float8_least_size;
  WeightUse use = optimizer.use;
  send_aside("draw_schedule", watch, [&](Lockstep* lockstep) {
    require_of("draw_schedule", !joins_batch_, "with whole_batch there is no schedule");
    check_batch(grid, batch, batching_.pieces);
    if (lockstep != nullptr) lockstep->meet();
    if (!grid.spans_processes) lockstep = nullptr;
    reducer_.begin(/*reduces=*/false);
    const PlacedBatch placed(grid, batch, lockstep);
    send_model(
        placed, {},
        {nullptr, watch, metrics, headers(), &reducer_, &use, lockstep, &clock.emplace(grid)});
  });
  return clock ? clock->draw() : ScheduleDrawing();
}

}  // namespace troupe::detail
