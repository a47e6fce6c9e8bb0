// It is written on the public ops alone, so it runs on a worker or on a group, and is
// differentiated.
#include "models/llama.hpp"

#include <algorithm>
#include <numbers>
#include <numeric>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

namespace troupe::detail {
namespace {

// Whether `Split` gives each worker whole groups of heads, or a part of one group.
bool keeps_to_groups(std::int64_t heads, std::int64_t group, std::int64_t unit, int workers) {
  const std::int64_t units = heads / unit;
  std::int64_t begin = 0;
  for (int rank = 0; rank < workers && begin < heads; ++rank) {
    const std::int64_t end =
        begin + (unit * ((units / workers) + (rank < units % workers ? 1 : 0)));
    if (begin / group != (end - 1) / group && (begin % group != 0 || end % group != 0))
      return false;
    begin = end;
  }
  return true;
}

}  // namespace

std::string Llama::block_name(std::int64_t layer) {
  return "model.layers." + std::to_string(layer) + ".";
}

// In each pair of products, the first is split by its outputs and the second by its inputs. With
// more workers than key heads, k and v are replicated, and each worker uses the head that it needs.
std::vector<Llama::Weight> Llama::weights(int workers) const {
  const std::int64_t group = heads / key_heads;
  std::int64_t unit = workers > key_heads ? 1 : group;
  while (group % unit != 0 || !keeps_to_groups(heads, group, unit, workers)) ++unit;
  const std::optional<Split> of_keys =
      unit == group ? std::optional(Split(0, head_size)) : std::nullopt;
  // Products are faster where each share is a multiple of 8.
  const std::int64_t hidden_unit = std::gcd<std::int64_t>(hidden, 8);
  const Split of_table(0, std::gcd<std::int64_t>(vocabulary, 8));

  std::vector<Weight> all{{table, {vocabulary, width}, of_table}};
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    const std::string at = block_name(layer);
    const auto norm = [&](const char* name, std::int64_t size) {
      all.push_back({at + name + ".weight", {size}, std::nullopt});
    };
    const auto dense = [&](const char* name, const Shape& shape, const std::optional<Split>& split,
                           bool has_bias) {
      all.push_back({at + name + ".weight", shape, split});
      if (lora && has_adapter(name)) {
        const auto if_along = [&](int axis) {
          return split && split->axis == axis ? split : std::nullopt;
        };
        all.push_back({at + name + adapter_a, {lora->rank, shape[1]}, if_along(1), true});
        all.push_back({at + name + adapter_b, {shape[0], lora->rank}, if_along(0), true});
      }
      if (has_bias)
        all.push_back(
            {at + name + ".bias", {shape[0]}, split && split->axis == 0 ? split : std::nullopt});
    };
    norm("input_layernorm", width);
    dense("self_attn.q_proj", {heads * head_size, width}, Split(0, unit * head_size), qkv_bias);
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"})
      dense(name, {key_heads * head_size, width}, of_keys, qkv_bias);
    if (norms_heads) {
      for (const char* name : {"self_attn.q_norm", "self_attn.k_norm"}) norm(name, head_size);
    }
    dense("self_attn.o_proj", {width, heads * head_size}, Split(1, unit * head_size), output_bias);
    norm("post_attention_layernorm", width);
    for (const char* name : {"mlp.gate_proj", "mlp.up_proj"})
      dense(name, {hidden, width}, Split(0, hidden_unit), mlp_bias);
    dense("mlp.down_proj", {width, hidden}, Split(1, hidden_unit), mlp_bias);
  }
  all.push_back({last_norm, {width}, std::nullopt});
  if (lora) all.push_back({alpha_mark(), {0}, std::nullopt, true});
  if (!is_tied) all.push_back({output_weight(), {vocabulary, width}, of_table});
  return all;
}

std::string Llama::alpha_mark() const {
  return fmt::format("{}{}", alpha_prefix, lora ? lora->alpha : 0);
}

bool Llama::has_adapter(std::string_view product) const {
  return lora && std::ranges::count(lora->targets, product.substr(product.rfind('.') + 1)) != 0;
}

Weights Llama::as_trained(const Weights& given) const {
  if (!lora) return given;
  NamedTensors all = given.all();
  for (auto& [name, weight] : all) {
    if (!name.ends_with(adapter_a) && !name.ends_with(adapter_b)) weight = stop_gradient(weight);
  }
  return all;
}

Tensor Llama::embedded(const Weights& weights, const Tensor& tokens) const {
  Tensor rows = gather_rows(weights[table], tokens);
  if (!padding) return rows;
  return where(unsqueeze(cast(tokens, DType::i64) == *padding, -1), stop_gradient(rows), rows);
}

Tensor Llama::frequencies(const Group& group) const {
  if (scaling.factor == 1) return {};
  const Tensor plain = pow(rotary_base, group.arange(0, -head_size, -2, DType::f64) / head_size);
  if (scaling.original_length == 0) return plain / scaling.factor;
  const Tensor turns = plain * (scaling.original_length / (2 * std::numbers::pi));
  const Tensor kept =
      clamp((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns), 0, 1);
  return plain * (kept + ((1 - kept) / scaling.factor));
}

Tensor Llama::block(const Weights& weights, std::int64_t layer, Tensor x,
                    const TokenContext& context, const Tensor& positions,
                    const Tensor& frequencies) const {
  const Weights w = weights.within(block_name(layer));
  const auto dense = [&](const std::string& name, const Tensor& in, bool has_bias) {
    Tensor out = linear(in, w[name + ".weight"], has_bias ? w[name + ".bias"] : Tensor());
    if (!has_adapter(name)) return out;
    return out + linear(linear(in, w[name + adapter_a]) * adapter_scale(), w[name + adapter_b]);
  };
  const auto normalised = [&](const std::string& name, const Tensor& in) {
    return rms_norm(in, w[name + ".weight"], epsilon);
  };

  Tensor y = normalised("input_layernorm", x);
  const auto project = [&](const char* name, std::int64_t count) {
    return reshape(dense(name, y, qkv_bias), {x.size(0), x.size(1), count, head_size});
  };
  Tensor q = project("self_attn.q_proj", heads), k = project("self_attn.k_proj", key_heads);
  const Tensor v = project("self_attn.v_proj", key_heads);
  if (norms_heads) {
    q = normalised("self_attn.q_norm", q);
    k = normalised("self_attn.k_norm", k);
  }
  for (Tensor* each : {&q, &k})
    *each = rotary(*each, positions, {.base = rotary_base, .frequencies = frequencies});
  y = reshape(context.attend(layer, q, k, v, {}, window),
              {x.size(0), x.size(1), heads * head_size});
  x = x + dense("self_attn.o_proj", y, output_bias);

  y = normalised("post_attention_layernorm", x);
  const Tensor gate = silu(dense("mlp.gate_proj", y, mlp_bias));
  return x + dense("mlp.down_proj", gate * dense("mlp.up_proj", y, mlp_bias), mlp_bias);
}

Tensor Llama::losses(const Weights& weights, const Tensor& x, const Tensor& labels) const {
  return linear_cross_entropy(rms_norm(x, weights[last_norm], epsilon), weights[output_weight()],
                              labels, {.ignore = ignored_label});
}

Tensor Llama::logits(const Weights& weights, const Tensor& x) const {
  return linear(rms_norm(x, weights[last_norm], epsilon), weights[output_weight()]);
}

}  // namespace troupe::detail
