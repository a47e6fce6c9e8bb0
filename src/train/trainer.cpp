// A step: each replica's passes, the buckets' reductions, and the update.
#include "train/trainer.hpp"

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "train/header.hpp"
#include "train/staged_pass.hpp"
#include "train/update.hpp"

namespace troupe::detail {
namespace {

std::vector<std::vector<std::string>> seen_by(const Trainer::Model& model,
                                              const DataParallelOptions& options) {
  if (const auto* layered = std::get_if<LayeredModel>(&model)) return layered->seen;
  require_of(trainer_name, std::get<DataParallel::Model>(model) != nullptr, "the model is empty");
  require_of(trainer_name,
             options.stages == 1 && options.split.empty() && options.micro_batches.value_or(1) == 1,
             "stages, split and micro_batches need a model that is only a forward pass; for a "
             "hand-written backward pass, use `accumulate` or a Pipeline");
  return {{"*"}};
}

}  // namespace

Trainer::Trainer(Group group, const std::vector<Parameter>& parameters, Model model,
                 const DataParallelOptions& options)
    : grid(std::move(group), seen_by(model, options), parameters, options),
      warnings(grid.everyone.rank_of(grid.states[0]->worker) == 0 ? grid.states[0] : nullptr),
      model_(std::move(model)),
      batching_(options),
      records_(options.record),
      is_guarded_(std::holds_alternative<LayeredModel>(model_) || options.shard_optimizer),
      reducer_(grid, /*learns=*/std::holds_alternative<LayeredModel>(model_)) {}

void Trainer::refuse_in_pass() const {
  require_of(trainer_name, !in_pass_, "the model must not call its own trainer; use the Replica");
}

void Trainer::check_parameter(std::size_t parameter) const {
  const std::size_t count = grid.parts[0].layout->parameters.size();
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
          trainer_name, tensor.defined() && tensor.worker() == worker,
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
  const FlatLayout::Entry& entry = copy.layout->parameters[parameter];
  require_of(trainer_name, !reducer_.is_ready(member, 0, parameter),
             "the gradient of {} is used after `ready`, when it may be being reduced", entry.name);
  // A program leaves this out where the model overwrites the gradient. Op by op, one fill does all.
  if (!asked_for_[parameter] && (records_ || entry.treatment.frozen))
    fill_(copy.gradient_views[parameter], 0);
  asked_for_[parameter] = true;
}

void Trainer::note_ready(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  reducer_.set_ready(member, 0, parameter);
}

void Trainer::send_by_hand(std::size_t member, const Tensors& shard) {
  const ModelState& copy = grid.at(member, 0);
  asked_for_.assign(copy.layout->parameters.size(), false);
  if (!records_) fill_(copy.gradient, 0);
  put_count(copy, shard[0].size(0));
  put_losses(copy, std::get<DataParallel::Model>(model_)(Replica(*this, member), shard));
  if (grid.crosses_processes()) put_latch(copy);
  for (std::size_t i = 0; i < asked_for_.size(); ++i) {
    const FlatLayout::Entry& entry = copy.layout->parameters[i];
    require_of(trainer_name, asked_for_[i] || entry.treatment.frozen,
               "the model has not written the gradient of {}; fill it with 0 if it has none, or "
               "freeze it",
               entry.name);
  }
}

void Trainer::send_pass(const Batch& batch, bool updates) {
  reducer_.begin(updates);
  const auto* layered = std::get_if<LayeredModel>(&model_);
  for (std::size_t member = 0; member < batch.size(); ++member) {
    if (batch[member][0].size(0) == 0) {
      for (const ModelState* copy : copies_of(grid.parts, member)) fill_(copy->gradient, 0);
      if (grid.crosses_processes())
        put_latch(grid.at(member, grid.placement.stages.back().first_part));
      reducer_.finish(member);
    } else if (layered == nullptr) {
      send_by_hand(member, batch[member]);
      reducer_.finish(member);
    }
  }
  if (layered != nullptr) send_staged_passes(*layered, grid, batching_, batch, reducer_);
  for (std::size_t member = 0; member < batch.size(); ++member) reducer_.finish(member);
  updates ? send_update() : reducer_.keep();
}

void Trainer::send_update() {
  for (const ModelPart& part : grid.parts) part.broadcast_buffers();
  std::vector<Update> updates;
  for (Tensor& sum : reducer_.take_sums()) {
    const ModelState& state = *grid.states[updates.size()];
    updates.emplace_back(state, std::move(sum)).is_duplicate = grid.is_duplicate(state);
  }
  if (grid.is_divided()) join_updates(grid.everyone, updates);
  for (const Update& update : updates) {
    update.apply();
    // A program's update is one graph, which says itself whether it has run in part.
    if (is_guarded_ && !records_) seal_update(*update.model);
  }
  for (const ModelPart& part : grid.parts) {
    if (part.is_sharded()) part.gather(/*with_frozen=*/false);
  }
}

void Trainer::send_step(const Batch& batch, std::optional<double> rate) {
  check_batch(batch);
  grid.settings.check_rate(rate.value_or(0));
  if (!rate) reducer_.reserve();
  Tensors rates;
  for (const ModelState* state : grid.states) rates.push_back(state->rate);
  const auto send = [&](const Batch& inputs) { send_pass(inputs, rate.has_value()); };
  if (records_) {
    return programs_.run({rate.has_value(), reducer_.has_accumulated}, batch, rates,
                         rate.value_or(0), send);
  }
  for (const Tensor& each : rates) fill_(each, rate.value_or(0));
  send(batch);
}

// Or this process's later steps would pair with the others' earlier ones.
void Trainer::fail_in_other_processes(const std::exception_ptr& cause) {
  if (records_) reducer_.begin(/*reduces=*/true);
  for (const ModelState* state : grid.states) {
    state->worker.launch({.name = "step", .overwrites = {state->gradient}},
                         [cause](LaunchContext& /*context*/) { std::rethrow_exception(cause); });
  }
  reducer_.reduce_rest();
  for (const ModelPart& part : grid.parts) part.broadcast_buffers();
  if (grid.is_divided()) fail_joined_updates(grid.everyone, grid.states);
  for (const ModelPart& part : grid.parts) {
    if (part.is_sharded()) part.gather(/*with_frozen=*/false);
  }
  // The caller gets the exception itself.
  for (const ModelState* state : grid.states) state->gradient.clear_error();
}

// A model that throws while it is recorded has written nothing.
void Trainer::note_buffers() {
  for (const ModelState* state : records_ ? ModelStates{} : grid.states) {
    for (const auto& [type, each] : state->buffers)
      accumulated_buffers_.emplace_back(each.live, clone(each.live));
  }
}

void Trainer::undo_writes_to_buffers() const {
  if (!reducer_.has_accumulated) {
    for (const ModelState* state : grid.states) state->put_buffers_back();
    return;
  }
  for (const auto& [live, noted] : accumulated_buffers_) copy_(live, noted);
}

void Trainer::learn_order() {
  if (reducer_.learn_order()) programs_.forget_all();
}

void Trainer::run(const Batch& batch, std::optional<double> rate) {
  refuse_in_pass();
  refuse_if_torn(rate ? "step" : "accumulate");
  reducer_.begin(rate.has_value());
  in_pass_ = true;
  try {
    send_step(batch, rate);
  } catch (...) {
    in_pass_ = false;
    if (is_recording()) throw;
    if (rate && grid.crosses_processes()) {
      fail_in_other_processes(std::current_exception());
      learn_order();
    }
    undo_writes_to_buffers();
    throw;
  }
  in_pass_ = false;
  reducer_.has_accumulated = !rate;
  accumulated_buffers_.clear();
  if (!rate) return note_buffers();
  warnings.note_step();
  learn_order();
}

}  // namespace troupe::detail
