// The Llama family: its sizes, its weights and its forward pass.
#pragma once

#include <troupe/language_model.hpp>

namespace troupe::detail {

struct Llama {
  /// Slows the rotary frequencies down by `factor`. With an `original_length`, as in Llama 3, only
  /// those that turn less than `low_turns` times within that, and in part those under `high_turns`.
  struct RotaryScaling {
    double factor = 1, original_length = 0, low_turns = 0, high_turns = 0;
  };
  struct Weight {
    std::string name;
    Shape shape;
    /// How it is shared out over the workers that `weights` was asked for.
    std::optional<Split> split;
    /// It is in no file of the model's.
    bool is_adapter = false;
  };

  static std::string block_name(std::int64_t layer);
  std::vector<Weight> weights(int workers) const;
  /// The table's name, if the output layer is tied to that.
  const char* output_weight() const { return is_tied ? table : "lm_head.weight"; }

  Tensor embedded(const Weights& weights, const Tensor& tokens) const;
  /// `positions` are the context's, and `frequencies` come from the function of that name.
  Tensor block(const Weights& weights, std::int64_t layer, Tensor x, const TokenContext& context,
               const Tensor& positions, const Tensor& frequencies) const;
  Tensor losses(const Weights& weights, const Tensor& x, const Tensor& labels) const;
  Tensor logits(const Weights& weights, const Tensor& x) const;
  /// With adapters, the other weights become constants.
  Weights as_trained(const Weights& given) const;
  /// Of a product, by any name that ends with its own.
  bool has_adapter(std::string_view product) const;
  /// The name of an empty weight. So weights or a checkpoint of another alpha do not fit.
  std::string alpha_mark() const;
  static constexpr std::string_view alpha_prefix = "model.norm.lora_alpha=";
  double adapter_scale() const { return lora ? lora->alpha / static_cast<double>(lora->rank) : 0; }
  /// Undefined if they are not scaled.
  Tensor frequencies(const Group& group) const;

  static constexpr const char *table = "model.embed_tokens.weight",
                              *last_norm = "model.norm.weight";
  /// After a product's name.
  static constexpr const char *adapter_a = ".lora_A.weight", *adapter_b = ".lora_B.weight";
  static constexpr std::int64_t ignored_label = -100;

  std::int64_t layers = 0, width = 0, heads = 0, key_heads = 0, head_size = 0, hidden = 0;
  std::int64_t vocabulary = 0, max_length = 0;
  /// As in transformers, looking this id up gives its row no gradient.
  std::optional<std::int64_t> padding{};
  /// How many keys a token sees.
  std::optional<std::int64_t> window{};
  double epsilon = 0, rotary_base = 0;
  RotaryScaling scaling{};
  std::optional<LoraOptions> lora{};
  bool is_tied = false, norms_heads = false;
  /// Which products have a bias.
  bool qkv_bias = false, output_bias = false, mlp_bias = false;
};

}  // namespace troupe::detail
