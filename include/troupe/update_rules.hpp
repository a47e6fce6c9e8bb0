// How a gradient changes a weight: SGD, AdamW, Muon, rules of your own, and schedules of the rate.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <troupe/ops/elementwise.hpp>

namespace troupe {

/// What a rule is given. The tensors are f32, and read-only.
struct UpdateInputs {
  /// These have one shape. The gradient is the mean, after any clipping.
  Tensor weights, gradient;
  Tensors state;
  /// These three are those of the parameter's group, and broadcast to the weights.
  Tensor rate;
  Value weight_decay;
  /// 1 in the first step that changes these weights.
  Tensor step;
};

/// The new values. The optimiser keeps them only if the step counts.
struct Updated {
  Tensor weights;
  Tensors state{};
};

struct UpdateRule {
  std::string name;
  /// Each is a tensor like the parameter, of zeros at first. Checkpoints use these names.
  std::vector<std::string> state{};
  /// It sends ordinary ops. It is an error if it writes a tensor that it has not made, draws random
  /// numbers, or waits for a value. It is also called once for each shape as the optimiser is made.
  std::function<Updated(const UpdateInputs&)> update{};
  /// For groups that have none of their own. If it is empty, the rule has no use for one.
  std::optional<double> weight_decay{};
  /// Each result depends only on its own element, which is checked. One call then serves many
  /// parameters, or shares of them, in any shape. Otherwise each call gets one whole parameter.
  bool is_elementwise = false;
  /// `update` depends on no variable that changes, so a recorded step need not call it again.
  bool is_fixed = false;
  /// Processes compare these, and a checkpoint warns if they have changed.
  std::vector<std::pair<std::string, double>> settings{};
};

/// As libtorch's, with weight decay added to the gradient.
struct Sgd {
  double momentum = 0.9;
  double weight_decay = 0;

  UpdateRule rule() const;
};

/// As libtorch's.
struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;

  UpdateRule rule() const;
};

/// As PyTorch's: momentum that is made nearly orthogonal. It is only for matrices.
struct Muon {
  double momentum = 0.95;
  double weight_decay = 0.1;
  bool nesterov = true;
  /// Of the Newton-Schulz iteration, which computes in bf16.
  int iterations = 5;
  std::array<double, 3> coefficients{3.4445, -4.775, 2.0315};
  double epsilon = 1e-7;
  /// Scales each update to the size of AdamW's, so that both can have one rate.
  bool matches_adamw = false;

  UpdateRule rule() const;
};

using OptimizerRule = std::variant<Sgd, AdamW, Muon, UpdateRule>;

enum class RateDecay : std::uint8_t { none, linear, cosine, inverse_sqrt };

/// The rate rises from 0 to `peak`, stays there, and then falls, as in transformers' schedules.
struct RateSchedule {
  double peak = 0;
  /// All of them. A linear or cosine decay reaches `final` after the last.
  std::int64_t steps = 0;
  std::int64_t warmup = 0, hold = 0;
  RateDecay decay = RateDecay::cosine;
  double final = 0;

  /// Steps count from 0.
  double operator()(std::int64_t step) const;
};

}  // namespace troupe
