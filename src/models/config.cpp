// Each key is read, or is known to change no result, or is an error.
#include "models/config.hpp"

#include <algorithm>

#include <fmt/core.h>

namespace troupe::detail {
namespace {

// transformers 5 has all of it in rope_parameters. Before, the base stood beside rope_scaling.
void read_rotary(SettingsFile& config, Llama& model) {
  SettingsFile rope = config.within("rope_scaling"), newer = config.within("rope_parameters");
  if (!rope.json().empty() && !newer.json().empty() && rope.json() != newer.json())
    config.fail("rope_scaling and rope_parameters differ; keep only one");
  if (rope.json().empty()) rope = newer;
  const auto positive = [](SettingsFile& file, const char* key) {
    return file.number(key, 1e-6, 1e30);
  };
  const auto needed = [&](const char* key) { return rope.needed(positive(rope, key), key); };
  model.rotary_base =
      positive(rope, "rope_theta").value_or(positive(config, "rope_theta").value_or(10'000));
  const std::optional<std::string> older_kind = rope.text("type"),
                                   newer_kind = rope.text("rope_type");
  const std::string kind = newer_kind.value_or(older_kind.value_or("default"));
  if (kind == "linear") {
    model.scaling = {needed("factor")};
  } else if (kind == "llama3") {
    model.scaling = {needed("factor"), needed("original_max_position_embeddings"),
                     needed("low_freq_factor"), needed("high_freq_factor")};
    if (model.scaling.high_turns <= model.scaling.low_turns)
      rope.fail("high_freq_factor must be greater than low_freq_factor");
  } else if (kind != "default") {
    rope.refuse(newer_kind ? "rope_type" : "type");
  }
  for (SettingsFile* file : {&config, &rope}) file->allow_only("partial_rotary_factor", 1);
  rope.refuse_the_rest();
}

void read_sizes(SettingsFile& config, const std::string& kind, Llama& model) {
  const auto size = [&](const char* key) { return config.needed(config.integer(key, 1), key); };
  model.layers = size("num_hidden_layers");
  model.width = size("hidden_size");
  model.heads = size("num_attention_heads");
  model.hidden = size("intermediate_size");
  model.vocabulary = size("vocab_size");
  model.key_heads =
      config.integer("num_key_value_heads", 1)
          .value_or(kind == "mistral" && !config.json().contains("num_key_value_heads")
                        ? 8
                        : model.heads);
  model.head_size =
      config.integer("head_dim", 1).value_or(kind == "qwen3" ? 128 : model.width / model.heads);
  model.max_length = config.integer("max_position_embeddings", 2)
                         .value_or(kind == "llama"     ? 2048
                                   : kind == "mistral" ? 131'072
                                                       : 32'768);
  if (model.heads % model.key_heads != 0)
    config.fail("num_attention_heads must be a multiple of num_key_value_heads");
  if (model.head_size == 0 || model.head_size % 2 != 0)
    config.fail(
        fmt::format("a head has {} elements, but rotary embeddings need pairs", model.head_size));
}

}  // namespace

Llama read_llama(SettingsFile& config) {
  const std::string kind = config.needed(config.text("model_type"), "model_type");
  if (kind != "llama" && kind != "mistral" && kind != "qwen2" && kind != "qwen3")
    config.fail(fmt::format(
        "model_type is \"{}\"; LanguageModel has llama, mistral, qwen2 and qwen3", kind));
  for (const std::string& name : config.texts("architectures")) {
    if (!name.ends_with("ForCausalLM")) config.refuse("architectures");
  }
  Llama model;
  read_sizes(config, kind, model);
  read_rotary(config, model);
  model.epsilon = config.number("rms_norm_eps", 0, 1).value_or(1e-6);
  model.is_tied = config.flag("tie_word_embeddings").value_or(false);
  model.norms_heads = kind == "qwen3";
  model.output_bias =
      (kind == "llama" || kind == "qwen3") && config.flag("attention_bias").value_or(false);
  model.qkv_bias = kind == "qwen2" || model.output_bias;
  model.mlp_bias = kind == "llama" && config.flag("mlp_bias").value_or(false);
  model.padding = config.integer("pad_token_id", -1);
  if (model.padding == -1) model.padding = model.vocabulary - 1;
  config.allow_only("is_causal", true);
  if (config.text("hidden_act") != "swish") config.allow_only("hidden_act", "silu");

  // A null stands for no window. Qwen's counts only with use_sliding_window, which is refused.
  if (kind == "mistral")
    model.window =
        config.json().contains("sliding_window") ? config.integer("sliding_window", 1) : 4096;
  if (kind.starts_with("qwen")) config.pass_over({"sliding_window", "max_window_layers"});
  config.allow_only("use_sliding_window", false);
  for (const std::string& each : config.texts("layer_types")) {
    if (each != (model.window ? "sliding_attention" : "full_attention"))
      config.refuse("layer_types");
  }
  if (kind == "qwen2") config.allow_only("attention_bias", true);
  config.allow_only("chunk_size_feed_forward", 0);
  config.pass_over({"torch_dtype", "dtype", "initializer_range", "pretraining_tp", "return_dict",
                    "id2label", "label2id", "is_llama_config", "transformers.js_config",
                    "attn_implementation", "is_decoder", "tokenizer_class", "name_or_path",
                    "gradient_checkpointing", "max_sequence_length"});
  return model;
}

GenerationOptions read_generation_defaults(SettingsFile& file) {
  const bool samples = file.flag("do_sample").value_or(false);
  const double temperature = file.number("temperature", 0, 1e30).value_or(1);
  GenerationOptions defaults{.max_tokens = file.integer("max_new_tokens", 1),
                             .temperature = samples ? temperature : 0,
                             .top_k = file.integer("top_k", 0).value_or(samples ? 50 : 0),
                             .top_p = file.number("top_p", 0, 1),
                             .repetition_penalty = file.number("repetition_penalty", 1e-3, 1e3),
                             .stop = file.ids("eos_token_id")};
  for (const char* key : {"num_beams", "num_beam_groups", "num_return_sequences", "length_penalty",
                          "typical_p", "encoder_repetition_penalty", "guidance_scale"})
    file.allow_only(key, 1);
  for (const char* key :
       {"min_length", "min_new_tokens", "min_p", "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size", "diversity_penalty", "epsilon_cutoff", "eta_cutoff"})
    file.allow_only(key, 0);
  file.pass_over({"bos_token_id", "pad_token_id", "use_cache", "cache_implementation",
                  "output_attentions", "output_hidden_states", "output_scores",
                  "return_dict_in_generate"});
  return defaults;
}

}  // namespace troupe::detail
