// The rules that all element-wise ops share: types, scalars, broadcasting and overlap.
#include "api/ops/map.hpp"

#include <algorithm>
#include <cmath>
#include <forward_list>

#include "api/grad/traced_op.hpp"
#include "api/ops/channel_order.hpp"
#include "api/ops/group_rules.hpp"
#include "core/float8.hpp"
#include "kernels/numeric.hpp"

namespace troupe::detail {
namespace {

using kernels::Domain;

constexpr int max_arguments = op::Map::max_arguments;

// The one type of all the arguments but a condition.
DType common_type(const Call& call, const FormulaTraits& formula,
                  std::span<const MapArgument> arguments, const Into& out) {
  if (formula.selects && arguments[0].tensor()->dtype() != DType::boolean) {
    call.reject("the condition must be bool; make it with a comparison or cast");
  }
  const Tensor* first = nullptr;
  for (const MapArgument& argument : arguments.subspan(formula.selects ? 1 : 0)) {
    if (argument.tensor() == nullptr) continue;
    if (first == nullptr) first = argument.tensor();
    call.require_same_type(*first, *argument.tensor());
  }
  if (first == nullptr && out.tensor().defined() && !formula.compares) first = &out.tensor();
  if (first == nullptr) return formula.domain == Domain::boolean ? DType::boolean : DType::f32;

  const bool is_bool = first->dtype() == DType::boolean;
  if (formula.domain == Domain::floating) call.require_floating(*first);
  if (formula.domain == Domain::number && is_bool) {
    call.reject("there is no arithmetic on bool; convert with cast");
  }
  if (formula.domain == Domain::boolean && !is_bool) {
    call.reject("it needs bool; make that with a comparison or cast");
  }
  return first->dtype();
}

Shape common_shape(const Call& call, std::span<const MapArgument> arguments, const Into& out) {
  Shape shape;
  for (const MapArgument& argument : arguments) {
    if (argument.tensor() == nullptr) continue;
    const Shape& next = Handles::of_any(*argument.tensor()).layout.shape;
    if (shape.rank() == 0) {
      shape = next;
    } else if (next != shape) {
      const std::optional<Shape> both = broadcast_shapes(shape, next);
      if (!both) {
        call.reject(
            "the shapes {} and {} do not broadcast; counting from the last axis, sizes must be "
            "equal or 1",
            to_string(shape), to_string(next));
      }
      shape = *both;
    }
  }
  // As in NumPy, the operands stretch to fill the output, but it never stretches to fit them.
  const Tensor& given = out.tensor();
  if (given.defined() && broadcast_shapes(shape, given.shape()) == given.shape())
    shape = given.shape();
  return shape;
}

// Where troupe has chosen the type, it may not round a whole number, such as an id.
void require_exact_in_f32(const Call& call, Scalar value) {
  if (!value.has_integer_type() || static_cast<long double>(static_cast<float>(value.integer())) ==
                                       static_cast<long double>(value.integer()))
    return;
  call.reject(
      "with only numbers to choose from, the result is f32, which cannot hold {}; give an "
      "output of an integer type, or a tensor for one of them",
      value.integer());
}

Tensor map_on_group(const char* name, const FormulaTraits& formula,
                    std::span<const MapArgument> arguments, const Into& out) {
  std::array<const Tensor*, max_arguments + 1> tensors{};
  std::ranges::transform(arguments, tensors.begin(), &MapArgument::tensor);
  tensors.back() = if_defined(out);
  const Call call(name, tensors, or_on_group);
  const Shape shape = common_shape(call, arguments, out);
  if (out.tensor().defined()) call.require_shape(out.tensor(), shape, "the output");
  std::array<Lineup, max_arguments> lineups;
  for (std::size_t i = 0; i < arguments.size(); ++i)
    lineups[i] = Lineup::broadcast(tensors[i], shape.rank());
  std::vector own(arguments.begin(), arguments.end());
  return PartsCall(call, lineups, {out}).run(out, [&](const PartsCall::Member& part) {
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (tensors[i] != nullptr) own[i] = MapArgument(part(*tensors[i]));
    }
    return map(name, formula, own, part(out));
  });
}

// The output decides the order, or else the first operand whose order troupe has chosen.
const Tensor* leader_with_channels_last(std::span<const MapArgument> arguments, const Into& out) {
  const Tensor* leader = if_defined(out);
  for (const MapArgument& each : arguments) {
    if (leader == nullptr && each.tensor() != nullptr && is_reordered(*each.tensor()))
      leader = each.tensor();
  }
  const auto stretches_to_leader = [&](const MapArgument& each) {
    return each.tensor() == nullptr ||
           (each.tensor()->defined() &&
            broadcast_shapes(each.tensor()->shape(), leader->shape()) == leader->shape());
  };
  return leader != nullptr && has_channels_last(*leader) &&
                 std::ranges::all_of(arguments, stretches_to_leader)
             ? leader
             : nullptr;
}

Tensor map_with_channels_last(const char* name, const FormulaTraits& formula,
                              std::span<const MapArgument> arguments, const Into& out, int rank) {
  std::array<Tensor, max_arguments> views;
  std::vector own(arguments.begin(), arguments.end());
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (own[i].tensor() != nullptr && own[i].tensor()->rank() != 0)
      own[i] = MapArgument(views[i] = channels_to_end(*own[i].tensor(), rank));
  }
  if (!out.tensor().defined()) return channels_to_front(map(name, formula, own, {}));
  map(name, formula, own, into(channels_to_end(out.tensor())));
  return out.tensor();
}

}  // namespace

op::Constant constant_for(const Call& call, Scalar value, DType type) {
  if (is_floating(type)) {
    if (type != DType::f64 && std::isfinite(value.real()) &&
        std::isinf(static_cast<float>(value.real()))) {
      call.reject("{} is too large for {}; use f64", value.real(), to_string(type));
    }
    return {.real = value.real()};
  }
  const bool fits =
      value.is_integer() && kernels::with_type(type, [&]<class T>(T) {
        return static_cast<Index>(kernels::widen(kernels::narrow<T>(value.integer()))) ==
               value.integer();
      });
  if (!fits) {
    call.reject("{} cannot hold the scalar {}; convert the tensor with cast", to_string(type),
                value.real());
  }
  return {.integer = value.integer()};
}

op::Constant element_for(const Call& call, Scalar value, DType type) {
  if (is_float8(type)) {
    const Float8Format format(type);
    const std::uint8_t bits = format.encode(static_cast<float>(value.real()));
    if (const float stored = format.decode(bits); std::isnan(stored) != std::isnan(value.real()) ||
                                                  std::isinf(stored) != std::isinf(value.real()))
      call.reject("{} is too large for {}; use a wider type", value.real(), to_string(type));
    return {.integer = bits};
  }
  if (type == DType::f16 && std::isfinite(value.real()) &&
      std::isinf(static_cast<float>(Half(static_cast<float>(value.real()))))) {
    call.reject("{} is too large for f16; use bf16 or f32", value.real());
  }
  return constant_for(call, value, type);
}

Tensor fill(const Call& call, Tensor tensor, Scalar value) {
  const op::Map map{.formula = kernels::Formulas::id<kernels::formula::Identity>(),
                    .constant_mask = 1,
                    .type = tensor.dtype(),
                    .constants = {element_for(call, value, tensor.dtype())}};
  if (tensor.count() != 0) call.run(map, {tensor});
  return tensor;
}

Tensor map(const char* name, const FormulaTraits& formula, std::span<const MapArgument> arguments,
           const Into& out) {
  if (is_on_group(out) ||
      std::ranges::any_of(arguments, [](const auto& each) { return is_on_group(each.tensor()); }))
    return map_on_group(name, formula, arguments, out);
  if (const Tensor* leader = leader_with_channels_last(arguments, out))
    return map_with_channels_last(name, formula, arguments, out, leader->rank());
  if (is_tracing() && has_gradient_rule(formula.id))
    return traced_map(name, formula, arguments, out);
  std::array<const Tensor*, max_arguments> tensors{};
  for (std::size_t i = 0; i < arguments.size(); ++i) tensors[i] = arguments[i].tensor();
  const Call call(name, std::span(tensors).first(arguments.size()), {&out});
  op::Map op{.formula = formula.id, .type = common_type(call, formula, arguments, out)};
  for (const Tensor* tensor : tensors) {
    if (tensor != nullptr) call.require_arithmetic(*tensor);
  }
  const Shape shape = common_shape(call, arguments, out);
  Tensor result = call.result(out, shape, formula.compares ? DType::boolean : op.type);

  std::array<OpTensor, 1 + max_arguments> operands;
  operands[0] = result;
  std::forward_list<Layout> stretched;
  std::size_t count = 1;
  bool overlaps = false;
  const bool has_given_type =
      out.tensor().defined() || tensors[1] != nullptr || tensors[2] != nullptr;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (tensors[i] == nullptr) {
      op.constant_mask |= 1U << i;
      op.constants[i] = constant_for(call, arguments[i].scalar(), op.type);
      if (formula.selects && !has_given_type) require_exact_in_f32(call, arguments[i].scalar());
      continue;
    }
    const Layout* layout = &layout_of(*tensors[i]);
    if (layout->shape != shape) {
      layout = &stretched.emplace_front(layout->broadcast(shape).value_or(Layout{}));
    }
    operands[count++] = {*tensors[i], layout};
    // Each element is read before it is written, so the very same elements are no problem.
    overlaps =
        overlaps || (may_overlap(*tensors[i], result) && !layout->same_places(layout_of(result)));
  }
  if (shape.count() == 0) return result;

  const Tensor temporary = overlaps ? call.make(shape, result.dtype()) : Tensor();
  if (overlaps) operands[0] = temporary;
  call.run(op, std::span(operands).first(count));
  if (overlaps) call.copy(result, temporary);
  return result;
}

}  // namespace troupe::detail
