// Checking the layers, and what they return.
#include "train/layered_model.hpp"

#include "train/placement.hpp"

namespace troupe::detail {
namespace {

// It adds the layer's number to the error about a name that the layer has not listed.
auto checked_layer(std::size_t number, decltype(DataParallel::Layer::forward) forward) {
  require_of(trainer_name, forward != nullptr, "layer {} has no forward function", number);
  return [number, forward = std::move(forward)](const Weights& weights, const Tensors& inputs) {
    Tensors outputs;
    try {
      outputs = forward(weights, inputs);
    } catch (const Error& error) {
      if (!std::string_view(error.what()).starts_with("Weights: there is no")) throw;
      throw Error(error.code(),
                  fmt::format("{} among those that layer {} names", error.what(), number));
    }
    require_of(trainer_name, !outputs.empty(), "layer {} has returned no tensor", number);
    return outputs;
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
    const Tensors outputs = forward(weights, inputs);
    require_of(trainer_name, outputs.size() == 1 || (outputs.size() == 2 && outputs[1].defined()),
               "the last layer has returned {} tensors; return {{losses}} or {{losses, count}}",
               outputs.size());
    if (outputs.size() == 2) {
      require_of(trainer_name, outputs[1].rank() == 0,
                 "the last layer's second result is {}, but a count has no axes; it need not pass "
                 "on the labels",
                 to_string(outputs[1].shape()));
    }
    return outputs.size() == 1 ? Losses(outputs[0]) : Losses(outputs[0], outputs[1]);
  };
  layers.pop_back();
}

MicroBatching::MicroBatching(const DataParallelOptions& options)
    : pieces(options.micro_batches.value_or(options.stages > 1 ? 4 * options.stages : 1)),
      schedule(options.schedule) {
  require_of(trainer_name, pieces >= 1, "micro_batches is {}; use 1 or more", pieces);
}

}  // namespace troupe::detail
