// A step: each replica's passes, the buckets' reductions, and the update.
#include "train/trainer.hpp"

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "core/scope_exit.hpp"
#include "train/header.hpp"
#include "train/layouts/staged_pass.hpp"
#include "train/optimizer/update.hpp"
#include "train/layouts/whole_batch_pass.hpp"

namespace troupe::detail {
namespace {

std::vector<std::vector<std::string>> seen_by(const Trainer::Model& model,
                                              const DataParallelOptions& options) {
  const bool is_plain = options.stages == 1 && options.tensor_workers == 1 &&
                        !options.shard_weights && options.micro_batches.value_or(1) == 1;
  require_of(trainer_name, is_plain || !options.whole_batch,
             "whole_batch cannot be combined with stages, tensor_workers, shard_weights or "
             "micro_batches");
  if (const auto* layered = std::get_if<LayeredModel>(&model)) return layered->seen;
  require_of(trainer_name, std::get<DataParallel::Model>(model) != nullptr, "the model is empty");
  require_of(trainer_name, is_plain && !options.whole_batch,
             "stages, tensor_workers, shard_weights, whole_batch and micro_batches need a model "
             "that is only a forward pass; "
             "for a hand-written backward pass, use `accumulate` or a Pipeline");
  return {{"*"}};
}

}  // namespace

Trainer::Trainer(Group group, const std::vector<Parameter>& parameters, Model model,
                 const DataParallelOptions& options)
    : grid(std::move(group), seen_by(model, options), parameters, options),
      model_(std::move(model)),
      batching_(options),
      records_(options.record),
      joins_batch_(options.whole_batch && grid.heads().size() > 1),
      reducer_(grid, /*learns=*/std::holds_alternative<LayeredModel>(model_)),
      rows_(grid.members()) {
  for (const ModelState* state : grid.states) {
    Tensors own{state->compute, state->gradient};
    own.insert(own.end(), state->gradient_views.begin(), state->gradient_views.end());
    own.insert(own.end(), state->buffer_views.begin(), state->buffer_views.end());
    recordings.add_replicated(own);
  }
}

std::unique_lock<std::recursive_mutex> Trainer::take_turn() {
  std::unique_lock lock(turns.mutex);
  require_of(trainer_name, !in_pass_, "the model must not call its own trainer; use its argument");
  return lock;
}

void Trainer::check_parameter(std::size_t parameter) const {
  const std::size_t count = grid.parts[0].index->parameters.size();
  require_of(trainer_name, parameter < count, "there is no parameter {}; use 0 to {}", parameter,
             count - 1);
}

void Trainer::check_batch(const Batch& batch) const {
  require_of(trainer_name, batch.size() == grid.members(),
             "the batch has {} shards, but the group has {} {}", batch.size(), grid.members(),
             grid.parts.size() == 1 ? "workers in this process"
                                    : "replicas in this process; make it for `trainer.group()`");
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Worker& worker = grid.at(i, 0).worker;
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
          trainer_name,
          batching_.pieces == 1 || (tensor.rank() > 0 && tensor.size(0) == batch[i][0].size(0)),
          "shard {} has tensors of {} and {}; micro-batches need the same rows in each, so set "
          "micro_batches to 1",
          i, to_string(batch[i][0].shape()), to_string(tensor.shape()));
    }
  }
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
  put_count(grid.at(member, 0), items);
  by_hand_.has_count = true;
}

void Trainer::send_by_hand(std::size_t member, const Tensors& shard) {
  const ModelState& copy = grid.at(member, 0);
  by_hand_.asked_for.assign(copy.index->parameters.size(), false);
  by_hand_.has_count = false;
  by_hand_.fills_each = is_recording();
  if (!by_hand_.fills_each) fill_(copy.gradient, 0);
  watch_.begin_call();
  by_hand_.calls->enter(by_hand_.number);
  const Tensor losses = std::get<DataParallel::Model>(model_)(Replica(*this, member), shard);
  by_hand_.calls->leave();
  if (!by_hand_.has_count)
    put_count(copy, count_of_uneven(watch_, losses).value_or(shard[0].size(0)));
  watch_.uneven_losses.clear();
  put_losses(copy, losses);
  if (grid.crosses_processes()) put_latch(copy);
  for (std::size_t i = 0; i < by_hand_.asked_for.size(); ++i) {
    const FlatIndex::Entry& entry = copy.index->parameters[i];
    require_of(trainer_name, by_hand_.asked_for[i] || entry.treatment.frozen,
               "the model has not written the gradient of {}; fill it with 0 if it has none, or "
               "freeze it",
               entry.name);
  }
}

bool Trainer::send_passes(const Batch& batch, const std::vector<std::int64_t>& joined_rows,
                          const ModelCalls& calls) {
  const auto* layered = std::get_if<LayeredModel>(&model_);
  by_hand_ = {&calls};
  const bool joins = std::ranges::any_of(joined_rows, std::identity());
  for (std::size_t member = 0; !joins && member < batch.size(); ++member) {
    if (batch[member][0].size(0) == 0) {
      for (const ModelState* copy : copies_of(grid.parts, member)) fill_(copy->gradient, 0);
      if (grid.crosses_processes()) put_latch(grid.at(member, grid.plan.stages.back().first_part));
      // With sharded weights, the others have yet to write its gradient.
      if (!grid.shards_weights()) reducer_.finish(member);
    } else if (layered == nullptr) {
      send_by_hand(member, batch[member]);
      if (by_hand_.number++ == 0 && calls.replay_if_vouched()) return false;
      reducer_.finish(member);
    }
  }
  phase_ = Phase::passes;
  if (layered != nullptr &&
      !(joins ? send_whole_batch_pass(*layered, grid, batch, joined_rows, reducer_, calls)
              : send_staged_passes(*layered, grid, batching_, batch, reducer_, calls)))
    return false;
  phase_ = Phase::update;
  for (std::size_t member = 0; member < batch.size(); ++member) reducer_.finish(member);
  return true;
}

Tensors Trainer::share_among_replicas() const {
  // Here the counts of writes do not show all that the step's passes have done.
  buffers_.merge(rows_,
                 /*all=*/grid.crosses_processes() || reducer_.has_accumulated || is_freezing());
  // Another process's model may have used a weight that this one's has not.
  const bool asks_others = grid.crosses_processes() && std::holds_alternative<LayeredModel>(model_);
  Tensors used(grid.states.size());
  for (std::size_t part = 0; part < grid.parts.size() && (use_.counts_each || asks_others);
       ++part) {
    Tensors flags;
    for (const ModelState& copy : grid.parts[part].copies)
      flags.push_back(use_.flags(part, copy.worker));
    if (asks_others && !grid.parts[part].index->parameters.empty())
      sum_gradients(grid.parts[part].group, flags);
    for (std::size_t member = 0; member < flags.size() && use_.counts_each; ++member)
      used[(member * grid.parts.size()) + part] = flags[member];
  }
  return used;
}

void Trainer::send_update() {
  use_.settle();
  const Tensors used = share_among_replicas();
  std::vector<Update> updates;
  for (Tensor& sum : reducer_.take_sums()) {
    const std::size_t number = updates.size();
    Update& update = updates.emplace_back(*grid.states[number], std::move(sum));
    update.used = used[number];
    update.is_duplicate = grid.is_duplicate(*update.model);
  }
  if (grid.is_divided()) join_updates(grid.everyone, updates);
  for (const Update& update : updates) update.apply();
  for (const ModelPart& part : grid.parts) {
    if (part.index->gathers_compute()) part.gather(/*with_frozen=*/false);
  }
}

void Trainer::sealed(const std::function<void()>& send) const {
  Tensors before;
  for (const ModelState* state : grid.states) before.push_back(clone(state->steps));
  send();
  for (std::size_t i = 0; i < before.size(); ++i) seal_update(*grid.states[i], before[i]);
}

void Trainer::send_step(const Batch& batch, std::optional<double> rate) {
  check_batch(batch);
  grid.settings.check_rate(rate.value_or(0));
  const auto joined_rows = joins_batch_ ? rows_by_rank(grid, batch) : std::vector<std::int64_t>();
  if (!rate) reducer_.reserve();
  if (!reducer_.has_accumulated && std::holds_alternative<LayeredModel>(model_)) use_.clear();
  for (std::size_t member = 0; member < batch.size(); ++member)
    rows_[member] += batch[member][0].size(0);

  // Sharded weights are gathered just in time only if the ops are held.
  const bool holds = (records_ || grid.shards_weights()) && !is_recording();
  const Batch inputs = holds ? rooms_.prepare(batch) : batch;
  std::optional<HeldCall> held;
  if (holds) {
    Tensors arguments;
    for (const Tensors& shard : inputs)
      arguments.insert(arguments.end(), shard.begin(), shard.end());
    std::vector<HeldCall::Number> rates;
    for (const ModelState* state : grid.states) rates.push_back({state->rate, rate.value_or(0)});
    held.emplace(recordings, std::move(arguments), std::move(rates));
    if (!records_) held->forbid_vouching();
    for (const std::uint64_t fact :
         {std::uint64_t{rate.has_value()}, std::uint64_t{reducer_.has_accumulated}, use_.hash()})
      held->note(fact);
    for (std::size_t member = 0; member < batch.size(); ++member) {
      held->note(batch[member].size());
      if (!buffers_.empty()) held->note(rows_[member]);
    }
  }
  if (!send_passes(inputs, joined_rows, {held ? &*held : nullptr, watch_, use_})) return;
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
  if (grid.is_divided()) fail_joined_updates(grid.everyone, grid.states);
  for (const ModelPart& part : grid.parts) {
    if (part.index->gathers_compute()) part.gather(/*with_frozen=*/false);
  }
  // The caller gets the exception itself.
  for (const ModelState* state : grid.states) state->gradient.clear_error();
}

void Trainer::end_step() {
  monitor->after_step();
  if (reducer_.learn_order()) recordings.forget_all();
}

void Trainer::run(const Batch& batch, std::optional<double> rate) {
  refuse_if_torn(rate ? "step" : "accumulate");
  monitor->before_step();
  buffers_.adopt_users_writes();
  if (grid.crosses_processes()) {
    watch_.terms = rate ? fmt::format(", in a step at the rate {}", *rate) : ", while accumulating";
    if (buffers_.has_user_written()) watch_.terms += " after writing a buffer";
  }
  if (!reducer_.has_accumulated) std::ranges::fill(rows_, 0);
  const std::vector<std::int64_t> earlier_rows = rows_;
  const std::optional<WeightUse> earlier_use =
      reducer_.has_accumulated ? std::optional(use_) : std::nullopt;
  reducer_.begin(rate.has_value());
  phase_ = Phase::checks;
  try {
    const ModelWatch::Scope watching(watch_);
    in_pass_ = true;
    const ScopeExit afterwards([this] { in_pass_ = false; });
    send_step(batch, rate);
  } catch (...) {
    watch_.forget_draws();
    rows_ = earlier_rows;
    if (earlier_use) use_ = *earlier_use;
    if (is_freezing()) throw;
    if (grid.shards_across_processes() && phase_ == Phase::checks) {
      const ModelWatch::Scope watching(watch_);
      std::optional<HeldCall> held;
      if (!is_recording()) held.emplace(recordings, Tensors());
      abandon_staged_passes(grid, batching_);
    }
    const bool all_have_thrown = grid.shards_across_processes() && phase_ != Phase::update;
    if (rate && grid.crosses_processes() && !all_have_thrown) {
      {
        const ModelWatch::Scope watching(watch_);
        fail_in_other_processes(std::current_exception());
      }
      end_step();
    }
    buffers_.undo_pass();
    throw;
  }
  turns.note_step();
  reducer_.has_accumulated = !rate;
  if (!rate) return buffers_.note_accumulated();
  use_.settle();
  buffers_.note_updated();
  end_step();
}

}  // namespace troupe::detail
