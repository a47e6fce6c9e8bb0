// Comparing a function's gradients with central differences.
#include <algorithm>
#include <cmath>

#include <troupe/troupe.hpp>

#include "api/send/call.hpp"

namespace troupe {
namespace {

struct Slope {
  double value = 0;
  /// How far rounding may have moved it.
  double noise = 0;
};

[[noreturn]] void fail_check(std::int64_t element, std::size_t input, const std::string& why) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format("check_gradients: at element {} of input {}, {}", element, input, why));
}

class GradientCheck {
 public:
  GradientCheck(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs)
      : function_(function), inputs_(inputs) {
    for (const Tensor& input : inputs) generators_.push_back(input.worker().generator());
  }

  Tensors gradients() const {
    return value_and_grad([&](const Tensors& own) { return weighted(function_(own)); },
                          fresh_inputs())
        .gradients;
  }

  Slope slope(std::size_t input, std::int64_t element, double step) const {
    std::array<double, 2> at{};
    std::array<Tensor, 2> terms;
    double rounding = 0;
    for (const int side : {0, 1}) {
      const Tensors own = fresh_inputs();
      const Tensor place = select(reshape(own[input], {-1}), 0, element);
      at[side] = number(add_(place, side == 0 ? -step : step));
      const Tensor y = function_(own);
      rounding = y.dtype() == DType::f64 && place.dtype() == DType::f64 ? 1e-14 : 2e-7;
      terms[side] = weighted(y);
    }
    if (terms[0].count() == 0) return {};
    // The terms that have not changed add no rounding, unless it has swallowed the change.
    const Tensor sizes = abs(terms[0]), change = terms[1] - terms[0];
    const double size = number(sum(where(change != 0, sizes, 0)) + max(sizes));
    return {number(sum(change)) / (at[1] - at[0]),
            rounding * std::max(size, rounding < 1e-9 ? 1.0 : 0) / (at[1] - at[0])};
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
  static Tensor weighted(const Tensor& y) {
    Generator generator{};
    return cast(y, DType::f64) *
           y.worker().random(y.shape(), Uniform{0.5, 1.5}, DType::f64, &generator);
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
    double largest = 0;
    for (const double each : found) largest = std::max(largest, std::abs(each));
    for (std::int64_t i = 0; i < tried; ++i) {
      // One from each stretch, at a place that varies, so that they are not all in one column.
      const std::int64_t element = (i * count / tried) + (i * 7919 % (count / tried));
      const auto [slope, noise] =
          check.slope(input, element, step * std::max(1.0, std::abs(values[element])));
      const double scale = std::max(largest, std::abs(slope));
      if (!(std::abs(slope - found[element]) <= (tolerance * scale) + noise)) {
        fail_check(element, input,
                   fmt::format("the gradient is {}, but finite differences give {}", found[element],
                               slope));
      }
      if (!is_exact && scale != 0 && noise > scale / 2)
        fail_check(
            element, input,
            "rounding in f32 is too coarse for finite differences; use f64, or a larger step");
    }
  }
}

}  // namespace troupe
