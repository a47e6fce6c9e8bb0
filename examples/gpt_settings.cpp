// The flags of train_gpt, and their defaults.
#include "gpt_settings.hpp"

#include <filesystem>
#include <limits>
#include <sstream>

#include <fmt/core.h>

#include "flags.hpp"

namespace example {

using namespace troupe;

namespace {

constexpr std::int64_t most = 1 << 30;

// The saved settings take the place of the defaults.
void take_saved(GptSettings& settings) {
  Metadata saved = SafetensorsFile(settings.resume).metadata();
  GptShape& shape = settings.shape;
  std::istringstream numbers(saved["gpt"]);
  const std::int64_t given_context = settings.context;
  numbers >> shape.layers >> shape.heads >> shape.width >> shape.vocabulary >> shape.positions >>
      settings.steps >> settings.batch >> settings.context >> settings.rate;
  if (!numbers || std::min({shape.layers, shape.heads, settings.batch, settings.context}) < 1)
    throw std::runtime_error(settings.resume + ": it is not a checkpoint of train_gpt");
  if (given_context != 0 && given_context != settings.context)
    throw std::runtime_error(
        fmt::format("--context cannot change; the checkpoint has {}", settings.context));
  if (!settings.model.empty() && settings.model != saved["model"])
    throw std::runtime_error("--model cannot change; the checkpoint has " + saved["model"]);
  settings.model = saved["model"];
  if (settings.text.empty() && settings.tokens.empty()) {
    settings.text = saved["text"];
    settings.tokens = saved["tokens"];
  }
}

std::string absolute(const std::string& path) {
  return path.empty() ? path : std::filesystem::absolute(path).string();
}

}  // namespace

std::optional<int> GptSettings::parse(int argc, char** argv) {
  Flags flags("Trains a GPT on any layout, and prints a sample.");
  flags.add_runtime(runtime);
  flags.add("--text", text, "Any file, as bytes");
  flags.add("--tokens", tokens, "Or token ids: an .npy file, or raw u16");
  flags.add("--model", model, {"tiny", "gpt2"}, "0.8 or 124 million parameters");
  flags.add("--weights", weights, "Or start from Hugging Face's model.safetensors of a GPT-2");
  flags.add("--steps", steps, 0, most, "In all. With 0, it only validates and samples");
  flags.add("--batch", batch, 1, most,
            "Rows per step, over all workers. Default: 16 for tiny, or 8");
  flags.add("--context", context, 1, most,
            "Tokens per row. Default: the most that the model takes");
  flags.add("--stages", stages, 1, 1024, "Cut the model into this many, each on a worker");
  flags.add("--tensor-workers", tensor_workers, 1, 1024,
            "Split each stage's heads, MLPs and vocabulary over this many workers");
  flags.add("--micro-batches", micro_batches, 1, 1 << 20,
            "Pieces of each replica's rows. Default: 1, or 4 for each of several stages");
  flags.add("--schedule", schedule, {"1f1b", "gpipe", "interleaved", "zero-bubble"},
            "The order of the stages' passes");
  flags.add("--shard-optimizer", shard_optimizer, "Share out the optimiser's state among replicas");
  flags.add("--shard-weights", shard_weights, "Share out the weights and their gradients too");
  std::int64_t mebibytes = 0;
  flags.add("--memory-limit", mebibytes, 1, most, "MiB of tensors that each worker may hold");
  flags.add("--seed", seed, 0, std::numeric_limits<std::int64_t>::max(),
            "For the weights, the shuffling and the sample");
  flags.add("--save", save, "A checkpoint to write every 1,000 steps, and at the end");
  flags.add("--resume", resume, "A checkpoint to go on from, with its model, data and settings");
  flags.add("--stop-after", stop_after, 1, most, "End with this step, to resume later");

  const std::string default_text = std::exchange(text, {}),
                    default_model = std::exchange(model, {});
  if (const auto status = flags.parse(argc, argv)) return status;
  if (!text.empty() && !tokens.empty())
    throw std::runtime_error("give --text or --tokens, not both");
  if (!resume.empty()) {
    take_saved(*this);
    flags.parse(argc, argv);
  }
  if (text.empty() && tokens.empty()) text = default_text;
  if (mebibytes != 0) runtime.limits.memory_bytes = mebibytes << 20;
  const int replica = stages * tensor_workers;
  if (runtime.workers == 0 && replica > 1 &&
      (runtime.backend == Backend::host || gpu_count() < replica))
    runtime.workers = replica;
  if (model.empty()) model = weights.empty() ? default_model : "gpt2";
  for (const std::string& input : {text, tokens, weights}) {
    std::error_code missing;
    if (std::filesystem::equivalent(save, input, missing))
      throw std::runtime_error("--save would overwrite " + input + ", which is an input");
  }
  return std::nullopt;
}

void GptSettings::fit_model(std::int64_t vocabulary, std::int64_t training_size) {
  const bool is_tiny = model == "tiny" && weights.empty();
  if (!weights.empty() && resume.empty()) {
    shape = gpt_shape_in(SafetensorsFile(weights));
    rate = 1e-4;
  } else if (resume.empty()) {
    shape = is_tiny ? tiny_shape : gpt2_shape;
    shape.vocabulary = std::max(shape.vocabulary, (vocabulary + 63) / 64 * 64);
    rate = is_tiny ? 3e-3 : 6e-4;
  }
  if (vocabulary > shape.vocabulary) {
    throw std::runtime_error(fmt::format("the data needs {} different tokens, but the model has {}",
                                         vocabulary, shape.vocabulary));
  }
  if (context > shape.positions) {
    throw std::runtime_error(
        fmt::format("--context is {}, but the model takes at most {}", context, shape.positions));
  }
  if (batch == 0) batch = is_tiny ? 16 : 8;
  context = std::min(context == 0 ? shape.positions : context, training_size - 1);
}

Metadata GptSettings::metadata() const {
  return {{"gpt", fmt::format("{} {} {} {} {} {} {} {} {}", shape.layers, shape.heads, shape.width,
                              shape.vocabulary, shape.positions, steps, batch, context, rate)},
          {"model", model},
          {"text", absolute(text)},
          {"tokens", absolute(tokens)}};
}

}  // namespace example
