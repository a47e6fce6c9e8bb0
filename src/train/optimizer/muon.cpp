// Muon, as an update rule.
#include <algorithm>
#include <cmath>

#include <troupe/troupe.hpp>

#include "train/optimizer/settings.hpp"

namespace troupe {
namespace {

// Each iteration takes the singular values s to a s + b s^3 + c s^5, and so towards 1.
Tensor nearly_orthogonal(const Tensor& matrix, const Muon& muon) {
  const auto [a, b, c] = muon.coefficients;
  const bool is_tall = matrix.size(0) > matrix.size(1);
  Tensor x = cast(matrix, DType::bf16);
  x = x / maximum(norm(x), muon.epsilon);
  for (int i = 0; i < muon.iterations; ++i) {
    const Tensor gram = is_tall ? matmul(transpose(x), x) : matmul(x, transpose(x));
    const Tensor powers = matmul(gram, gram, {.alpha = c, .beta = b}, into(clone(gram)));
    x = matmul(is_tall ? x : powers, is_tall ? powers : x, {.beta = a}, into(clone(x)));
  }
  return cast(x, DType::f32);
}

}  // namespace

UpdateRule Muon::rule() const {
  detail::check_range("Muon", "momentum", momentum, 1);
  detail::check_range("Muon", "iterations", iterations, 100);
  detail::require_of("Muon", epsilon > 0 && epsilon < 1e38, "epsilon is {}; use more than 0",
                     epsilon);
  const auto update = [own = *this](const UpdateInputs& in) {
    detail::require_of("Muon", in.weights.rank() == 2,
                       "it updates only matrices; give the others a group with AdamW");
    const auto rows = static_cast<double>(in.weights.size(0)),
               columns = static_cast<double>(in.weights.size(1));
    const double scale = own.matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                           : std::sqrt(std::max(1.0, rows / columns));
    const auto mixed = [&](const Tensor& old) {
      return axpby(own.momentum, old, 1 - own.momentum, in.gradient);
    };
    const Tensor moved = mixed(in.state[0]);
    const Tensor direction = nearly_orthogonal(own.nesterov ? mixed(moved) : moved, own);
    return Updated{axpby(1 - (in.rate * in.weight_decay), in.weights, in.rate * -scale, direction),
                   {moved}};
  };
  return {.name = "Muon",
          .state = {"momentum"},
          .update = update,
          .weight_decay = weight_decay,
          .is_fixed = true,
          .settings = {{"momentum", momentum},
                       {"nesterov", nesterov},
                       {"iterations", iterations},
                       {"a", coefficients[0]},
                       {"b", coefficients[1]},
                       {"c", coefficients[2]},
                       {"epsilon", epsilon},
                       {"matches_adamw", matches_adamw}}};
}

}  // namespace troupe
