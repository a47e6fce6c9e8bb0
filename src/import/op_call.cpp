// Reading a step's arguments, and working out its types.
#include "import/op_call.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace troupe::detail {
namespace {

DType wider_of(DType a, DType b) {
  if (is_floating(a) != is_floating(b)) return is_floating(a) ? a : b;
  if (a == b || size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_floating(a) ? DType::f32 : DType::i16;
}

}  // namespace

double largest_finite(DType type) {
  return type == DType::f16    ? 65'504
         : type == DType::bf16 ? 0x1.fep127
         : type == DType::f32  ? std::numeric_limits<float>::max()
                               : std::numeric_limits<double>::max();
}

const Argument& OpCall::needed(std::string_view name) const {
  const Argument* argument = step.find(name);
  if (argument == nullptr) refuse_exported("it lacks the argument {}", name);
  return *argument;
}

bool OpCall::is_tensor(std::string_view name) const {
  const std::optional<ValueId> value = step.value(name);
  return value && std::holds_alternative<Tensor>(computed_[*value]);
}

const Tensor& OpCall::tensor_in(const Argument& argument) const {
  const auto* reference = argument.as<Argument::Reference>();
  const Tensor* found =
      reference != nullptr ? std::get_if<Tensor>(&computed_[reference->value]) : nullptr;
  if (found == nullptr) refuse_exported("an argument is no tensor");
  return *found;
}

Scalar OpCall::scalar_in(const Argument& argument) const {
  const auto* reference = argument.as<Argument::Reference>();
  const Scalar* found = reference != nullptr ? std::get_if<Scalar>(&computed_[reference->value])
                                             : argument.as<Scalar>();
  if (found == nullptr) refuse_exported("an argument is no number");
  return *found;
}

Tensor OpCall::tensor_as(std::string_view name, DType type) const {
  return has(name) ? converted(tensor(name), type) : Tensor();
}

// A mask's "least f32" must stay finite in a half type, or a row of them would give NaN.
Value OpCall::operand_as(std::string_view name, DType type) const {
  if (is_tensor(name)) return converted(tensor(name), type);
  const Scalar number = scalar(name);
  if (type == DType::boolean) return number.real() != 0;
  if (!is_floating(type)) return number.is_integer() ? number : Scalar(std::trunc(number.real()));
  const double most = is_half_type(type) ? largest_finite(type) : INFINITY;
  const bool is_narrowed =
      type != exported_result().type && exported_result().type != DType::boolean;
  return is_narrowed && std::isfinite(number.real()) ? std::clamp(number.real(), -most, most)
                                                     : number.real();
}

Tensors OpCall::tensors(std::string_view name) const {
  const auto* list = needed(name).as<Argument::List>();
  if (list == nullptr || list->empty()) refuse_exported("{} is no list of tensors", name);
  Tensors all;
  for (const Argument& item : *list)
    all.push_back(item.as<std::monostate>() != nullptr ? Tensor() : tensor_in(item));
  return all;
}

Scalar OpCall::scalar(std::string_view name, std::optional<Scalar> usual) const {
  return !has(name) && usual ? *usual : scalar_in(needed(name));
}

std::int64_t OpCall::integer(std::string_view name, std::optional<Scalar> usual) const {
  const Scalar number = scalar(name, usual);
  if (!number.is_integer()) refuse_exported("{} is no integer", name);
  return number.integer();
}

std::string_view OpCall::text(std::string_view name, std::string_view usual) const {
  const std::string* given = has(name) ? needed(name).as<std::string>() : nullptr;
  return given != nullptr ? *given : usual;
}

std::vector<Scalar> OpCall::scalars(std::string_view name) const {
  if (!has(name)) return {};
  const auto* list = needed(name).as<Argument::List>();
  if (list == nullptr) return {scalar(name)};
  std::vector<Scalar> all;
  for (const Argument& item : *list) all.push_back(scalar_in(item));
  return all;
}

std::vector<std::int64_t> OpCall::integers(std::string_view name) const {
  std::vector<std::int64_t> all;
  for (const Scalar each : scalars(name)) all.push_back(each.integer());
  return all;
}

int OpCall::axis_within(std::int64_t axis, int rank) {
  rank = std::max(rank, 1);
  if (axis < -rank || axis >= rank) refuse_exported("there is no axis {}", axis);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

int OpCall::axis(std::string_view name, std::optional<Scalar> usual) const {
  return axis_within(integer(name, usual), tensor().rank());
}

std::vector<int> OpCall::axes(std::string_view name) const {
  std::vector<int> all;
  for (const std::int64_t each : integers(name)) all.push_back(axis_within(each, tensor().rank()));
  return all;
}

const ExportedValue& OpCall::exported_result() const {
  for (const std::optional<ValueId>& result : step.results) {
    if (result) return exported_[*result];
  }
  refuse_exported("it has no result");
}

const ExportedValue& OpCall::exported(std::string_view name) const {
  const std::optional<ValueId> value = step.value(name);
  if (!value) refuse_exported("{} is no tensor", name);
  return exported_[*value];
}

std::vector<DType> OpCall::types_like_result() const {
  std::vector<DType> types;
  const DType wanted = exported_result().type;
  step.for_each_operand([&](ValueId value) {
    const Tensor* operand = std::get_if<Tensor>(&computed_[value]);
    if (operand != nullptr && is_floating(wanted) && exported_[value].type == wanted)
      types.push_back(operand->dtype());
  });
  return types.empty() ? std::vector{wanted} : types;
}

DType OpCall::type() const {
  const std::vector<DType> types = types_like_result();
  return std::accumulate(types.begin(), types.end(), types[0], wider_of);
}

DType OpCall::product_type() const {
  const DType wanted = exported_result().type;
  const std::vector<DType> types = types_like_result();
  const auto changed = std::ranges::find_if(types, [&](DType each) { return each != wanted; });
  return changed != types.end() ? *changed : wanted;
}

DType OpCall::common_type(std::string_view a, std::string_view b) const {
  if (!is_tensor(a)) std::swap(a, b);
  const Tensor& first = tensor(a);
  if (!is_tensor(b)) {
    const Scalar number = scalar(b);
    if (is_floating(first.dtype())) return first.dtype();
    return number.has_integer_type() ? DType::i64 : DType::f32;
  }
  // A tensor with no axes counts as a number.
  const Tensor& second = tensor(b);
  if (is_floating(first.dtype()) && is_floating(second.dtype()) &&
      (first.rank() == 0) != (second.rank() == 0))
    return (first.rank() == 0 ? second : first).dtype();
  return wider_of(first.dtype(), second.dtype());
}

}  // namespace troupe::detail
