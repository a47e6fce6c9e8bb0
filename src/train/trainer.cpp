// A step: each replica's passes, the buckets' reductions, and the update.
#include "train/trainer.hpp"

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "core/scope_exit.hpp"
#include "train/header.hpp"
#include "train/layouts/staged_pass.hpp"
#include "train/layouts/whole_batch_pass.hpp"
#include "train/optimizer/update.hpp"

namespace troupe::detail {
namespace {

std::vector<std::vector<std::string>> seen_by(const Trainer::Model& model,
                                              const DataParallelOptions& options) {
  const bool is_plain = options.stages == 1 && options.tensor_workers == 1 &&
                        !options.shard_weights && options.micro_batches.value_or(1) == 1 &&
                        std::holds_alternative<PipelineSchedule>(options.schedule);
  require_of(trainer_name, is_plain || !options.whole_batch,
             "whole_batch cannot be combined with stages, tensor_workers, shard_weights or "
             "micro_batches");
  if (const auto* layered = std::get_if<LayeredModel>(&model)) return layered->seen;
  require_of(trainer_name, std::get<DataParallel::Model>(model) != nullptr, "the model is empty");
  require_of(trainer_name, is_plain && !options.whole_batch,
             "stages, tensor_workers, shard_weights, whole_batch and micro_batches need a model "
             "that is only a forward pass; "
             "for a hand-written backward pass, use `accumulate` or a Pipeline");
  require_of(trainer_name, !options.fp8,
             "fp8 needs a model that is only a forward pass; in a hand-written backward pass, use "
             "quantize and scaled_matmul");
  return {{"*"}};
}

// Before anything is allocated.
Group checked_for_float8(Group group, const DataParallelOptions& options) {
  if (!options.fp8) return group;
  require_of(trainer_name, options.compute == DType::bf16, "fp8 needs bf16 as the compute type");
  require_of(trainer_name, options.fp8_least_size > 0, "fp8_least_size is {}; use 1 or more",
             options.fp8_least_size);
  for (const Worker& worker : group.workers()) {
    const DeviceProperties& card = worker.properties();
    require_of(trainer_name,
               worker.backend() == Backend::host ||
                   std::pair(card.compute_major, card.compute_minor) >= std::pair(8, 9),
               "fp8 needs a GPU with 8-bit products, which is sm_89 or later, but {} is sm_{}{}",
               card.name, card.compute_major, card.compute_minor);
  }
  return group;
}

}  // namespace

Trainer::Trainer(Group group, const std::vector<Parameter>& parameters, Model model,
                 const DataParallelOptions& options)
    : grid(checked_for_float8(std::move(group), options), seen_by(model, options), parameters,
           options),
      model_(std::move(model)),
      batching_(options),
      records_(options.record),
      joins_batch_(options.whole_batch && grid.heads().size() > 1),
      reducer_(grid, /*learns=*/std::holds_alternative<LayeredModel>(model_)),
      rows_(grid.heads().size()) {
  if (options.fp8) watch_.float8_least_size = options.fp8_least_size;
  for (const ModelState* state : grid.states) {
    Tensors own{state->compute, state->columns[FlatIndex::frozen_column], state->gradient};
    own.insert(own.end(), state->gradient_views.begin(), state->gradient_views.end());
    own.insert(own.end(), state->buffer_views.begin(), state->buffer_views.end());
    recordings.add_replicated(own);
    evaluations_.recordings.add_replicated(own);
  }
}

std::unique_lock<std::recursive_mutex> Trainer::take_turn() {
  std::unique_lock lock(optimizer.turns.mutex);
  require_of(trainer_name, !in_pass_, "the model must not call its own trainer; use its argument");
  return lock;
}

void Trainer::check_parameter(std::size_t parameter) const {
  const std::size_t count = grid.parts[0].index->parameters.size();
  require_of(trainer_name, parameter < count, "there is no parameter {}; use 0 to {}", parameter,
             count - 1);
}

void Trainer::note_gradient(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  const ModelState& copy = grid.at(member, 0);
  const FlatIndex::Entry& entry = copy.index->parameters[parameter];
  require_of(trainer_name, !reducer_.is_ready(member, 0, parameter),
             "the gradient of {} is used after `ready`, when it may be being reduced", entry.name);
  if (!by_hand_.asked_for[parameter] && (by_hand_.fills_each || entry.treatment.frozen))
    fill_(copy.gradient_views[parameter], 0);
  by_hand_.asked_for[parameter] = true;
}

void Trainer::note_ready(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  by_hand_.calls->note(parameter);
  by_hand_.calls->leave();
  reducer_.set_ready(member, 0, parameter);
  by_hand_.calls->enter(by_hand_.number);
}

void Trainer::set_count(std::size_t member, const Value& items) {
  put_count(grid.at(member, 0).gradient, 0, items);
  by_hand_.has_count = true;
}

void Trainer::add_metric(std::size_t member, const std::string& name, const Metric& metric) {
  const auto [number, values, count] =
      tally_of_metric(watch_, metrics, name, metric, by_hand_.rows);
  put_sum(grid.at(member, 0).gradient, number, values);
  put_count(grid.at(member, 0).gradient, number, count);
}

void Trainer::send_by_hand(std::size_t member, const Tensors& shard) {
  const ModelState& copy = grid.at(member, 0);
  by_hand_.asked_for.assign(copy.index->parameters.size(), false);
  by_hand_.has_count = false;
  by_hand_.fills_each = is_recording();
  by_hand_.rows = row_counts(shard);
  by_hand_.fills_each ? clear_metrics(copy.gradient, metrics)
                      : static_cast<void>(fill_(copy.gradient, 0));
  watch_.begin_call();
  by_hand_.calls->enter(by_hand_.number);
  const Tensor losses = std::get<DataParallel::Model>(model_)(Replica(*this, member), shard);
  by_hand_.calls->leave();
  if (!by_hand_.has_count)
    put_count(copy.gradient, 0, count_of_uneven(watch_, losses).value_or(shard[0].size(0)));
  watch_.uneven_losses.clear();
  metrics.note_call();
  put_sum(copy.gradient, 0, losses);
  if (grid.crosses_processes()) put_latch(copy);
  for (std::size_t i = 0; i < by_hand_.asked_for.size(); ++i) {
    const FlatIndex::Entry& entry = copy.index->parameters[i];
    require_of(trainer_name, by_hand_.asked_for[i] || entry.treatment.frozen,
               "the model has not written the gradient of {}; fill it with 0 if it has none, or "
               "freeze it",
               entry.name);
  }
}

Tensors Trainer::headers() const {
  Tensors all;
  for (std::size_t member = 0; member < grid.members(); ++member) {
    const ModelState* last = grid.find(member, grid.plan.stages.back().first_part);
    all.push_back(last != nullptr ? last->gradient : Tensor());
  }
  return all;
}

std::int64_t Trainer::header_size() const {
  return grid.crosses_processes() ? MetricNames::largest_header : metrics.header_size();
}

bool Trainer::send_model(const PlacedBatch& batch, const std::vector<std::int64_t>& joined_rows,
                         const ModelCalls& calls) {
  const auto& model = std::get<LayeredModel>(model_);
  return std::ranges::any_of(joined_rows, std::identity())
             ? send_whole_batch_pass(model, grid, batch.shards, joined_rows, calls)
             : send_staged_passes(model, grid, batching_, batch, calls);
}

bool Trainer::send_passes(const PlacedBatch& batch, const std::vector<std::int64_t>& joined_rows,
                          const ModelCalls& calls) {
  const bool is_by_hand = !std::holds_alternative<LayeredModel>(model_);
  by_hand_ = {&calls};
  const bool joins = std::ranges::any_of(joined_rows, std::identity());
  for (std::size_t member = 0; !joins && member < grid.members(); ++member) {
    if (batch.rows_of(grid.replicas[member]) == 0) {
      for (const ModelState* copy : grid.states) {
        if (copy->replica == grid.replicas[member]) fill_(copy->gradient, 0);
      }
      if (grid.crosses_processes() && calls.headers[member].defined())
        put_latch(grid.at(member, grid.plan.stages.back().first_part));
      // With sharded weights, the others have yet to write its gradient.
      if (!grid.shards_weights()) reducer_.finish(member);
    } else if (is_by_hand) {
      send_by_hand(member, batch.shards[member]);
      if (by_hand_.number++ == 0 && calls.replay_if_vouched()) return false;
      reducer_.finish(member);
    }
  }
  phase_ = Phase::passes;
  if (!is_by_hand && !send_model(batch, joined_rows, calls)) return false;
  phase_ = Phase::update;
  for (std::size_t member = 0; member < grid.members(); ++member) reducer_.finish(member);
  return true;
}

Tensors Trainer::share_among_replicas() const {
  // Here the counts of writes do not show all that the step's passes have done.
  optimizer.buffers.merge(
      rows_,
      /*all=*/grid.crosses_processes() || reducer_.has_accumulated || is_freezing());
  // Another process's model may have used a weight that this one's has not.
  const bool asks_others = grid.crosses_processes() && std::holds_alternative<LayeredModel>(model_);
  Tensors used(grid.states.size());
  for (std::size_t part = 0; part < grid.parts.size() && (optimizer.use.counts_each || asks_others);
       ++part) {
    Tensors flags;
    for (const ModelState& copy : grid.parts[part].copies)
      flags.push_back(optimizer.use.flags(part, copy.worker));
    if (asks_others && !grid.parts[part].index->parameters.empty())
      sum_gradients(grid.parts[part].group, flags);
    for (std::size_t i = 0; i < flags.size() && optimizer.use.counts_each; ++i)
      used[grid.number_of(grid.parts[part].copies[i])] = flags[i];
  }
  return used;
}

void Trainer::send_update() {
  optimizer.use.settle();
  reducer_.reduce_rest();
  optimizer.send_whole([&] {
    const Tensors used = share_among_replicas();
    optimizer.update(reducer_.take_sums(), used, header_size());
  });
}

void Trainer::sealed(const std::function<void()>& send) const {
  Tensors before;
  for (const ModelState* state : grid.states) before.push_back(clone(state->steps));
  send();
  for (std::size_t i = 0; i < before.size(); ++i) seal_update(*grid.states[i], before[i]);
}

void Trainer::send_step(const Batch& batch, std::optional<double> rate, Lockstep* lockstep) {
  check_batch(grid, batch, batching_.pieces);
  grid.settings.check_rate(rate.value_or(0));
  const auto joined_rows = joins_batch_ ? rows_by_rank(grid, batch) : std::vector<std::int64_t>();
  if (!rate) reducer_.reserve();
  if (!reducer_.has_accumulated && std::holds_alternative<LayeredModel>(model_))
    optimizer.use.clear();

  // Sharded weights are gathered just in time only if the ops are held.
  const bool holds = (records_ || grid.shards_weights()) && !is_recording();
  const Batch inputs = holds ? rooms_.prepare(batch) : batch;
  std::optional<HeldCall> held;
  if (holds) {
    std::vector<HeldCall::Number> rates;
    for (const ModelState* state : grid.states) rates.push_back({state->rate, rate.value_or(0)});
    held.emplace(recordings, all_tensors_of(inputs), std::move(rates));
    if (!records_ || (rate && grid.settings.has_changing_rule())) held->forbid_vouching();
  }
  const ModelCalls calls{held ? &*held : nullptr, watch_,  metrics, headers(), &reducer_,
                         &optimizer.use,          lockstep};
  const PlacedBatch placed(grid, inputs, lockstep);
  for (const std::uint64_t fact :
       {std::uint64_t{rate.has_value()}, std::uint64_t{reducer_.has_accumulated},
        optimizer.use.hash(), static_cast<std::uint64_t>(header_size())})
    calls.note(fact);
  for (int replica = 0; replica < std::ssize(rows_); ++replica) {
    rows_[replica] += placed.rows_of(replica);
    if (placed.counts[replica].empty()) continue;
    calls.note(placed.counts[replica].size());
    calls.note(!optimizer.buffers.empty() ? rows_[replica] : 0);
    calls.note(placed.rows_of(replica));
  }
  if (!send_passes(placed, joined_rows, calls)) return;
  if (held && held->is_holding()) {
    rate ? send_update() : reducer_.keep();
    if (records_ && held->run_program()) return;
    return rate ? sealed([&] { held->send_op_by_op(); }) : held->send_op_by_op();
  }
  if (!rate) return reducer_.keep();
  for (const ModelState* state : grid.states) fill_(state->rate, *rate);
  is_recording() ? send_update() : sealed([&] { send_update(); });
}

// Or this process's later steps would pair with the others' earlier ones.
void Trainer::fail_in_other_processes(const std::exception_ptr& cause) {
  for (const ModelState* state : grid.states) {
    state->worker.launch({.name = "step", .overwrites = {state->gradient}}, failing_with(cause));
  }
  reducer_.reduce_rest();
  share_among_replicas();
  optimizer.fail_update(header_size());
  // The caller gets the exception itself.
  for (const ModelState* state : grid.states) state->gradient.clear_error();
}

void Trainer::let_others_know(bool steps, Lockstep* lockstep) {
  const bool all_throw =
      (grid.shards_across_processes() || lockstep != nullptr) && phase_ != Phase::update;
  const bool fails_step = steps && grid.crosses_processes() && !all_throw;
  {
    const ModelWatch::Scope watching(watch_);
    if (lockstep != nullptr) lockstep->fail();
    if (grid.shards_across_processes() && phase_ == Phase::checks) {
      std::optional<HeldCall> held;
      if (!is_recording()) held.emplace(recordings, Tensors());
      abandon_staged_passes(grid, batching_);
    }
    if (fails_step) fail_in_other_processes(std::current_exception());
  }
  if (fails_step) end_step();
  optimizer.buffers.undo_pass();
}

void Trainer::end_step() {
  optimizer.monitor->after_step();
  if (reducer_.learn_order()) recordings.forget_all();
  if (grid.crosses_processes() && !metrics.is_closed && !is_recording())
    metrics.is_closed = metrics.agree(grid.everyone);
}

void Trainer::run(const Batch& batch, std::optional<double> rate) {
  optimizer.refuse_if_torn(rate ? "step" : "accumulate");
  optimizer.monitor->before_step();
  optimizer.buffers.adopt_users_writes();
  if (grid.crosses_processes()) {
    watch_.terms = rate ? fmt::format(", in a step at the rate {}", *rate) : ", while accumulating";
    if (optimizer.buffers.has_user_written()) watch_.terms += " after writing a buffer";
  }
  if (!reducer_.has_accumulated) std::ranges::fill(rows_, 0);
  const std::vector<std::int64_t> earlier_rows = rows_;
  const std::optional<WeightUse> earlier_use =
      reducer_.has_accumulated ? std::optional(optimizer.use) : std::nullopt;
  reducer_.begin(rate.has_value());
  phase_ = Phase::checks;
  std::optional<Lockstep> lockstep;
  if (grid.spans_processes) lockstep.emplace(trainer_name, grid.everyone);
  try {
    const ModelWatch::Scope watching(watch_);
    in_pass_ = true;
    const ScopeExit afterwards([this] { in_pass_ = false; });
    send_step(batch, rate, lockstep ? &*lockstep : nullptr);
  } catch (...) {
    watch_.forget_draws();
    rows_ = earlier_rows;
    if (earlier_use) optimizer.use = *earlier_use;
    if (is_freezing()) throw;
    let_others_know(rate.has_value(), lockstep ? &*lockstep : nullptr);
    throw;
  }
  optimizer.turns.note_step();
  reducer_.has_accumulated = !rate;
  if (!rate) return optimizer.buffers.note_accumulated();
  optimizer.use.settle();
  optimizer.buffers.note_updated();
  end_step();
}

ClearedError Trainer::clear_error() {
  rooms_.release();
  return optimizer.clear_error(reducer_.accumulated());
}

StateReader Trainer::state(const CheckpointOptions& options) {
  require_of("state", !reducer_.has_accumulated,
             "gradients have been accumulated; take the step first");
  return optimizer.state(options);
}

void Trainer::restore(const NamedArrays& outline, const ArraySource& source) {
  optimizer.restore(outline, source, [&] {
    clear_error();
    watch_.forget_draws();
    reducer_.has_accumulated = false;
  });
}

}  // namespace troupe::detail
