// Stochastic gradient descent with momentum, as an update rule.
#include <troupe/troupe.hpp>

#include "train/optimizer/settings.hpp"

namespace troupe {

UpdateRule Sgd::rule() const {
  detail::check_range("Sgd", "momentum", momentum, 1);
  const auto update = [momentum = momentum](const UpdateInputs& in) {
    const bool decays = in.weight_decay.tensor() != nullptr || in.weight_decay.scalar().real() != 0;
    const Tensor velocity =
        axpby(momentum, in.state[0], 1,
              decays ? axpby(1, in.gradient, in.weight_decay, in.weights) : in.gradient);
    return Updated{in.weights - (in.rate * velocity), {velocity}};
  };
  return {.name = "Sgd",
          .state = {"velocity"},
          .update = update,
          .weight_decay = weight_decay,
          .is_elementwise = true,
          .is_fixed = true,
          .settings = {{"momentum", momentum}}};
}

}  // namespace troupe
