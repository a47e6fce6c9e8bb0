// A `LanguageModel` of any size, whose weights are drawn on the device.
#pragma once

#include <filesystem>
#include <fstream>

#include <fmt/ranges.h>
#include <unistd.h>

#include <troupe/troupe.hpp>

namespace bench {

struct RandomLlama {
  struct Sizes {
    std::int64_t layers, width, heads, key_heads, head_size, hidden, vocabulary;
    bool is_tied = true, is_qwen = false;
  };
  using Shapes = std::map<std::string, troupe::Shape>;

  RandomLlama(std::string name, const Sizes& sizes, troupe::Worker worker)
      : name(std::move(name)),
        sizes(sizes),
        worker(std::move(worker)),
        model(open(sizes)),
        weights(drawn()) {}

  /// What a step reads of the weights, and of the cache for each token.
  double weight_bytes() const {
    return 2 * static_cast<double>(block_weights() + (sizes.vocabulary * sizes.width));
  }
  double token_bytes() const {
    return static_cast<double>(4 * sizes.layers * sizes.key_heads * sizes.head_size);
  }
  double products_for_prompt(double tokens) const {
    const auto attended = static_cast<double>(sizes.layers * sizes.heads * sizes.head_size);
    return tokens * (static_cast<double>(block_weights()) + (attended * tokens));
  }

  /// The model with an output layer of eight ids, since a prompt needs that for one token only.
  troupe::Tensor without_head(const troupe::Tensor& tokens) const {
    troupe::NamedTensors cut = weights.all();
    Sizes smaller = sizes;
    smaller.vocabulary = 8;
    for (auto& [key, weight] : cut) {
      if (key == "model.embed_tokens.weight" || key == "lm_head.weight")
        weight = slice(weight, 0, 0, 8);
    }
    return open(smaller)(cut, minimum(tokens, 7));
  }

  /// For the peers in Python. `lengths` has the sizes of the work.
  void print_case(const std::string& workload,
                  const std::vector<std::array<std::int64_t, 2>>& lengths) const {
    fmt::print(R"({{"case": "{}", "config": {}, "header": {}, "lengths": {}}})"
               "\n",
               workload, config_of(sizes), header_of(sizes).first, lengths);
  }

  std::string name;
  Sizes sizes;
  troupe::Worker worker;
  troupe::LanguageModel model;
  troupe::Weights weights;

 private:
  std::int64_t block_weights() const {
    return sizes.layers * sizes.width *
           ((2 * (sizes.heads + sizes.key_heads) * sizes.head_size) + (3 * sizes.hidden));
  }

  static Shapes shapes_of(const Sizes& sizes) {
    const std::int64_t width = sizes.width, queries = sizes.heads * sizes.head_size,
                       keys = sizes.key_heads * sizes.head_size;
    Shapes block{{"input_layernorm", {width}},
                 {"post_attention_layernorm", {width}},
                 {"self_attn.q_proj", {queries, width}},
                 {"self_attn.o_proj", {width, queries}},
                 {"self_attn.k_proj", {keys, width}},
                 {"self_attn.v_proj", {keys, width}},
                 {"mlp.gate_proj", {sizes.hidden, width}},
                 {"mlp.up_proj", {sizes.hidden, width}},
                 {"mlp.down_proj", {width, sizes.hidden}}};
    if (sizes.is_qwen) block["self_attn.q_norm"] = block["self_attn.k_norm"] = {sizes.head_size};
    Shapes all{{"model.embed_tokens.weight", {sizes.vocabulary, width}},
               {"model.norm.weight", {width}}};
    if (!sizes.is_tied) all["lm_head.weight"] = {sizes.vocabulary, width};
    for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
      for (const auto& [part, shape] : block)
        all[fmt::format("model.layers.{}.{}.weight", layer, part)] = shape;
    }
    return all;
  }

  static std::string config_of(const Sizes& sizes) {
    return fmt::format(
        R"({{"model_type": "{}", "num_hidden_layers": {}, "hidden_size": {}, "num_attention_heads": {}, )"
        R"("num_key_value_heads": {}, "head_dim": {}, "intermediate_size": {}, "vocab_size": {}, )"
        R"("tie_word_embeddings": {}, "max_position_embeddings": 32768}})",
        sizes.is_qwen ? "qwen3" : "llama", sizes.layers, sizes.width, sizes.heads, sizes.key_heads,
        sizes.head_size, sizes.hidden, sizes.vocabulary, sizes.is_tied);
  }

  /// That of a safetensors file, and the bytes after it.
  static std::pair<std::string, std::int64_t> header_of(const Sizes& sizes) {
    std::vector<std::string> entries;
    std::int64_t end = 0;
    for (const auto& [name, shape] : shapes_of(sizes)) {
      entries.push_back(
          fmt::format(R"("{}": {{"dtype": "BF16", "shape": {}, "data_offsets": [{}, {}]}})", name,
                      to_string(shape), end, end + (2 * shape.count())));
      end += 2 * shape.count();
    }
    return {fmt::format("{{{}}}", fmt::join(entries, ", ")), end};
  }

  // The file's values are a hole, which takes no room on the disk, and is never read.
  static troupe::LanguageModel open(const Sizes& sizes) {
    namespace fs = std::filesystem;
    const fs::path folder = fs::temp_directory_path() / fmt::format("troupe-llama-{}", getpid());
    fs::create_directory(folder);
    std::ofstream(folder / "config.json") << config_of(sizes);
    const auto [header, bytes] = header_of(sizes);
    const std::uint64_t length = header.size();
    std::ofstream(folder / "model.safetensors")
            .write(reinterpret_cast<const char*>(&length), sizeof(length))
        << header;
    fs::resize_file(folder / "model.safetensors", sizeof(length) + length + bytes);
    troupe::LanguageModel model(folder);
    fs::remove_all(folder);
    return model;
  }

  troupe::NamedTensors drawn() const {
    troupe::NamedTensors all;
    for (const auto& [key, shape] : shapes_of(sizes))
      all[key] = worker.random(shape, troupe::Normal{shape.rank() == 1 ? 1.0 : 0, 0.02},
                               troupe::DType::bf16);
    return all;
  }
};

}  // namespace bench
