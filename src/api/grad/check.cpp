// Comparing a function's gradients with central differences.
#include <algorithm>
#include <cmath>

#include <troupe/troupe.hpp>

#include "api/send/call.hpp"

namespace troupe {
namespace {

class GradientCheck {
 public:
  GradientCheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs)
      : function_(function), inputs_(inputs) {
    for (const Tensor& input : inputs) generators_.push_back(input.worker().generator());
  }

  Tensors gradients() const {
    return value_and_grad([&](const Tensors& own) { return objective(own); }, fresh_inputs())
        .gradients;
  }

  double slope(std::size_t input, std::int64_t element, double step) const {
    std::array<double, 2> at{}, value{};
    for (const int side : {0, 1}) {
      const Tensors own = fresh_inputs();
      const Tensor place = select(reshape(own[input], {-1}), 0, element);
      at[side] = number(add_(place, side == 0 ? -step : step));

      value[side] = number(objective(own));
    }
    return (value[1] - value[0]) / (at[1] - at[0]);
  }

  static double number(const Tensor& x) { return cast(x, DType::f64).item<double>().get(); }

 private:
  // The function may write them.
  Tensors fresh_inputs() const {
    Tensors own;
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      own.push_back(clone(inputs_[i]));
      inputs_[i].worker().set_generator(generators_[i]);
    }
    return own;
  }

  // With equal weights, the gradient of a softmax or a norm would be zeros whatever its rule.
  Tensor objective(const Tensors& own) const {
    const Tensor y = function_(own);
    Generator generator{};
    return sum(cast(y, DType::f64) *
               y.worker().random(y.shape(), Uniform{0.5, 1.5}, DType::f64, &generator));
  }

  const std::function<Tensor(const Tensors&)>& function_;
  const Tensors& inputs_;
  std::vector<Generator> generators_;
};

}  // namespace

void check_gradients(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                     const GradientCheckOptions& options) {
  if (!function || inputs.empty() || options.most_elements < 1 || !(options.step.value_or(1) > 0)) {
    throw Error(ErrorCode::invalid_argument,
                "check_gradients: it needs a function, an input, and a step and most_elements of "
                "more than 0");
  }
  bool is_exact = true;
  for (const Tensor& input : inputs) {
    const detail::Call call("check_gradients", {&input});
    if (input.dtype() != DType::f64 && input.dtype() != DType::f32)
      call.reject("differences need f64 or f32; convert with cast");
    is_exact = is_exact && input.dtype() == DType::f64;
  }
  const double step = options.step.value_or(is_exact ? 1e-6 : 1e-2),
               tolerance = options.tolerance.value_or(is_exact ? 1e-5 : 2e-2);

  const GradientCheck check(function, inputs);
  const Tensors gradients = check.gradients();
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    const auto values = cast(inputs[input], DType::f64).download<double>().get(),
               found = cast(gradients[input], DType::f64).download<double>().get();
    const std::int64_t count = std::ssize(values), tried = std::min(count, options.most_elements);
    for (std::int64_t i = 0; i < tried; ++i) {
      // One from each stretch, at a place that varies, so that they are not all in one column.
      const std::int64_t element = (i * count / tried) + (i * 7919 % (count / tried));
      const double slope =
          check.slope(input, element, step * std::max(1.0, std::abs(values[element])));
      if (std::abs(slope - found[element]) <= tolerance * std::max(1.0, std::abs(slope))) continue;
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("check_gradients: at element {} of input {}, the gradient is {}, but "
                              "finite differences give {}",
                              element, input, found[element], slope));
    }
  }
}

}  // namespace troupe
