// Frozen parameters and buffers are constants, so the backward pass does nothing for them.
#include "train/traced_pass.hpp"

namespace troupe::detail {
namespace {

using TrainedParameters = std::vector<std::pair<const ModelState*, std::size_t>>;

TrainedParameters trained_in(std::span<const ModelState> parts) {
  TrainedParameters trained;
  for (const ModelState& part : parts) {
    for (std::size_t i = 0; i < part.layout->parameters.size(); ++i) {
      if (!part.layout->parameters[i].treatment.frozen) trained.emplace_back(&part, i);
    }
  }
  return trained;
}

Tensors views_of(const TrainedParameters& trained, Tensors ModelState::* views) {
  Tensors all;
  for (const auto& [part, number] : trained) all.push_back((part->*views)[number]);
  return all;
}

Tensors weights_in(std::span<const ModelState> parts) {
  Tensors all;
  for (const ModelState& part : parts) all.insert(all.end(), {part.compute, part.master});
  return all;
}

}  // namespace

NamedTensors name_tensors(std::span<const ModelState> parts) {
  NamedTensors all;
  for (const ModelState& part : parts) {
    for (std::size_t i = 0; i < part.weight_views.size(); ++i)
      all[part.layout->parameters[i].name] = part.weight_views[i];
    for (std::size_t i = 0; i < part.buffer_views.size(); ++i)
      all[part.layout->buffers[i].name] = part.buffer_views[i];
  }
  return all;
}

TracedPass::TracedPass(std::span<const ModelState> parts,
                       const std::function<Tensor(const Weights&)>& forward)
    : trained_(trained_in(parts)),
      pullback_(
          [&](const Tensors& traced) {
            NamedTensors all = name_tensors(parts);
            for (std::size_t i = 0; i < traced.size(); ++i)
              all[trained_[i].first->layout->parameters[trained_[i].second].name] = traced[i];
            return Tensors{forward(std::move(all))};
          },
          views_of(trained_, &ModelState::weight_views), weights_in(parts)) {
  require_of(parts[0].layout->settings.who, result().defined() && is_floating(result().dtype()),
             "the model must return its losses, in a floating type");
  require_of(parts[0].layout->settings.who,
             trained_.empty() || result().count() == 0 || pullback_.uses_inputs(),
             "the losses depend on no trained weight; take the weights from the model's argument");
}

void TracedPass::backward(bool adds, const std::function<void(std::size_t)>& on_ready) {
  pullback_.outputs.clear();
  pullback_.backward({views_of(trained_, &ModelState::gradient_views), adds,
                      [&](std::size_t input, const Tensor& /*gradient*/) {
                        if (on_ready) on_ready(trained_[input].second);
                      }});
}

}  // namespace troupe::detail
