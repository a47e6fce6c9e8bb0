// A step: each copy's pass, the buckets' reductions, and the update.
#include "train/trainer.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "train/traced_pass.hpp"
#include "train/update.hpp"

namespace troupe::detail {

namespace {

constexpr const char* trainer_name = "DataParallel";

std::shared_ptr<const FlatLayout> layout_for(const std::vector<Parameter>& parameters,
                                             const DataParallelOptions& options) {
  return std::make_shared<const FlatLayout>(
      Settings(
          trainer_name, parameters,
          {options.optimizer, options.compute, options.clip_norm, options.groups, options.buffers}),
      parameters, options.buffers);
}

std::vector<ModelState> copies_for(const Group& group,
                                   const std::shared_ptr<const FlatLayout>& layout) {
  require_of(trainer_name, !group.workers().empty(), "the group has no worker in this process");
  std::vector<ModelState> copies;
  for (const Worker& worker : group.workers()) copies.emplace_back(worker, layout);
  return copies;
}

Tensor loss_of(const ModelState& copy) { return select(copy.gradient, 0, 0); }
Tensor items_of(const ModelState& copy) { return select(copy.gradient, 0, 1); }

}  // namespace

Trainer::Trainer(Group members, const std::vector<Parameter>& parameters, Model model,
                 const DataParallelOptions& options)
    : group(std::move(members)),
      layout(layout_for(parameters, options)),
      copies(copies_for(group, layout)),

      warnings(group.rank_of(copies[0].worker) == 0 ? copies.data() : nullptr),
      model_(std::move(model)),
      records_(options.record),
      buckets_(*layout, options.bucket_bytes) {
  require_of(trainer_name, std::visit([](const auto& each) { return each != nullptr; }, model_),
             "the model is empty");
  if (std::holds_alternative<Forward>(model_) && group.size() > 1 && buckets_.count() > 1)
    ready_after_.resize(buckets_.count());
  copies[0].initialise(parameters, options.buffers);
  broadcast_state();
}

void Trainer::broadcast_state() const {
  std::vector<Tensors> all(copies[0].persistent().size());
  for (const ModelState& copy : copies) {
    const Tensors own = copy.persistent();
    for (std::size_t i = 0; i < own.size(); ++i) all[i].push_back(own[i]);
  }
  for (const Tensors& each : all) group.broadcast(each, 0);
  for (const ModelState& copy : copies) copy.refresh();
}

ClearedError Trainer::clear_error() {
  ClearedError all = clear_step_errors(copies, has_accumulated ? accumulated_ : Tensors{});
  programs_.release_inputs();
  // An update may have failed on some workers only. If this fails too, it changes nothing.
  broadcast_state();
  const ClearedError again = clear_step_errors(copies);
  if (!all.error) all.error = again.error;
  all.intact = all.intact && again.intact;
  return all;
}

void Trainer::refuse_in_pass() const {
  require_of(trainer_name, !in_pass_, "the model must not call its own trainer; use the Replica");
}

void Trainer::check_parameter(std::size_t parameter) const {
  require_of(trainer_name, parameter < layout->parameters.size(),
             "there is no parameter {}; use 0 to {}", parameter, layout->parameters.size() - 1);
}

void Trainer::check_batch(const Batch& batch) const {
  require_of(trainer_name, batch.size() == copies.size(),
             "the batch has {} shards, but the group has {} workers in this process", batch.size(),
             copies.size());
  for (std::size_t i = 0; i < batch.size(); ++i) {
    require_of(trainer_name, !batch[i].empty(), "shard {} has no tensors", i);
    for (const Tensor& tensor : batch[i]) {
      require_of(
          trainer_name, tensor.defined() && tensor.worker() == copies[i].worker,
          "the tensors of shard {} must be on worker {}; make the batch with `shard` or a Loader",
          i, copies[i].worker.index());
    }
    require_of(trainer_name, batch[i][0].rank() > 0,
               "the first tensor of shard {} needs a row for each sample", i);
  }
}

void Trainer::note_gradient(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  Pass& pass = passes_[member];
  const FlatLayout::Entry& entry = layout->parameters[parameter];
  require_of(trainer_name, !pass.progress.is_ready(parameter),
             "the gradient of {} is used after `ready`, when it may be being reduced", entry.name);
  // A program leaves this out where the model overwrites the gradient. Op by op, one fill does all.
  if (!pass.asked_for[parameter] && (records_ || entry.treatment.frozen))
    fill_(copies[member].gradient_views[parameter], 0);
  pass.asked_for[parameter] = true;
}

void Trainer::note_ready(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  passes_[member].progress.set_ready(parameter);
  finish_buckets(member, passes_[member].progress.complete());
}

void Trainer::set_count(std::size_t member, const Value& items) const {
  const Tensor place = items_of(copies[member]);
  if (const Tensor* tensor = items.tensor()) {
    require_of(trainer_name, tensor->count() == 1,
               "the count has the shape {}; give one number, such as a sum",
               to_string(tensor->shape()));
    copy_(place, reshape(*tensor, {}));
    return;
  }
  const double count = items.scalar().real();
  require_of(trainer_name, count >= 0 && count < 1e30,
             "the count is {}; it must be finite, and not negative", count);
  fill_(place, count);
}

void Trainer::finish_buckets(std::size_t member, std::size_t count) {
  const ModelState& copy = copies[member];
  for (std::size_t& done = passes_[member].finished; done < count; ++done) {
    if (has_accumulated)
      add_(buckets_.view(done, copy.gradient), buckets_.view(done, accumulated_[member]));
    // The collective may be sent much later. With an event here, it waits for no more than it must.
    if (updates_ && !records_ && group.size() > 1 && done + 1 < buckets_.count())
      copy.worker.stream(current_stream()).record();
  }
  if (updates_) reduce_buckets(std::ranges::min_element(passes_, {}, &Pass::finished)->finished);
}

void Trainer::reduce_buckets(std::size_t count) {
  for (; reduced_ < count; ++reduced_) {
    Tensors parts;
    for (const ModelState& copy : copies) parts.push_back(buckets_.view(reduced_, copy.gradient));
    sum_gradients(group, parts);
  }
}

void Trainer::broadcast_buffers() const {
  for (const auto& [type, size] : layout->buffer_sizes) {
    Tensors all;
    for (const ModelState& copy : copies) all.push_back(copy.buffers.at(type).live);
    group.broadcast(all, 0);
  }
}

void Trainer::write_loss(std::size_t member, const Tensor& losses) const {
  const ModelState& copy = copies[member];
  require_of(trainer_name, losses.defined() && losses.worker() == copy.worker,
             "the model must return its losses, on its replica's worker");
  sum(losses.dtype() == DType::f32 ? losses : cast(losses, DType::f32), into(loss_of(copy)));
  // So an earlier failure reaches a process that has not kept it, such as one whose model threw.
  if (std::ssize(copies) < group.size()) add_(loss_of(copy), copy.latch);
}

void Trainer::send_by_hand(std::size_t member, const Tensors& shard) {
  if (!records_) fill_(copies[member].gradient, 0);
  set_count(member, shard[0].size(0));
  write_loss(member, std::get<DataParallel::Model>(model_)(Replica(*this, member), shard));
  for (std::size_t i = 0; i < layout->parameters.size(); ++i) {
    const FlatLayout::Entry& entry = layout->parameters[i];
    require_of(trainer_name, passes_[member].asked_for[i] || entry.treatment.frozen,
               "the model has not written the gradient of {}; fill it with 0 if it has none, or "
               "freeze it",
               entry.name);
  }
}

void Trainer::send_traced(std::size_t member, const Tensors& shard) {
  std::optional<Value> count;
  TracedPass pass({&copies[member], 1}, [&](const Weights& weights) {
    Losses losses = std::get<Forward>(model_)(weights, shard);
    count = losses.count;
    return std::move(losses.values);
  });
  require_of(trainer_name, count || pass.result().rank() != 0,
             "the model returns one number, so the mean over all shards is unknown; return a loss "
             "for each item, or {{their sum, their count}}");
  set_count(member, count.value_or(pass.result().count()));
  write_loss(member, pass.result());
  std::int64_t ready = 0;
  pass.backward(/*adds=*/false, [&](std::size_t parameter) {
    if (!ready_after_.empty()) ready_after_[buckets_.bucket_of(parameter)] = ++ready;
    note_ready(member, parameter);
  });
}

void Trainer::send_shard(std::size_t member, const Tensors& shard) {
  const ModelState& copy = copies[member];
  if (shard[0].size(0) == 0) {
    fill_(copy.gradient, 0);
    if (std::ssize(copies) < group.size()) copy_(loss_of(copy), copy.latch);
  } else {
    std::holds_alternative<Forward>(model_) ? send_traced(member, shard)
                                            : send_by_hand(member, shard);
  }
  finish_buckets(member, buckets_.count());
}

// A process whose shards were empty has seen no backward pass.
void Trainer::learn_order() {
  if (ready_after_.empty() || is_recording()) return;
  std::vector<std::int64_t> agreed = std::exchange(ready_after_, {});
  if (std::ssize(copies) < group.size()) {
    Tensors each;
    for (const ModelState& copy : copies)
      each.push_back(copy.worker.upload(agreed, {std::ssize(agreed)}));
    group.all_reduce(each, ReduceOp::max);
    agreed = each[0].download<std::int64_t>().get();
  }
  if (std::ranges::max(agreed) == 0) ready_after_ = agreed;
  if (buckets_.sort_by(agreed)) programs_.forget_all();
}

void Trainer::send_pass(const Batch& batch, bool updates) {
  updates_ = updates;
  passes_.assign(copies.size(),
                 {Buckets::Progress(buckets_), std::vector<bool>(layout->parameters.size())});
  for (std::size_t member = 0; member < copies.size(); ++member) send_shard(member, batch[member]);
  if (updates) broadcast_buffers();
  for (std::size_t member = 0; member < copies.size(); ++member) {
    const ModelState& copy = copies[member];
    if (updates) {
      update_weights(copy, examine_gradient(copy));
    } else {
      copy_(accumulated_[member], copy.gradient);
    }
  }
}

void Trainer::send_step(const Batch& batch, std::optional<double> rate) {
  check_batch(batch);
  layout->settings.check_rate(rate.value_or(0));
  while (!rate && accumulated_.size() < copies.size())
    accumulated_.push_back(empty_like(copies[accumulated_.size()].gradient));
  Tensors rates;
  for (const ModelState& copy : copies) rates.push_back(copy.rate);
  const auto send = [&](const Batch& inputs) { send_pass(inputs, rate.has_value()); };
  if (records_)
    return programs_.run({rate.has_value(), has_accumulated}, batch, rates, rate.value_or(0), send);
  for (const Tensor& each : rates) fill_(each, rate.value_or(0));
  send(batch);
}

// Or this process's later steps would pair with the others' earlier ones.
void Trainer::fail_in_other_processes(const std::exception_ptr& cause) {
  if (records_) reduced_ = 0;
  for (const ModelState& copy : copies) {
    copy.worker.launch({.name = "step", .overwrites = {copy.gradient}},
                       [cause](LaunchContext& /*context*/) { std::rethrow_exception(cause); });
  }
  reduce_buckets(buckets_.count());
  broadcast_buffers();
  // The caller gets the exception itself.
  for (const ModelState& copy : copies) copy.gradient.clear_error();
}

void Trainer::run(const Batch& batch, std::optional<double> rate) {
  refuse_in_pass();
  reduced_ = 0;
  in_pass_ = true;
  try {
    send_step(batch, rate);
  } catch (...) {
    in_pass_ = false;
    if (is_recording()) throw;
    if (rate && std::ssize(copies) < group.size()) {
      fail_in_other_processes(std::current_exception());
      learn_order();
    }
    for (const ModelState& copy : copies) {
      if (!has_accumulated) copy.put_buffers_back();
    }
    throw;
  }
  in_pass_ = false;
  has_accumulated = !rate;
  if (!rate) return;
  warnings.note_step();
  learn_order();
}

}  // namespace troupe::detail
