// ATen's reductions and orderings.
#include <cmath>

#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

// None, or an empty list, stands for all.
Axes reduced_axes(const OpCall& c) {
  const std::vector<int> named = c.axes("dim");
  Axes axes = named.empty() || c.tensor().rank() == 0 ? Axes::all() : Axes(named);
  axes.kept = c.flag("keepdim");
  return axes;
}

Axis one_axis(const OpCall& c) { return c.flag("keepdim") ? keep(c.axis()) : Axis(c.axis()); }

Tensor summand(const OpCall& c) { return is_floating(c.type()) ? c.typed() : c.tensor(); }

Tensor position_of(const OpCall& c, bool is_max) {
  if (c.has("dim"))
    return is_max ? argmax(c.tensor(), one_axis(c)) : argmin(c.tensor(), one_axis(c));
  const Tensor position = is_max ? argmax(c.tensor()) : argmin(c.tensor());
  return reshape(position, Shape(std::vector<std::int64_t>(c.exported_result().sizes.size(), 1)));
}

// Without positions, equal elements share the gradient.
Tensor extreme_over(const OpCall& c, bool is_max) {
  const Tensor& x = c.tensor();
  const Axes axes = reduced_axes(c);
  const auto extreme = [&](const Axes& own) {
    return is_max ? max(stop_gradient(x), own) : min(stop_gradient(x), own);
  };
  if (!is_floating(x.dtype())) return extreme(axes);
  const Tensor wins = logical_and(x == extreme(keep(axes)), abs(x) < INFINITY);
  return extreme(axes) + (sum(where(wins, x - stop_gradient(x), 0), axes) /
                          maximum(sum(cast(wins, x.dtype()), axes), 1));
}

OpResults extreme_of(const OpCall& c) {
  const bool is_max = c.step.op == "max";
  if (c.has("other")) return find_op("maximum")->run(c);
  if (!c.has("dim")) return extreme_over(c, is_max);
  if (is_max) return max_with_position(c.tensor(), one_axis(c));
  return Ranked{min(c.tensor(), one_axis(c)), argmin(c.tensor(), one_axis(c))};
}

OpResults spread_of_values(const OpCall& c) {
  const double correction = c.real("correction", c.flag("unbiased", true) ? 1 : 0);
  const Tensor spread =
      (c.step.op.starts_with("var") ? var : stddev)(c.typed(), reduced_axes(c), correction, {});
  if (!c.step.op.ends_with("mean")) return spread;
  return Tensors{spread, mean(c.typed(), reduced_axes(c))};
}

OpResults vector_norm(const OpCall& c) {
  const double order = c.real(c.has("p") ? "p" : "ord", 2);
  const Tensor x = c.typed();
  const Axes axes = reduced_axes(c);
  if (order == 2) return norm(x, axes);
  if (order == 0) return sum(x != 0, axes);
  if (std::isinf(order)) return order > 0 ? max(abs(x), axes) : min(abs(x), axes);
  return order == 1 ? sum(abs(x), axes) : pow(sum(pow(abs(x), order), axes), 1 / order);
}

OpResults along_axis(const OpCall& c) {
  const Tensor rows = transpose(c.typed(), c.axis(), -1);
  return transpose(c.step.op.ends_with("log_softmax") ? log_softmax(rows) : softmax(rows), c.axis(),
                   -1);
}

OpResults top_values(const OpCall& c) {
  const int axis = c.axis("dim", -1);
  if (c.flag("largest", true)) return top_k(c.tensor(), c.integer("k"), axis);
  const auto [values, positions] = sort(c.tensor(), axis);
  return Ranked{slice(values, axis, 0, c.integer("k")), slice(positions, axis, 0, c.integer("k"))};
}

OpResults similarity(const OpCall& c) {
  const Tensor a = c.typed("x1"), b = c.typed("x2"), product = a * b;
  const int axis = OpCall::axis_within(c.integer("dim", 1), product.rank());
  const auto length = [&](const Tensor& x) {
    return maximum(norm(broadcast_to(x, product.shape()), axis), c.real("eps", 1e-8));
  };
  return sum(product, axis) / (length(a) * length(b));
}

}  // namespace

std::vector<AtenOp> reducing_ops() {
  // clang-format off
  return {
    {"sum", "self dim keepdim dtype", TROUPE_GIVES(sum(summand(c), reduced_axes(c)))},
    {"mean", "self dim keepdim dtype", TROUPE_GIVES(mean(c.typed(), reduced_axes(c)))},
    {"cumsum", "self dim dtype", TROUPE_GIVES(cumsum(summand(c), c.axis()))},
    {"logsumexp", "self dim keepdim", TROUPE_GIVES(logsumexp(c.typed(), reduced_axes(c)))},
    {"any", "self dim keepdim", TROUPE_GIVES(any(c.tensor(), reduced_axes(c)))},
    {"all", "self dim keepdim", TROUPE_GIVES(all(c.tensor(), reduced_axes(c)))},
    {"max min", "self other dim keepdim", extreme_of},
    {"amax amin", "self dim keepdim", TROUPE_GIVES(extreme_over(c, c.step.op == "amax"))},
    {"argmax argmin", "self dim keepdim", TROUPE_GIVES(position_of(c, c.step.op == "argmax"))},
    {"var std var_mean std_mean", "self dim unbiased correction keepdim", spread_of_values},
    {"linalg_vector_norm norm", "self ord p dim keepdim dtype", vector_norm},
    {"softmax _softmax log_softmax _log_softmax", "self dim dtype half_to_float", along_axis},
    {"topk", "self k dim largest sorted", top_values},
    {"sort", "self stable dim descending", TROUPE_GIVES(sort(c.tensor(), c.axis("dim", -1), c.flag("descending")))},
    {"argsort", "self stable dim descending", TROUPE_GIVES(argsort(c.tensor(), c.axis("dim", -1), c.flag("descending")))},
    {"cosine_similarity", "x1 x2 dim eps", similarity},
  };
  // clang-format on
}

}  // namespace troupe::detail
