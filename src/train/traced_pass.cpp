// Frozen parameters and buffers are constants, so the backward pass does nothing for them.
#include "train/traced_pass.hpp"

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

std::vector<std::size_t> traced_among(const std::vector<PassInput>& inputs) {
  std::vector<std::size_t> numbers;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].is_traced) numbers.push_back(i);
  }
  return numbers;
}

Tensors of_traced(const std::vector<PassInput>& inputs, Tensor PassInput::* field) {
  Tensors all;
  all.reserve(inputs.size());
  for (const PassInput& input : inputs) {
    if (input.is_traced) all.push_back(input.*field);
  }
  return all;
}

}  // namespace

NamedTensors name_tensors(const ModelStates& parts, bool writable_weights) {
  NamedTensors all;
  for (const ModelState* part : parts) {
    for (std::size_t i = 0; i < part->weight_views.size(); ++i)
      all[part->index->parameters[i].name] =
          (writable_weights ? part->weight_views : part->read_only_views)[i];
    for (std::size_t i = 0; i < part->buffer_views.size(); ++i)
      all[part->index->buffers[i].name] = part->buffer_views[i];
  }
  return all;
}

PassInput pass_input(const ModelState& part, const std::string& name) {
  const std::optional<std::size_t> number = part.index->find_parameter(name);
  if (!number) return {part.buffer_views[part.index->find_buffer(name).value_or(0)]};
  return {part.weight_views[*number], !part.index->parameters[*number].treatment.frozen,
          part.gradient_views[*number], *number};
}

TracedPass::TracedPass(const std::vector<PassInput>& inputs, const Tensors& weights,
                       const TrainedTensors* trained,
                       const std::function<Tensors(const Tensors&)>& forward,
                       std::vector<std::uint64_t> earlier)
    : inputs_(inputs.size()),
      traced_(traced_among(inputs)),
      destinations_(of_traced(inputs, &PassInput::destination)),
      pullback(
          [&](const Tensors& traced) {
            Tensors all;
            all.reserve(inputs.size());
            auto next = traced.begin();
            for (const PassInput& input : inputs)
              all.push_back(input.is_traced ? *next++ : input.value);
            return forward(all);
          },
          of_traced(inputs, &PassInput::value), weights, trained, std::move(earlier)) {}

void TracedPass::check_losses(const char* who, bool has_trained_weights) const {
  const Tensor& losses = pullback.outputs[0];
  require_of(who, losses.defined() && is_floating(losses.dtype()),
             "the model must return its losses, in a floating type");
  require_of(who, !has_trained_weights || is_empty_here(losses) || pullback.is_traced(0),
             "the losses depend on no trained weight; take the weights from the model's argument");
}

std::vector<std::size_t> TracedPass::reached_inputs() const {
  const std::vector<bool> reached = pullback.reached_inputs();
  std::vector<std::size_t> numbers;
  for (std::size_t i = 0; i < traced_.size(); ++i) {
    if (reached[i]) numbers.push_back(traced_[i]);
  }
  return numbers;
}

Tensors TracedPass::backward(Tensors output_gradients, bool adds,
                             const decltype(GradOptions::on_ready)& on_ready,
                             const std::vector<bool>& put_off) {
  pullback.outputs.clear();
  const auto note = [on_ready, traced = traced_](std::size_t input, const Tensor& gradient) {
    if (on_ready) on_ready(traced[input], gradient);
  };
  std::vector<bool> late;
  for (std::size_t i = 0; !put_off.empty() && i < traced_.size(); ++i)
    late.push_back(put_off[traced_[i]]);
  const Tensors gradients =
      pullback.backward({destinations_, adds, note}, std::move(output_gradients), late);
  Tensors all(inputs_);
  for (std::size_t i = 0; i < traced_.size(); ++i) all[traced_[i]] = gradients[i];
  return all;
}

}  // namespace troupe::detail
