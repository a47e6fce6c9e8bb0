// A model that is only a forward pass, differentiated with respect to its trained parameters.
#pragma once

#include "api/grad/pullback.hpp"
#include "train/model_state.hpp"

namespace troupe::detail {

/// The compute weights and the buffers of a model that lies in these parts.
NamedTensors name_tensors(std::span<const ModelState> parts);

class TracedPass {
 public:
  /// Calls `forward`.
  TracedPass(std::span<const ModelState> parts,
             const std::function<Tensor(const Weights&)>& forward);

  /// What that returned.
  const Tensor& result() const { return pullback_.outputs[0]; }
  /// Writes the gradients of its sum into those of the parts, or adds them. `on_ready` gets each
  /// parameter's number in its part.
  void backward(bool adds, const std::function<void(std::size_t)>& on_ready = {});

 private:
  /// By input.
  std::vector<std::pair<const ModelState*, std::size_t>> trained_;
  Pullback pullback_;
};

}  // namespace troupe::detail
