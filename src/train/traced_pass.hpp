// A forward pass, differentiated with respect to its trained weights and some of its inputs.
#pragma once

#include "api/grad/pullback.hpp"
#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// The compute weights and the buffers of a model that lies in these parts.
NamedTensors name_tensors(const ModelStates& parts, bool writable_weights);

/// A weight, a buffer or an activation.
struct PassInput {
  Tensor value;
  bool is_traced = false;
  /// Where its gradient goes. If it is undefined, that is a new tensor.
  Tensor destination{};
  /// For a parameter, its number in its part.
  std::size_t parameter = 0;
};

/// The parameter or the buffer of this name.
PassInput pass_input(const ModelState& part, const std::string& name);

class TracedPass {
 public:
  /// Calls `forward` with the inputs' values. `weights`, `trained` and `earlier` are as for a
  /// `Pullback`.
  TracedPass(const std::vector<PassInput>& inputs, const Tensors& weights,
             const TrainedTensors* trained, const std::function<Tensors(const Tensors&)>& forward,
             std::vector<std::uint64_t> earlier = {});

  /// Throws unless the first output is fit to be the losses of a model.
  void check_losses(const char* who, bool has_trained_weights) const;
  /// The numbers of the inputs that its outputs are made from.
  std::vector<std::size_t> reached_inputs() const;
  /// Returns the gradient of each traced input, which it writes or adds to its destination.
  /// `output_gradients` and `put_off` are as in `Pullback::backward`, but count all inputs, as
  /// `on_ready` does.
  Tensors backward(Tensors output_gradients, bool adds,
                   const decltype(GradOptions::on_ready)& on_ready = {},
                   const std::vector<bool>& put_off = {});

 private:
  std::size_t inputs_;
  /// The numbers of the traced inputs, and their destinations.
  std::vector<std::size_t> traced_;
  Tensors destinations_;

 public:
  Pullback pullback;
};

}  // namespace troupe::detail
