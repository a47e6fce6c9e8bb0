// Reading, training and saving a folder. tests/python/test_transformers.py has the references.
#include <filesystem>

#include "support/layouts.hpp"
#include "support/small_llama.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(LanguageModels);

TEST(ModelFolders, ASettingThatIsNotImplementedOrMakesNoSenseIsNamed) {
  const SmallLlama llama;
  for (const auto& [key, value] : std::vector<std::pair<std::string, std::string>>{
           {"model_type", R"("gemma")"},
           {"architectures", R"(["LlamaForSequenceClassification"])"},
           {"hidden_act", R"("gelu")"},
           {"rope_scaling", R"({"rope_type": "yarn", "factor": 4})"},
           {"rope_scaling", R"({"type": "linear"})"},
           {"rope_parameters", R"({"rope_theta": 1e4, "mrope_section": [1, 1]})"},
           {"rope_interleaved", "true"},
           {"partial_rotary_factor", "0.5"},
           {"sliding_window", "16"},
           {"use_sliding_window", "true"},
           {"layer_types", R"(["full_attention", "sliding_attention"])"},
           {"quantization_config", R"({"bits": 4})"},
           {"final_logit_softcapping", "30"},
           {"hidden_size", R"("24")"},
           {"hidden_size", "null"},
           {"num_key_value_heads", "4"},
           {"num_attention_heads", "0"},
           {"tie_word_embeddings", "true"}}) {
    llama.configure({{key, value}});
    EXPECT_FAILS(file, llama.open(), key) << value;
  }
  llama.configure(
      {{"attention_dropout", "0.1"}, {"rope_scaling", "null"}, {"_name_or_path", R"("a")"}});
  EXPECT_FAILS(file, llama.open().layers(), "attention_dropout");
  for (const std::string key : {"num_beams", "min_p", "no_repeat_ngram_size", "bad_words_ids"}) {
    write_file(llama.folder / "generation_config.json", "{\"" + key + "\": 2}");
    EXPECT_FAILS(file, llama.open(), "generation_config.json", key);
  }
}

TEST(ModelFolders, FilesThatDoNotFitTheSettingsAreNamed) {
  SmallLlama llama;
  EXPECT_FAILS(file, LanguageModel("some/name"), "not a folder");
  const auto expect_failure = [&](const char* key, const char* value, const char* cause) {
    llama.configure({{key, value}});
    EXPECT_FAILS(file, llama.open(), cause);
  };
  expect_failure("num_hidden_layers", "1", "model.layers.1.");
  expect_failure("num_hidden_layers", "3", "model.layers.2.");
  expect_failure("num_hidden_layers", "2000000000", "too few");
  expect_failure("vocab_size", "60", "[60, 24]");
  expect_failure("attention_bias", "true", "q_proj.bias");
  expect_failure("vocab_size", "[", "not a JSON object");

  llama.configure({{"tie_word_embeddings", "true"}});
  llama.arrays["lm_head.weight"] = llama.arrays["model.embed_tokens.weight"];
  save_safetensors(llama.folder / "model.safetensors", llama.arrays);
  EXPECT_EQ(llama.open().vocabulary(), 61);
  std::filesystem::remove(llama.folder / "model.safetensors");
  EXPECT_FAILS(file, llama.open(), "no model.safetensors");
}

TEST_P(LanguageModels, TrainAlikeOnEveryLayoutAndAreSavedAndServed) {
  const SmallLlama llama;
  const LanguageModel model = llama.open();
  const Group world = start({.workers = 4, .simulated_gpus = 4}).world();
  const Tensor tokens = cast(worker().random({4, 9}, Uniform{0, 61}), DType::i32);
  const auto train = [&](const Group& group, DataParallelOptions layout) {
    layout.distribute = model.splits(layout.tensor_workers);
    DataParallel trainer(group, model.parameters(group), model.layers(), layout);
    for (int step = 0; step < 2; ++step) trainer.step(shard(trainer.group(), {tokens}), 0.3);
    return trainer;
  };
  const NamedArrays wanted = train(worker(), {}).state();
  EXPECT_TRUE(same_state(train(world, {.tensor_workers = 4}).state(), wanted));
  const DataParallel trainer = train(world, {.stages = 2, .shard_weights = true});
  EXPECT_TRUE(same_state(trainer.state(), wanted));

  write_file(llama.folder / "tokenizer.json", "as it is");
  model.save(llama.folder / "new/tuned", trainer.named_weights());
  EXPECT_EQ(read_file(llama.folder / "new/tuned/tokenizer.json"), "as it is");
  const Ids answer = greedy_answer(LanguageModel(llama.folder / "new/tuned"), worker(), {1}, 8);
  EXPECT_NE(answer, greedy_answer(model, worker(), {1}, 8));
  const GenerationServer server({world.subgroup({0, 1, 2})}, trainer.named_weights(), model,
                                {.step_tokens = 1});
  EXPECT_EQ(server.submit({1}, {.max_tokens = 8}).get(), answer);

  NamedTensors others = trainer.named_weights().all();
  others["adapter"] = tokens;
  EXPECT_REJECTED(model.save(llama.folder / "new/tuned", others), "adapter");
  EXPECT_REJECTED(model(model.weights(worker()), worker().zeros({1, 97}, DType::i32)),
                  "max_position_embeddings");
}

TEST_P(LanguageModels, ASaveThatFailsLeavesTheFolderAsItWas) {
  const SmallLlama llama, other;
  const LanguageModel model = llama.open();
  const std::filesystem::path folder = other.folder / "";
  const auto size = std::filesystem::file_size(folder / "model.safetensors");
  std::filesystem::remove(folder / "config.json");
  std::filesystem::create_directory(folder / "config.json");
  NamedTensors weights = model.weights(worker()).all();
  for (auto& [name, weight] : weights) weight = cast(weight, DType::f64);
  EXPECT_FAILS(file, model.save(folder, weights), "config.json");
  EXPECT_EQ(std::filesystem::file_size(folder / "model.safetensors"), size);
}

TEST_P(LanguageModels, ComputeInTheFilesTypeOrTheOneThatIsAskedFor) {
  const SmallLlama llama;
  const LanguageModel half(llama.folder / "", DType::bf16);
  half.save(llama.folder / "half", half.weights(runtime().world()));
  EXPECT_THAT(read_file(llama.folder / "half/config.json"), HasSubstr("bfloat16"));
  const LanguageModel saved(llama.folder / "half");
  EXPECT_EQ(saved.dtype(), DType::bf16);
  const auto first_log_probability = [&](const LanguageModel& model) {
    const GenerationServer server({runtime().world()}, model, {.step_tokens = 2});
    const TokenStream stream =
        server.submit({1, 2, 3}, {.max_tokens = 1, .log_probabilities = true});
    stream.get();
    return stream.log_probabilities().at(0);
  };
  EXPECT_NEAR(first_log_probability(saved), first_log_probability(llama.open()), 0.1);
}

}  // namespace
}  // namespace troupe::test
