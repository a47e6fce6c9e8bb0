// One step as it runs: its arguments by ATen's names, and the type of its result.
#pragma once

#include <troupe/troupe.hpp>

#include "import/exported.hpp"

namespace troupe::detail {

/// What a value is in one call of the model.
using Computed = std::variant<std::monostate, Tensor, Scalar>;

/// For a floating type.
double largest_finite(DType type);

/// Each of these throws if an argument is missing with no default, or of another kind.
class OpCall {
 public:
  OpCall(const ExportedStep& step, const std::vector<ExportedValue>& exported,
         const std::vector<Computed>& computed, const Group& group)
      : step(step), group(group), exported_(exported), computed_(computed) {}

  bool has(std::string_view name) const { return step.find(name) != nullptr; }
  bool is_tensor(std::string_view name) const;
  const Tensor& tensor(std::string_view name = "self") const { return tensor_in(needed(name)); }
  /// Converted. It is undefined if it is left out.
  Tensor tensor_as(std::string_view name, DType type) const;
  /// The same, in the result's type.
  Tensor typed(std::string_view name = "self") const { return converted(tensor(name), type()); }
  /// A tensor or a number, likewise.
  Value operand(std::string_view name) const { return operand_as(name, type()); }
  Value operand_as(std::string_view name, DType type) const;
  /// A None becomes an undefined one.
  Tensors tensors(std::string_view name) const;

  Scalar scalar(std::string_view name, std::optional<Scalar> usual = {}) const;
  std::int64_t integer(std::string_view name, std::optional<Scalar> usual = {}) const;
  double real(std::string_view name, std::optional<Scalar> usual = {}) const {
    return scalar(name, usual).real();
  }
  bool flag(std::string_view name, bool usual = false) const { return real(name, usual) != 0; }
  std::string_view text(std::string_view name, std::string_view usual = {}) const;
  /// One number stands for a list of one, and none for an empty list.
  std::vector<Scalar> scalars(std::string_view name) const;
  std::vector<std::int64_t> integers(std::string_view name) const;
  /// Not negative. As in ATen, a scalar has one axis here.
  static int axis_within(std::int64_t axis, int rank);
  int axis(std::string_view name = "dim", std::optional<Scalar> usual = {}) const;
  std::vector<int> axes(std::string_view name) const;

  /// A model may be given weights of another floating type than it was exported with. Where the
  /// export's result had the type of some operands, this is the widest that those have now. So
  /// what is computed from constants alone, such as angles and masks, keeps its precision.
  DType type() const;
  /// For a product, an operand whose type has changed decides, as under autocast.
  DType product_type() const;
  /// The type in which ATen compares two arguments.
  DType common_type(std::string_view a, std::string_view b) const;
  const ExportedValue& exported_result() const;
  const ExportedValue& exported(std::string_view name) const;

  static Tensor converted(const Tensor& x, DType type) {
    return x.dtype() == type ? x : cast(x, type);
  }

  const ExportedStep& step;
  /// Where new tensors go.
  const Group& group;

 private:
  const Argument& needed(std::string_view name) const;
  const Tensor& tensor_in(const Argument& argument) const;
  Scalar scalar_in(const Argument& argument) const;
  /// Those of the operands that had the result's type.
  std::vector<DType> types_like_result() const;

  const std::vector<ExportedValue>& exported_;
  const std::vector<Computed>& computed_;
};

}  // namespace troupe::detail
