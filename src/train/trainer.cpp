// A step: each copy's pass, the buckets' reductions, and the update.
#include "train/trainer.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "api/for_training.hpp"
#include "train/optimizers.hpp"

namespace troupe::detail {

namespace {

template <class... Arguments>
void require_for_training(bool holds, fmt::format_string<Arguments...> why,
                          Arguments&&... arguments) {
  if (holds) return;
  throw Error(ErrorCode::invalid_argument,
              "DataParallel: " + fmt::format(why, std::forward<Arguments>(arguments)...));
}

std::vector<Parameter> checked(const std::vector<Parameter>& parameters) {
  require_for_training(!parameters.empty(), "there are no parameters");
  for (const auto& [name, initial] : parameters) {
    require_for_training(initial.defined() && is_floating(initial.dtype()),
                         "the parameter {} needs floating values", name);
    require_for_training(std::ranges::count(parameters, name, &Parameter::name) == 1,
                         "two parameters are named {}", name);
  }
  return parameters;
}

DataParallelOptions checked(const DataParallelOptions& options) {
  const auto in_range = [](const char* name, double value, double end) {
    require_for_training(value >= 0 && value < end, "{} is {}; use 0 or more, and less than {}",
                         name, value, end);
  };
  require_for_training(options.compute == DType::f32 || options.compute == DType::bf16,
                       "the compute type must be f32 or bf16");
  require_for_training(options.clip_norm.value_or(1) > 0 && options.clip_norm.value_or(1) < 1e38,
                       "clip_norm must be finite, and more than 0");
  std::visit([&](const auto& optimizer) { in_range("weight_decay", optimizer.weight_decay, 1e38); },
             options.optimizer);
  if (const auto* sgd = std::get_if<Sgd>(&options.optimizer))
    in_range("momentum", sgd->momentum, 1);
  if (const auto* adam = std::get_if<AdamW>(&options.optimizer)) {
    in_range("beta1", adam->beta1, 1);
    in_range("beta2", adam->beta2, 1);
    in_range("epsilon", adam->epsilon, 1e38);
  }
  return options;
}

// A program takes a small argument at any address. A larger one would make it capture again.
bool passes_as_it_is(const Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_pinned() &&
         tensor.count() * size_of(tensor.dtype()) <= (1U << 20);
}

}  // namespace

Trainer::Trainer(Group group, const std::vector<Parameter>& parameters, DataParallel::Model model,
                 const DataParallelOptions& options)
    : group(std::move(group)),
      options(checked(options)),
      layout(checked(parameters), options.bucket_bytes),
      model_(std::move(model)) {
  require_for_training(model_ != nullptr, "the model is empty");
  require_for_training(!this->group.workers().empty(), "the group has no worker in this process");
  for (const Worker& worker : this->group.workers()) copies.emplace_back(worker, layout, options);
  totals = copies[0].worker.zeros({2}, DType::f64);
  const Tensors views = layout.views(copies[0].master);
  for (std::size_t i = 0; i < views.size(); ++i) copy_(views[i], parameters[i].initial);
  broadcast_state();
}

void Trainer::broadcast_state() const {
  for (std::size_t i = 0; i < copies[0].persistent().size(); ++i) {
    Tensors all;
    for (const ModelState& copy : copies) all.push_back(copy.persistent()[i].second);
    group.broadcast(all, 0);
  }
  for (const ModelState& copy : copies) {
    if (options.compute != DType::f32) copy_(copy.compute, copy.master);
  }
}

void Trainer::check_parameter(std::size_t parameter) const {
  require_for_training(parameter < layout.names.size(), "there is no parameter {}; use 0 to {}",
                       parameter, layout.names.size() - 1);
}

void Trainer::check_batch(const Batch& batch) const {
  require_for_training(batch.size() == copies.size(),
                       "the batch has {} shards, but the group has {} workers in this process",
                       batch.size(), copies.size());
  for (std::size_t i = 0; i < batch.size(); ++i) {
    require_for_training(!batch[i].empty(), "shard {} has no tensors", i);
    for (const Tensor& tensor : batch[i]) {
      require_for_training(
          tensor.defined() && tensor.worker() == copies[i].worker,
          "the tensors of shard {} must be on worker {}; make the batch with `shard` or a Loader",
          i, copies[i].worker.index());
    }
    require_for_training(batch[i][0].rank() > 0,
                         "the first tensor of shard {} needs a row for each sample", i);
  }
}

void Trainer::note_gradient(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  require_for_training(!ready_[member][parameter],
                       "the gradient of {} is used after `ready`, when it may be being reduced",
                       layout.names[parameter]);
  asked_for_[member][parameter] = true;
}

void Trainer::note_ready(std::size_t member, std::size_t parameter) {
  check_parameter(parameter);
  ready_[member][parameter] = true;
  const auto is_ready = [&](std::size_t bucket) {
    const auto first = ready_[member].begin() +
                       static_cast<std::ptrdiff_t>(layout.buckets[bucket].first_parameter);
    return std::find(first, ready_[member].end(), false) == ready_[member].end();
  };
  // The last bucket also holds the loss, which comes when the model returns.
  for (std::size_t& done = finished_[member]; done + 1 < layout.buckets.size() && is_ready(done);
       ++done) {
    const ModelState& copy = copies[member];
    const auto part = [&](const Tensor& flat) {
      return slice(flat, 0, layout.buckets[done].begin, layout.buckets[done].end);
    };
    if (has_accumulated) add_(part(copy.gradient), part(copy.accumulated));
    // The collective may be sent much later. With an event here, it waits for no more than it must.
    if (updates_ && !options.record && group.size() > 1)
      copy.worker.stream(current_stream()).record();
  }
  reduce_finished();
}

void Trainer::reduce_finished() {
  for (; updates_ && reduced_ < std::ranges::min(finished_); ++reduced_) {
    Tensors parts;
    for (const ModelState& copy : copies)
      parts.push_back(
          slice(copy.gradient, 0, layout.buckets[reduced_].begin, layout.buckets[reduced_].end));
    sum_gradients(group, parts);
  }
}

void Trainer::send_shard(std::size_t member, const Tensors& shard) {
  const ModelState& copy = copies[member];
  const std::int64_t rows = shard[0].size(0);
  if (rows == 0) {
    fill_(copy.gradient, 0);
  } else {
    fill_(select(copy.gradient, 0, 1), rows);
    const Tensor losses = model_(Replica(*this, member), shard);
    require_for_training(losses.defined() && losses.worker() == copy.worker,
                         "the model must return its losses, on its replica's worker");
    for (std::size_t i = 0; i < layout.names.size(); ++i)
      require_for_training(
          asked_for_[member][i],
          "the model has not written the gradient of {}; fill it with 0 if it has none",
          layout.names[i]);
    sum(losses.dtype() == DType::f32 ? losses : cast(losses, DType::f32),
        into(select(copy.gradient, 0, 0)));
  }
  ready_[member].assign(layout.names.size(), true);
  note_ready(member, 0);
  const std::int64_t end = layout.buckets.back().end;
  if (has_accumulated) add_(slice(copy.gradient, 0, 0, end), slice(copy.accumulated, 0, 0, end));
  ++finished_[member];
  reduce_finished();
}

void Trainer::send_pass(const Batch& batch, bool updates) {
  updates_ = updates;
  ready_.assign(copies.size(), std::vector<bool>(layout.names.size()));
  asked_for_ = ready_;
  finished_.assign(copies.size(), 0);
  reduced_ = 0;
  for (std::size_t member = 0; member < copies.size(); ++member) send_shard(member, batch[member]);
  for (const ModelState& copy : copies) {
    if (updates) update_weights(copy, layout, options);
    if (!updates) copy_(copy.accumulated, copy.gradient);
  }
  if (updates) add_(totals, cast(slice(copies[0].gradient, 0, 0, 2), DType::f64));
}

const Trainer::Recorded& Trainer::recorded_for(const Batch& batch, bool updates) {
  std::vector<std::int64_t> key{updates ? 1 : 0, has_accumulated ? 1 : 0};
  for (const Tensors& shard : batch) {
    key.push_back(std::ssize(shard));
    for (const Tensor& tensor : shard) {
      key.insert(key.end(), {static_cast<std::int64_t>(tensor.dtype()), tensor.rank()});
      key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
    }
  }
  if (const Recorded* known = recorded_.find(key)) return *known;

  Recorded made;
  Tensors parameters;
  for (std::size_t member = 0; member < copies.size(); ++member) {
    Tensors& own = made.inputs.emplace_back();
    for (const Tensor& tensor : batch[member])
      parameters.push_back(own.emplace_back(empty_like(tensor)));
    parameters.insert(parameters.end(), copies[member].scalars.begin(),
                      copies[member].scalars.end());
  }
  made.program = record(parameters, [&] { send_pass(made.inputs, updates); },
                        {.name = updates ? "step" : "accumulate", .arena = arena_});
  return recorded_.insert(std::move(key), std::move(made));
}

void Trainer::run(const Batch& batch, std::optional<double> rate) {
  check_batch(batch);
  require_for_training(rate.value_or(0) >= 0 && rate.value_or(0) < 1e30,
                       "the rate is {}; it must be finite, and not negative", rate.value_or(0));
  const std::vector<double> scalars = step_scalars(options, rate.value_or(0), steps + 1);
  for (ModelState& copy : copies) {
    if (!rate && !copy.accumulated.defined()) copy.accumulated = empty_like(copy.gradient);
  }
  if (options.record) {
    const Recorded& recorded = recorded_for(batch, rate.has_value());
    std::vector<Value> arguments;
    for (std::size_t member = 0; member < copies.size(); ++member) {
      for (std::size_t i = 0; i < batch[member].size(); ++i) {
        const Tensor& given = batch[member][i];
        if (!passes_as_it_is(given)) copy_(recorded.inputs[member][i], given);
        arguments.emplace_back(
            passes_as_it_is(given) && given.count() != 0 ? given : recorded.inputs[member][i]);
      }
      arguments.insert(arguments.end(), scalars.begin(), scalars.end());
    }
    recorded.program.run(arguments);
  } else {
    for (const ModelState& copy : copies) {
      for (std::size_t i = 0; i < scalars.size(); ++i) fill_(copy.scalars[i], scalars[i]);
    }
    send_pass(batch, rate.has_value());
  }
  has_accumulated = !rate;
  if (rate) ++steps;
}

}  // namespace troupe::detail
