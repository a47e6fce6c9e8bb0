// Each is a forward pass only.
#include "models.hpp"

#include <fmt/core.h>

namespace bench {
namespace {

using namespace troupe;

constexpr double bert_dropout = 0.1;
constexpr std::int64_t bert_classes = 2, least_of_second_class = 4000;

bool is_encoder(const Model& model) { return model.family >= Family::vit; }
std::string block_name(std::int64_t layer) { return fmt::format("h.{}.", layer); }

class ParameterList {
 public:
  ParameterList(const Model& model, Worker worker) : model_(model), worker_(std::move(worker)) {}

  void add(const std::string& name, const Shape& shape, double value = 0) {
    all.push_back({name, worker_.full(shape, value)});
  }
  void add_linear(const std::string& name, std::int64_t outputs, std::int64_t inputs) {
    add(name + ".weight", {outputs, inputs});
    if (is_encoder(model_)) add(name + ".bias", {outputs});
    if (model_.lora_rank == 0) return;
    adapters.push_back({name + ".lora_a", worker_.zeros({model_.lora_rank, inputs})});
    adapters.push_back({name + ".lora_b", worker_.zeros({outputs, model_.lora_rank})});
  }
  void add_norm(const std::string& name, std::int64_t size) {
    add(name + ".weight", {size}, 1);
    if (is_encoder(model_)) add(name + ".bias", {size});
  }

  void add_block(const std::string& at) {
    const std::int64_t width = model_.shape.width, queries = model_.shape.heads * model_.head_size,
                       keys = model_.key_heads * model_.head_size;
    const bool is_fused = model_.family == Family::fused_llama;
    add_norm(at + "ln_1", width);
    if (is_fused) {
      add_linear(at + "qkv", queries + (2 * keys), width);
    } else {
      add_linear(at + "q", queries, width);
      for (const char* name : {"k", "v"}) add_linear(at + name, keys, width);
    }
    add_linear(at + "out", width, queries);
    if (model_.family == Family::qwen) {
      for (const char* name : {"ln_q", "ln_k"}) add_norm(at + name, model_.head_size);
    }
    add_norm(at + "ln_2", width);
    if (!is_fused && !is_encoder(model_)) add_linear(at + "gate", model_.hidden, width);
    add_linear(at + "up", model_.hidden * (is_fused ? 2 : 1), width);
    add_linear(at + "down", width, model_.hidden);
  }

  std::vector<Parameter> all, adapters;

 private:
  const Model& model_;
  Worker worker_;
};

class Forward {
 public:
  Forward(const Model& model, const Weights& weights) : model_(model), weights_(weights) {}

  Tensor dense(const std::string& name, const Tensor& x) const {
    Tensor y = linear(x, weights_[name + ".weight"],
                      is_encoder(model_) ? weights_[name + ".bias"] : Tensor());
    if (model_.lora_rank == 0) return y;
    return y + linear(linear(x, weights_[name + ".lora_a"]), weights_[name + ".lora_b"]);
  }
  Tensor normalised(const std::string& name, const Tensor& x) const {
    const Tensor& gain = weights_[name + ".weight"];
    return is_encoder(model_) ? layer_norm(x, gain, weights_[name + ".bias"]) : rms_norm(x, gain);
  }

  Tensor blocks(Tensor x, const Tensor& lengths = {}) const {
    const Tensor positions = is_encoder(model_) ? Tensor() : x.group().arange(x.size(1));
    for (std::int64_t layer = 0; layer < model_.shape.layers; ++layer) {
      const std::string at = block_name(layer);
      x = x + dropped(attend(at, normalised(at + "ln_1", x), positions, lengths));
      x = x + dropped(mlp(at, normalised(at + "ln_2", x)));
    }
    return normalised("ln_f", x);
  }

 private:
  Tensor dropped(const Tensor& x) const {
    return model_.family == Family::bert ? dropout(x, bert_dropout).y : x;
  }

  Tensor attend(const std::string& at, const Tensor& x, const Tensor& positions,
                const Tensor& lengths) const {
    const auto heads = [&](const char* name) {
      return reshape(dense(at + name, x), {x.size(0), x.size(1), -1, model_.head_size});
    };
    Tensors qkv = model_.family == Family::fused_llama
                      ? split(heads("qkv"),
                              {model_.shape.heads, model_.key_heads, model_.key_heads}, /*axis=*/2)
                      : Tensors{heads("q"), heads("k"), heads("v")};
    if (model_.family == Family::qwen)
      qkv = {normalised(at + "ln_q", qkv[0]), normalised(at + "ln_k", qkv[1]), qkv[2]};
    if (!is_encoder(model_)) qkv = {rotary(qkv[0], positions), rotary(qkv[1], positions), qkv[2]};
    const Tensor y =
        attention(qkv[0], qkv[1], qkv[2], {.causal = !is_encoder(model_), .key_lengths = lengths});
    return dense(at + "out", reshape(y, {x.size(0), x.size(1), -1}));
  }

  Tensor mlp(const std::string& at, const Tensor& x) const {
    if (is_encoder(model_)) return dense(at + "down", exact_gelu(dense(at + "up", x)));
    if (model_.family == Family::fused_llama) {
      const Tensors halves = split(dense(at + "up", x), 2, /*axis=*/2);
      return dense(at + "down", silu(halves[0]) * halves[1]);
    }
    const Tensor gate = silu(dense(at + "gate", x));
    return dense(at + "down", gate * dense(at + "up", x));
  }

  const Model& model_;
  const Weights& weights_;
};

}  // namespace

std::vector<Parameter> parameters_of(const Model& model, const Worker& worker) {
  if (model.family == Family::gpt2) return example::gpt_parameters(worker, model.shape, 0);
  const auto& [layers, heads, width, vocabulary, positions] = model.shape;
  ParameterList list(model, worker);
  if (model.family == Family::vit) {
    list.add_linear("patches", width, width);
    list.add("class_token", {1, width});
  } else {
    list.add("embedding", {vocabulary, width});
  }
  if (is_encoder(model)) list.add("places", {positions, width});
  for (std::int64_t layer = 0; layer < layers; ++layer) list.add_block(block_name(layer));
  list.add_norm("ln_f", width);
  if (model.has_own_head())
    list.add_linear("head", model.family == Family::bert ? bert_classes : vocabulary, width);
  list.all.insert(list.all.end(), list.adapters.begin(), list.adapters.end());
  return list.all;
}

std::vector<std::pair<std::string, Split>> splits_of(const Model& model) {
  const std::int64_t head = model.head_size, queries = model.shape.heads * head,
                     keys = model.key_heads * head;
  std::vector<std::pair<std::string, Split>> splits{
      {"embedding", 0}, {"*.out.weight", {1, head}}, {"*.down.weight", 1}};
  if (model.family == Family::fused_llama) {
    splits.insert(splits.end(), {{"*.qkv.weight", {0, head, {queries, keys, keys}}},
                                 {"*.up.weight", {0, 1, {model.hidden, model.hidden}}},
                                 {"head.weight", 0}});
    return splits;
  }
  for (const char* name : {"*.q.weight", "*.k.weight", "*.v.weight"})
    splits.emplace_back(name, Split(0, head));
  for (const char* name : {"*.gate.weight", "*.up.weight"}) splits.emplace_back(name, 0);
  return splits;
}

Tensor losses_of(const Model& model, const Weights& weights, const Tensors& batch) {
  const Forward forward(model, weights);
  const Tensor &tokens = batch[0], first = select(tokens, 1, 0);
  const std::int64_t length = model.shape.positions;
  if (model.family == Family::vit) {
    const Tensor class_tokens =
        broadcast_to(weights["class_token"], {tokens.size(0), 1, model.shape.width});
    const Tensor x =
        concatenate({class_tokens, forward.dense("patches", batch[1])}, 1) + weights["places"];
    return cross_entropy(forward.dense("head", select(forward.blocks(x), 1, 0)), first).loss;
  }
  const Tensor embedded = gather_rows(weights["embedding"], slice(tokens, 1, 0, length));
  if (model.family == Family::bert) {
    const Tensor y = forward.blocks(embedded + weights["places"], batch[1]);
    return cross_entropy(forward.dense("head", select(y, 1, 0)),
                         cast(first >= least_of_second_class, DType::i64))
        .loss;
  }
  const Tensor& head = weights[model.has_own_head() ? "head.weight" : "embedding"];
  const Tensor x = forward.blocks(embedded), labels = slice(tokens, 1, 1, length + 1);
  return model.lora_rank != 0 ? linear_cross_entropy(x, head, labels)
                              : cross_entropy(linear(x, head), labels).loss;
}

}  // namespace bench
