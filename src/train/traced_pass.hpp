// A forward pass, differentiated with respect to its trained weights and some of its inputs.
#pragma once

#include "api/grad/pullback.hpp"
#include "train/model_state.hpp"

namespace troupe::detail {

/// The compute weights and the buffers of a model that lies in these parts.
NamedTensors name_tensors(const ModelStates& parts);

/// A weight, a buffer or an activation.
struct PassInput {
  Tensor value;
  bool is_traced = false;
  /// Where its gradient goes. If it is undefined, that is a new tensor.
  Tensor destination{};
};

/// The parameter or the buffer of this name.
PassInput pass_input(const ModelState& part, const std::string& name);

class TracedPass {
 public:
  /// Calls `forward` with the inputs' values. It may not write `weights`.
  TracedPass(const std::vector<PassInput>& inputs, const Tensors& weights,
             const std::function<Tensors(const Tensors&)>& forward);

  /// Throws unless the first output is fit to be the losses of a model.
  void check_losses(const char* who, bool has_trained_weights) const;
  /// Returns the gradient of each traced input, which it writes or adds to its destination.
  /// `errors` are as in `Pullback::backward`. `on_ready` gets an input's number.
  Tensors backward(Tensors errors, bool adds,
                   const std::function<void(std::size_t)>& on_ready = {});

 private:
  std::size_t inputs_;
  /// The numbers of the traced inputs, and their destinations.
  std::vector<std::size_t> traced_;
  Tensors destinations_;

 public:
  Pullback pullback;
};

}  // namespace troupe::detail
