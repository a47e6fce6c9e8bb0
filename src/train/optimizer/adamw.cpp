// AdamW, as an update rule.
#include <cmath>

#include <troupe/troupe.hpp>

#include "train/optimizer/settings.hpp"

namespace troupe {

UpdateRule AdamW::rule() const {
  detail::check_range("AdamW", "beta1", beta1, 1);
  detail::check_range("AdamW", "beta2", beta2, 1);
  detail::check_range("AdamW", "epsilon", epsilon, 1e38);
  const auto update = [own = *this](const UpdateInputs& in) {
    // 1 - beta^step, with all of f32's digits although beta is near 1.
    const auto correction = [&](double beta) { return -expm1(in.step * std::log(beta)); };
    const Tensor size = in.rate / correction(own.beta1), scale = rsqrt(correction(own.beta2));
    const Tensor kept = 1 - (in.rate * in.weight_decay);
    const Tensor first = axpby(own.beta1, in.state[0], 1 - own.beta1, in.gradient);
    const Tensor second = axpby(own.beta2, in.state[1], 1 - own.beta2, in.gradient * in.gradient);
    return Updated{(in.weights * kept) - (first * size / ((sqrt(second) * scale) + own.epsilon)),
                   {first, second}};
  };
  return {.name = "AdamW",
          .state = {"first_moment", "second_moment"},
          .update = update,
          .weight_decay = weight_decay,
          .is_elementwise = true,
          .is_fixed = true,
          .settings = {{"beta1", beta1}, {"beta2", beta2}, {"epsilon", epsilon}}};
}

}  // namespace troupe
