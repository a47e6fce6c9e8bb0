// The encoder's forward pass, and where its weights are in a file.
#include "encoder.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace example {

using namespace troupe;

Tensor encode(const Tensors& weights, std::int64_t heads, const Tensor& tokens,
              const Packing& packing) {
  std::size_t used = 2;
  const auto dense = [&](const Tensor& x) {
    used += 2;
    return linear(x, weights[used - 2], weights[used - 1]);
  };
  const auto normalised = [&](const Tensor& x) {
    used += 2;
    return layer_norm(x, weights[used - 2], weights[used - 1], /*epsilon=*/1e-12);
  };

  Tensor x =
      normalised(gather_rows(weights[0], tokens) + gather_rows(weights[1], packing.positions));
  while (used < weights.size()) {
    const Tensors qkv = split(reshape(dense(x), {x.size(0), 3 * heads, -1}), 3, /*axis=*/1);
    const Tensor attended = attention(qkv[0], qkv[1], qkv[2], {.starts = packing.starts});
    x = normalised(x + dense(reshape(attended, x.shape())));
    x = normalised(x + dense(exact_gelu(dense(x))));
  }
  return pool_sequences(x, packing.starts);
}

Tensors load_encoder(const SafetensorsFile& file, const Worker& worker, DType type) {
  const auto read = [&](const std::string& name) {
    return cast(file.read(name, worker), DType::f32);
  };
  // Every token is of type 0.
  Tensors weights{read("embeddings.word_embeddings.weight"),
                  read("embeddings.position_embeddings.weight") +
                      select(read("embeddings.token_type_embeddings.weight"), 0, 0)};
  const auto add = [&](const std::string& prefix, const std::vector<std::string>& joined) {
    for (const char* kind : {".weight", ".bias"}) {
      Tensors parts;
      for (const std::string& name : joined) parts.push_back(read(prefix + name + kind));
      weights.push_back(concatenate(parts));
    }
  };
  add("embeddings.", {"LayerNorm"});
  const std::vector<std::string> names = file.names();
  for (int layer = 0;; ++layer) {
    const std::string prefix = fmt::format("encoder.layer.{}.", layer);
    if (layer > 0 && !std::ranges::binary_search(names, prefix + "output.dense.weight")) break;
    add(prefix + "attention.self.", {"query", "key", "value"});
    for (const char* name : {"attention.output.dense", "attention.output.LayerNorm",
                             "intermediate.dense", "output.dense", "output.LayerNorm"})
      add(prefix, {name});
  }
  for (Tensor& weight : weights) weight = cast(weight, type);
  return weights;
}

}  // namespace example
