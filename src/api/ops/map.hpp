// Checks and sends any element-wise op.
#pragma once

#include <initializer_list>

#include <troupe/ops/elementwise.hpp>

#include "api/send/call.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {

struct FormulaTraits {
  std::uint8_t id;
  kernels::Domain domain;
  bool compares;
  bool selects;
};

/// A `Value` that only refers to its tensor, which saves counting the handle twice more.
class MapArgument {
 public:
  explicit MapArgument(const Tensor& tensor) : tensor_(&tensor) {}
  explicit MapArgument(const Value& value) : tensor_(value.tensor()), scalar_(value.scalar()) {}
  template <std::convertible_to<Scalar> T>
  explicit MapArgument(T scalar) : scalar_(scalar) {}

  const Tensor* tensor() const { return tensor_; }
  Scalar scalar() const { return scalar_; }

 private:
  const Tensor* tensor_ = nullptr;
  Scalar scalar_ = 0;
};

Tensor map(const char* name, const FormulaTraits& formula, std::span<const MapArgument> arguments,
           const Into& out);

/// The `_grad` formulas and the comparisons have none.
bool has_gradient_rule(std::uint8_t formula);
/// `map`, for a formula that has one, while the thread is tracing.
Tensor traced_map(const char* name, const FormulaTraits& formula,
                  std::span<const MapArgument> arguments, const Into& out);

template <class F, class... Arguments>
Tensor map(const char* name, const Into& out, const Arguments&... arguments) {
  static_assert(sizeof...(arguments) == F::arity);
  constexpr FormulaTraits traits{kernels::Formulas::id<F>(), F::domain, F::compares, F::selects};
  return map(name, traits, std::array{MapArgument(arguments)...}, out);
}

/// `value` as the arithmetic on `type` takes it. Throws if it does not fit.
op::Constant constant_for(const Call& call, Scalar value, DType type);
/// Likewise for a value that is to be stored as `type`.
op::Constant element_for(const Call& call, Scalar value, DType type);
/// Returns `tensor`.
Tensor fill(const Call& call, Tensor tensor, Scalar value);

}  // namespace troupe::detail
