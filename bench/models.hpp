// The models that gpt.cpp trains, besides the example's GPT-2. They are written as Hugging Face
// writes them, with no thought of what fuses. torch_models.py has the same ones.
#pragma once

#include <string>
#include <vector>

#include "examples/gpt.hpp"

namespace bench {

enum class Family : std::uint8_t {
  gpt2,
  /// With q, k and v in one weight, gate and up in another, and a head of its own.
  fused_llama,
  llama,
  qwen,
  vit,
  bert,
};

struct Model {
  std::string name;
  Family family;
  /// A ViT's vocabulary is its classes, and its positions count the class token.
  example::GptShape shape;
  std::int64_t key_heads = 0, head_size = 0, hidden = 0;
  /// Unless it is 0, each product of a block has an adapter, whose names have "lora" in them.
  std::int64_t lora_rank = 0;
  /// For a Llama whose output layer is not its embedding.
  bool is_untied = false;

  bool has_own_head() const {
    return is_untied || (family != Family::llama && family != Family::qwen);
  }
};

/// Gains are 1 and biases 0. The matrices are left to the caller.
std::vector<troupe::Parameter> parameters_of(const Model& model, const troupe::Worker& worker);

/// For `DataParallelOptions::distribute`, of a Llama or a Qwen.
std::vector<std::pair<std::string, troupe::Split>> splits_of(const Model& model);

/// The batch has tokens [batch, positions + 1]. For a ViT, the first of those is the label, and the
/// patches follow. For BERT, the first decides the label, and the lengths follow.
troupe::Tensor losses_of(const Model& model, const troupe::Weights& weights,
                         const troupe::Tensors& batch);

}  // namespace bench
