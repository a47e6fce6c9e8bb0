// The Llama family, from a folder of Hugging Face's: Llama, SmolLM2, Mistral, Qwen2 and Qwen3.
#pragma once

#include <troupe/data_parallel.hpp>
#include <troupe/generation.hpp>

namespace troupe {

/// Low-rank adapters, as `peft`'s. A product with the weight W becomes that with W + alpha / rank B
/// A.
struct LoraOptions {
  std::int64_t rank = 8;
  double alpha = 16;
  /// Which products of each block have one.
  std::vector<std::string> targets{"q_proj",    "k_proj",  "v_proj",   "o_proj",
                                   "gate_proj", "up_proj", "down_proj"};
  /// For the first values of A. B starts as zeros.
  std::uint64_t seed = 0;
};

/// It holds no weights, so nothing is on a GPU yet. They have the names and shapes of the files'.
/// A cheap, thread-safe handle.
class LanguageModel {
 public:
  /// Reads config.json, generation_config.json if it is there, and the headers of the safetensors
  /// files. It throws for a setting or a tensor that it would have to ignore. By default, the model
  /// has the files' type.
  explicit LanguageModel(const std::string& folder, std::optional<DType> type = {});

  /// The same model, whose weights include adapters. No other weight gets a gradient.
  LanguageModel with_lora(const LoraOptions& options = {}) const;

  DType dtype() const;
  std::int64_t vocabulary() const;
  /// The most tokens that a sequence may have.
  std::int64_t max_length() const;
  /// What generation_config.json says. The second is its `max_length`, at which a request ends
  /// that has no `max_tokens`.
  const GenerationOptions& generation_defaults() const;
  std::optional<std::int64_t> default_length() const;

  /// Read from the files, on a worker or split over a group. Each worker gets only its parts.
  Weights weights(const Group& group) const;
  /// Copies of other weights for this model, such as a trainer's, placed and typed in that way.
  Weights weights(const Group& group, const Weights& values) const;

  /// The logits of the token after each of `tokens` [batch, length].
  Tensor operator()(const Weights& weights, const Tensor& tokens) const;
  Tensor operator()(const Weights& given, const Tensor& tokens, const TokenContext& context) const;

  // For a `DataParallel`.

  /// The files' values, split over a worker or a group of this process.
  std::vector<Parameter> parameters(const Group& group) const;
  /// The embedding, each block, and the output layer with the loss. A shard is {tokens}, or
  /// {tokens, labels} of one shape. As in `transformers`, each token predicts the *next* label, and
  /// labels of -100 do not count. A `Loader`'s mask and lengths may follow.
  std::vector<DataParallel::Layer> layers() const;
  /// For `groups`. With adapters, they freeze the other weights. Otherwise there are none.
  std::vector<ParameterGroup> groups() const;
  /// For `distribute`, with so many `tensor_workers`.
  std::vector<std::pair<std::string, Split>> splits(int workers) const;

  /// Writes a folder that `transformers` loads, with these weights in their own type, and with the
  /// tokenizer's files if the model's folder has them. Adapters are merged into their weights.
  void save(const std::string& folder, const Weights& weights) const;
  /// Writes only the adapters, as a folder that `peft` loads.
  void save_adapters(const std::string& folder, const Weights& weights) const;

 private:
  struct State;
  const State& state() const;

  std::shared_ptr<const State> state_;
};

}  // namespace troupe
