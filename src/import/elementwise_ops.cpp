// ATen's element-wise ops. Operands are first brought to the result's type.
#include <cmath>
#include <numbers>

#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

// troupe has no arithmetic on bool, and none with fractions on integers.
DType numeric_type(const OpCall& c) { return c.type() == DType::boolean ? DType::u8 : c.type(); }
DType floating_type(const OpCall& c) { return is_floating(c.type()) ? c.type() : DType::f64; }

template <Tensor (*Function)(const Tensor&, const Into&)>
OpResults of_one(const OpCall& c) {
  return Function(c.typed(), {});
}
template <Tensor (*Function)(const Tensor&, const Into&)>
OpResults rounded(const OpCall& c) {
  return is_floating(c.type()) ? Function(c.typed(), {}) : c.tensor();
}
template <Tensor (*Function)(const Value&, const Value&, const Into&)>
OpResults of_two(const OpCall& c) {
  return Function(c.operand_as("self", numeric_type(c)), c.operand_as("other", numeric_type(c)),
                  {});
}
template <Tensor (*Function)(const Value&, const Value&, const Into&)>
OpResults compared(const OpCall& c) {
  const DType type = c.common_type("self", "other");
  return Function(c.operand_as("self", type), c.operand_as("other", type), {});
}

// a + sign alpha b.
Tensor weighted_sum(const OpCall& c, std::string_view a, std::string_view b, int sign) {
  const Value first = c.operand_as(a, numeric_type(c)), second = c.operand_as(b, numeric_type(c));
  if (c.real("alpha", 1) != 1) return axpby(1, first, sign * c.real("alpha"), second);
  if (first.tensor() != nullptr && second.tensor() == nullptr && second.scalar().real() == 0 &&
      !is_floating(c.type()))
    return *first.tensor();
  return sign > 0 ? first + second : first - second;
}

// A tensor with no axes does not widen the result, but as a factor, it keeps its own range.
bool has_wide_factor(const OpCall& c) {
  const auto is_wide = [&](const char* name) {
    return c.is_tensor(name) && c.tensor(name).rank() == 0 && size_of(c.tensor(name).dtype()) > 2;
  };
  return c.type() == DType::f16 && (is_wide("self") || is_wide("other"));
}

OpResults multiplied(const OpCall& c) {
  if (has_wide_factor(c))
    return cast(c.operand_as("self", DType::f32) * c.operand_as("other", DType::f32), c.type());
  return !c.is_tensor("other") && c.real("other") == 1 ? c.typed() : of_two<mul>(c);
}

// Equal operands share the gradient.
OpResults extreme_of_two(const OpCall& c) {
  const bool is_max = c.step.op.starts_with("max");
  if (!is_floating(c.type())) return is_max ? of_two<maximum>(c) : of_two<minimum>(c);
  const Tensor a = c.typed(), b = c.typed("other");
  const Tensor best = is_max ? maximum(a, b) : minimum(a, b);
  return where(logical_and(a == b, abs(a) < INFINITY), a + ((b - a) / 2), best);
}

OpResults divided(const OpCall& c) {
  const std::string_view mode = c.text("rounding_mode");
  if (mode == "floor") return of_two<floor_divide>(c);
  const DType type = has_wide_factor(c) ? DType::f32 : floating_type(c);
  const Tensor quotient =
      OpCall::converted(c.operand_as("self", type) / c.operand_as("other", type), floating_type(c));
  return mode == "trunc" ? trunc(quotient) : quotient;
}

OpResults truncated_remainder(const OpCall& c) {
  const Tensor x = c.typed();
  const Value divisor = c.operand("other");
  const Tensor size =
      abs(x) % (divisor.tensor() != nullptr ? Value(abs(*divisor.tensor()))
                                            : Value(std::abs(divisor.scalar().real())));
  return where(x < 0, -size, size);
}

OpResults clamped(const OpCall& c) {
  const Tensor x = c.typed();
  if (c.has("min") && c.has("max")) return clamp(x, c.operand("min"), c.operand("max"));
  // At the bound itself, the gradient goes to x.
  return c.has("min") ? where(x < c.operand("min"), c.operand("min"), x)
                      : where(x > c.operand("max"), c.operand("max"), x);
}

Tensor truth_of(const OpCall& c, std::string_view name) {
  return c.is_tensor(name) ? c.tensor_as(name, DType::boolean)
                           : c.group.full({}, c.flag(name), DType::boolean);
}

const char* unless_on_bools(const ExportedStep& step, const std::vector<ExportedValue>& values) {
  const bool gives_bool = !step.results.empty() && step.results[0] &&
                          values[step.results[0].value_or(0)].type == DType::boolean;
  return gives_bool ? nullptr : "integers";
}

OpResults chosen(const OpCall& c) {
  const Value first = c.operand("self");
  return where(c.tensor_as("condition", DType::boolean),
               first.tensor() != nullptr || c.is_tensor("other")
                   ? first
                   : c.group.full({}, first.scalar(), c.type()),
               c.operand("other"));
}

OpResults without_nan(const OpCall& c) {
  const Tensor x = c.typed();
  if (!is_floating(c.type())) return x;
  const double most = largest_finite(c.type());
  return where(isnan(x), c.real("nan", 0),
               where(x == INFINITY, c.real("posinf", most),
                     where(x == -INFINITY, c.real("neginf", -most), x)));
}

Tensor hard_clamp(const Tensor& x, double low, double high) {
  return where(x <= low, low, where(x >= high, high, x));
}
Tensor size_as_real(const OpCall& c) {
  return abs(is_floating(c.tensor().dtype()) ? c.tensor() : cast(c.tensor(), DType::f32));
}

OpResults with_slopes(const OpCall& c) {
  const Tensor x = c.typed();
  Tensor slopes = x.rank() < 2 ? reshape(c.typed("weight"), {}) : reshape(c.typed("weight"), {-1});
  while (slopes.rank() + 1 < x.rank()) slopes = unsqueeze(slopes, -1);
  return where(x > 0, x, x * slopes);
}

OpResults gated(const OpCall& c) {
  const Tensors halves = split(c.tensor(), 2, c.axis("dim", -1));
  return halves[0] * sigmoid(halves[1]);
}

}  // namespace

std::vector<AtenOp> elementwise_ops() {
  constexpr auto never = AtenOp::Views::never;
  // clang-format off
  return {
    {"add", "self other alpha", TROUPE_GIVES(weighted_sum(c, "self", "other", 1))},
    {"sub subtract", "self other alpha", TROUPE_GIVES(weighted_sum(c, "self", "other", -1))},
    {"rsub", "self other alpha", TROUPE_GIVES(weighted_sum(c, "other", "self", -1))},
    {"mul multiply", "self other", multiplied},
    {"div divide true_divide", "self other rounding_mode", divided},
    {"floor_divide", "self other", of_two<floor_divide>},
    {"remainder", "self other", of_two<remainder>},
    {"fmod", "self other", truncated_remainder},
    {"maximum minimum", "self other", extreme_of_two},
    {"pow", "self exponent", TROUPE_GIVES(pow(c.operand_as("self", floating_type(c)), c.operand_as("exponent", floating_type(c))))},
    {"square", "self", TROUPE_GIVES(c.typed() * c.typed())},
    {"addcmul", "self tensor1 tensor2 value", TROUPE_GIVES(axpby(1, c.typed(), c.scalar("value", 1), c.typed("tensor1") * c.typed("tensor2")))},
    {"addcdiv", "self tensor1 tensor2 value", TROUPE_GIVES(axpby(1, c.typed(), c.scalar("value", 1), c.typed("tensor1") / c.typed("tensor2")))},
    {"lerp", "self end weight", TROUPE_GIVES(c.typed() + (c.operand("weight") * (c.typed("end") - c.typed())))},
    {"clamp clip clamp_min clamp_max", "self min max", clamped},
    {"where", "condition self other", chosen, never,
     [](const ExportedStep& step, const auto&) { return step.find("other") != nullptr ? nullptr : "only a condition"; }},
    {"masked_fill", "self mask value", TROUPE_GIVES(where(c.tensor("mask"), c.operand_as("value", c.tensor().dtype()), c.tensor()))},
    {"nan_to_num", "self nan posinf neginf", without_nan},

    {"neg negative", "self", of_one<neg>}, {"abs absolute", "self", of_one<abs>}, {"sign sgn", "self", of_one<sign>},
    {"exp", "self", of_one<exp>}, {"expm1", "self", of_one<expm1>}, {"log", "self", of_one<log>},
    {"log1p", "self", of_one<log1p>}, {"sqrt", "self", of_one<sqrt>}, {"rsqrt", "self", of_one<rsqrt>},
    {"reciprocal", "self", of_one<reciprocal>}, {"sin", "self", of_one<sin>}, {"cos", "self", of_one<cos>},
    {"erf", "self", of_one<erf>}, {"tanh", "self", of_one<tanh>}, {"sigmoid", "self", of_one<sigmoid>},
    {"floor", "self", rounded<floor>}, {"ceil", "self", rounded<ceil>}, {"round", "self", rounded<round>},
    {"trunc", "self", rounded<trunc>},
    {"log2", "self", TROUPE_GIVES(log(c.tensor_as("self", DType::f64)) / std::numbers::ln2)},
    {"log10", "self", TROUPE_GIVES(log(c.typed()) / std::numbers::ln10)},
    {"exp2", "self", TROUPE_GIVES(pow(2, c.typed()))},
    {"tan", "self", TROUPE_GIVES(sin(c.typed()) / cos(c.typed()))},

    {"relu", "self", of_one<relu>}, {"silu", "self", of_one<silu>}, {"hardswish", "self", of_one<hardswish>},
    {"gelu", "self approximate", TROUPE_GIVES(c.text("approximate") == "tanh" ? gelu(c.typed()) : exact_gelu(c.typed()))},
    {"leaky_relu", "self negative_slope", TROUPE_GIVES(leaky_relu(c.typed(), c.real("negative_slope", 0.01)))},
    {"elu", "self alpha scale", TROUPE_GIVES(c.has("scale") ? elu(c.typed(), c.real("alpha", 1)) * c.real("scale") : elu(c.typed(), c.real("alpha", 1)))},
    {"selu", "self", TROUPE_GIVES(elu(c.typed(), 1.6732632423543772) * 1.0507009873554805)},
    {"softplus", "self beta threshold", TROUPE_GIVES(softplus(c.typed(), c.real("beta", 1), c.real("threshold", 20)))},
    {"log_sigmoid", "self", TROUPE_GIVES(-softplus(-c.typed(), 1, 40))},
    {"mish", "self", TROUPE_GIVES(c.typed() * tanh(softplus(c.typed())))},
    {"hardtanh", "self min_val max_val", TROUPE_GIVES(hard_clamp(c.typed(), c.real("min_val", -1), c.real("max_val", 1)))},
    {"relu6", "self", TROUPE_GIVES(hard_clamp(c.typed(), 0, 6))},
    {"hardsigmoid", "self", TROUPE_GIVES((hard_clamp(c.typed(), -3, 3) + 3) / 6)},
    {"threshold", "self threshold value", TROUPE_GIVES(where(c.typed() <= c.real("threshold"), c.real("value"), c.typed()))},
    {"prelu", "self weight", with_slopes},
    {"glu", "self dim", gated},

    {"eq", "self other", compared<equal>}, {"ne not_equal", "self other", compared<not_equal>},
    {"lt less", "self other", compared<less>}, {"le less_equal", "self other", compared<less_equal>},
    {"gt greater", "self other", compared<greater>}, {"ge greater_equal", "self other", compared<greater_equal>},
    {"isnan", "self", TROUPE_GIVES(c.tensor() != c.tensor())},
    {"isinf", "self", TROUPE_GIVES(size_as_real(c) == INFINITY)},
    {"isfinite", "self", TROUPE_GIVES(size_as_real(c) < INFINITY)},
    {"logical_and __and__ bitwise_and", "self other", TROUPE_GIVES(logical_and(truth_of(c, "self"), truth_of(c, "other"))), never, unless_on_bools},
    {"logical_or __or__ bitwise_or", "self other", TROUPE_GIVES(logical_or(truth_of(c, "self"), truth_of(c, "other"))), never, unless_on_bools},
    {"logical_xor __xor__ bitwise_xor", "self other", TROUPE_GIVES(truth_of(c, "self") != truth_of(c, "other")), never, unless_on_bools},
    {"logical_not bitwise_not", "self", TROUPE_GIVES(logical_not(truth_of(c, "self"))), never, unless_on_bools},
  };
  // clang-format on
}

}  // namespace troupe::detail
