// Checking the layers, and what they return.
#include "train/layered_model.hpp"

namespace troupe::detail {
namespace {

// It adds the layer's number to the error about a name that the layer has not listed.
auto checked_layer(std::size_t number, decltype(DataParallel::Layer::forward) forward) {
  require_of(trainer_name, forward != nullptr, "layer {} has no forward function", number);
  return [number, forward = std::move(forward)](const Weights& weights, const Tensors& inputs) {
    try {
      LayerOutputs outputs = forward(weights, inputs);
      require_of(trainer_name, !outputs.empty(), "layer {} has returned no tensor", number);
      return outputs;
    } catch (const Error& error) {
      if (!std::string_view(error.what()).starts_with("Weights: there is no")) throw;
      throw Error(error.code(),
                  fmt::format("{} among those that layer {} names", error.what(), number));
    }
  };
}

}  // namespace

LayeredModel::LayeredModel(Last forward) : seen{{"*"}}, last(std::move(forward)) {
  require_of(trainer_name, last != nullptr, "the model is empty");
}

LayeredModel::LayeredModel(std::vector<DataParallel::Layer> given) {
  require_of(trainer_name, !given.empty(), "the model has no layers");
  for (auto& [weights, forward] : given) {
    layers.emplace_back(checked_layer(seen.size(), std::move(forward)));
    seen.push_back(std::move(weights));
  }
  last = [forward = std::move(layers.back())](const Weights& weights, const Tensors& inputs) {
    const LayerOutputs outputs = forward(weights, inputs);
    require_of(trainer_name, outputs.size() == 1,
               "the last layer has returned {} tensors; return only the losses, with any further "
               "ones added to them, or to give a count, return Losses",
               outputs.size());
    Losses losses(outputs[0]);
    losses.count = outputs.count;
    losses.metrics = outputs.metrics;
    return losses;
  };
  layers.pop_back();
}

Tensors LayeredModel::call(const StagePlan::Stage& stage, const Tensors& values,
                           Losses& outcome) const {
  Tensors flowing(values.begin() + std::ssize(stage.uses), values.end());
  for (const auto& [number, uses] : stage.layers) {
    NamedTensors named;
    for (const std::size_t use : uses) named.emplace(stage.uses[use].name, values[use]);
    if (number < layers.size()) {
      LayerOutputs outputs = layers[number](std::move(named), flowing);
      require_of(trainer_name, !outputs.count && outputs.metrics.empty(),
                 "layer {} has returned Losses, but is not the last", number);
      flowing = std::move(static_cast<Tensors&>(outputs));
      continue;
    }
    outcome = last(std::move(named), flowing);
    return {std::exchange(outcome.values, {})};
  }
  return flowing;
}

MicroBatching::MicroBatching(const DataParallelOptions& options)
    : pieces(options.micro_batches.value_or(options.stages > 1 ? 4 * options.stages : 1)),
      places_(options.stages),
      schedule_(options.schedule) {
  require_of(trainer_name, pieces >= 1, "micro_batches is {}; use 1 or more", pieces);
  const auto* given = std::get_if<Schedule>(&schedule_);
  if (given == nullptr) return;
  PassOrder order(trainer_name, *given);
  require_of(trainer_name, order.places == places_, "the schedule has {} stages, but stages is {}",
             order.places, places_);
  require_of(trainer_name, order.micro_batches >= 1, "the schedule has no passes");
  require_of(
      trainer_name, options.micro_batches.value_or(order.micro_batches) == order.micro_batches,
      "the schedule has {} micro-batches, but micro_batches is {}", order.micro_batches, pieces);
  pieces = order.micro_batches;
  orders_.emplace(pieces, std::move(order));
}

const PassOrder& MicroBatching::order_for(std::int64_t rows) {
  const int count = std::holds_alternative<Schedule>(schedule_)
                        ? pieces
                        : static_cast<int>(std::min<std::int64_t>(pieces, rows));
  const auto known = orders_.find(count);
  if (known != orders_.end()) return known->second;
  return orders_.try_emplace(count, trainer_name, schedule_for(schedule_, places_, count))
      .first->second;
}

std::string MicroBatching::description() const {
  std::string text = fmt::format("{} micro-batches:", pieces);
  if (const auto* known = std::get_if<PipelineSchedule>(&schedule_))
    return fmt::format("{} schedule {}", text, static_cast<int>(*known));
  for (const Pass& pass : orders_.at(pieces).passes)
    text += fmt::format(" {}/{}/{}", pass.stage, pass.micro_batch, static_cast<int>(pass.kind));
  return text;
}

}  // namespace troupe::detail
