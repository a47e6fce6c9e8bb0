// ATen's products, norms and attention.
#include <cmath>

#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

Tensor factor(const OpCall& c, std::string_view name) {
  return c.tensor_as(name, c.product_type());
}

// troupe multiplies only floating types.
Tensor product_of(const OpCall& c, std::string_view a, std::string_view b) {
  const DType type = is_floating(c.type()) ? c.product_type() : DType::f64;
  return matmul(c.tensor_as(a, type), c.tensor_as(b, type));
}

// beta self + alpha a b. With a beta of 0, `self` is not read.
Tensor product_added(const OpCall& c, std::string_view a, std::string_view b) {
  const Tensor product = product_of(c, a, b);
  const double alpha = c.real("alpha", 1), beta = c.real("beta", 1);
  if (beta == 0) return alpha == 1 ? product : product * alpha;
  const Tensor added = c.tensor_as("self", product.dtype());
  return alpha == 1 && beta == 1 ? product + added : axpby(alpha, product, beta, added);
}

OpResults summed_product(const OpCall& c) {
  Tensors operands = c.tensors("tensors");
  for (Tensor& each : operands)
    each = OpCall::converted(each, is_floating(c.type()) ? c.product_type() : DType::f64);
  return einsum(c.text("equation"), operands);
}

// Over the last axes, as many as `normalized_shape` has.
OpResults normalised_rows(const OpCall& c) {
  const Tensor x =
      c.exported("input").type == c.exported_result().type ? c.tensor("input") : c.typed("input");
  const int kept = x.rank() - static_cast<int>(c.integers("normalized_shape").size());
  Shape rows;
  for (int axis = 0; axis < kept; ++axis) rows.push_back(x.size(axis));
  rows.push_back(Shape(c.integers("normalized_shape")).count());
  const auto vector = [&](std::string_view name) {
    return c.has(name) ? reshape_or_copy(c.tensor_as(name, x.dtype()), {-1}) : Tensor();
  };
  const double usual = c.exported("input").type == DType::f64 ? 0x1p-52 : 0x1p-23;
  const Tensor flat = reshape_or_copy(x, rows);
  return reshape(c.step.op == "rms_norm"
                     ? rms_norm(flat, vector("weight"), c.real("eps", usual))
                     : layer_norm(flat, vector("weight"), vector("bias"), c.real("eps", 1e-5)),
                 x.shape());
}

OpResults with_norm_set(const OpCall& c) {
  const Tensor direction = factor(c, "v");
  std::vector<int> others;
  for (int axis = 0; axis < direction.rank(); ++axis) {
    if (axis != c.integer("dim", 0)) others.push_back(axis);
  }
  return direction *
         (factor(c, "g") / (others.empty() ? abs(direction) : norm(direction, keep(Axes(others)))));
}

// From [..., heads, tokens, size] to [batch, tokens, heads, size], with zeros up to that size.
Tensor heads_for_attention(Tensor x, std::int64_t batch, std::int64_t size) {
  while (x.rank() < 4) x = unsqueeze(x, 0);
  if (x.size(3) < size) x = pad(x, {0, size - x.size(3)});
  if (x.size(0) != batch) x = broadcast_to(x, {batch, x.size(1), x.size(2), size});
  return transpose(x, 1, 2);
}

// `masks` is not ATen's. See rewrite_masks.
OpResults attended(const OpCall& c) {
  const Tensor queries = factor(c, "query"), keys = factor(c, "key"), values = factor(c, "value");
  const std::int64_t size = std::max(queries.size(-1), values.size(-1)), length = queries.size(-2);
  const auto batch_of = [](const Tensor& x) { return x.rank() == 4 ? x.size(0) : 1; };
  const std::int64_t batch = batch_of(queries) == 1 ? batch_of(keys) : batch_of(queries);
  AttentionOptions options{
      .causal = c.flag("is_causal"),
      .scale = c.real("scale", 1 / std::sqrt(static_cast<double>(queries.size(-1)))),
      .dropout = c.real("dropout_p", 0)};
  const auto add_mask = [&](const Tensor& mask) {
    if (is_floating(mask.dtype())) options.bias = mask;
    if (!is_floating(mask.dtype()))
      options.mask = options.mask.defined() ? logical_and(options.mask, mask) : mask;
  };
  if (c.has("attn_mask")) add_mask(c.tensor("attn_mask"));
  for (const Tensor& each : c.has("masks") ? c.tensors("masks") : Tensors{}) add_mask(each);
  // ATen aligns the first query with the first key, and troupe the last with the last.
  if (options.causal && length != keys.size(-2)) {
    options.causal = false;
    add_mask(unsqueeze(c.group.arange(length), 1) >= c.group.arange(keys.size(-2)));
  }
  Tensor y = transpose(
      attention(heads_for_attention(queries, batch, size), heads_for_attention(keys, batch, size),
                heads_for_attention(values, batch, size), options),
      1, 2);
  while (y.rank() > c.exported_result().rank()) y = squeeze(y, 0);
  return slice(y, -1, 0, values.size(-1));
}

// For `rewrite_rotary`. The input is [batch, heads, tokens, size].
OpResults turned(const OpCall& c) {
  const Tensor x = transpose(c.tensor(), 1, 2);
  return transpose(rotary(x, reshape_or_copy(c.tensor("positions"), {-1, x.size(1)}),
                          {.frequencies = c.tensor("frequencies")}),
                   1, 2);
}

}  // namespace

std::vector<AtenOp> layer_ops() {
  constexpr auto never = AtenOp::Views::never;
  // clang-format off
  return {
    {"linear", "input weight bias", TROUPE_GIVES(linear(factor(c, "input"), factor(c, "weight"), factor(c, "bias")))},
    {"matmul", "self other", TROUPE_GIVES(product_of(c, "self", "other"))},
    {"mm bmm", "self mat2", TROUPE_GIVES(product_of(c, "self", "mat2"))},
    {"mv", "self vec", TROUPE_GIVES(product_of(c, "self", "vec"))},
    {"dot", "self tensor", TROUPE_GIVES(product_of(c, "self", "tensor"))},
    {"outer", "self vec2", TROUPE_GIVES(unsqueeze(c.typed(), 1) * c.typed("vec2"))},
    {"addmm", "self mat1 mat2 beta alpha", TROUPE_GIVES(product_added(c, "mat1", "mat2"))},
    {"baddbmm", "self batch1 batch2 beta alpha", TROUPE_GIVES(product_added(c, "batch1", "batch2"))},
    {"einsum", "equation tensors path", summed_product},
    {"layer_norm native_layer_norm rms_norm", "input normalized_shape weight bias eps", normalised_rows},
    {"_weight_norm", "v g dim", with_norm_set},
    {"scaled_dot_product_attention", "query key value attn_mask dropout_p is_causal scale enable_gqa", attended, never,
     [](const ExportedStep& step, const auto& values) { const auto q = step.value("query"); return q && values[*q].rank() > 4 ? "more than four axes" : nullptr; }},
    {"troupe.rotary", "self positions frequencies", turned},
  };
  // clang-format on
}

}  // namespace troupe::detail
