// Trains a GPT on any layout, and prints a sample. gpt.cpp has the model itself. Under
// mpirun, the same program trains across processes and machines.
#include <cmath>
#include <cstdio>
#include <numbers>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "corpus.hpp"
#include "flags.hpp"
#include "gpt_settings.hpp"
#include "progress.hpp"

using namespace troupe;
using namespace example;

namespace {

// It rises for the first twentieth of the steps, and falls along a cosine to a tenth.
double rate_at(std::int64_t step, const GptSettings& settings) {
  const double done = static_cast<double>(step + 1) / static_cast<double>(settings.steps);
  return settings.rate * std::min(1.0, 20 * done) *
         (0.55 + (0.45 * std::cos(std::numbers::pi * done)));
}

// The workers of this process's first stage.
Group first_stage(const Runtime& runtime, const GptSettings& settings) {
  std::vector<Worker> workers = runtime.workers();
  workers.erase(workers.begin() + std::min<int>(settings.tensor_workers, std::ssize(workers)),
                workers.end());
  return workers;
}

DataParallel make_trainer(const Runtime& runtime, const GptSettings& settings) {
  const Worker worker = runtime.worker(0);
  const std::vector<Parameter> parameters =
      gpt_parameters(Group(runtime.workers()), settings.shape, settings.seed);
  if (!settings.weights.empty() && settings.resume.empty())
    load_gpt(SafetensorsFile(settings.weights), settings.shape, parameters);
  DataParallelOptions options =
      gpt_training(worker.backend() == Backend::cuda ? DType::bf16 : DType::f32);
  options.stages = settings.stages;
  const int chunks = settings.schedule == "interleaved" ? 2 : 1;
  options.stage_layers = gpt_stage_layers(settings.shape, settings.stages * chunks);
  options.tensor_workers = settings.tensor_workers;
  options.distribute = gpt_splits(settings.shape);
  if (settings.micro_batches != 0) options.micro_batches = settings.micro_batches;
  if (settings.schedule == "gpipe") options.schedule = PipelineSchedule::gpipe;
  if (settings.schedule == "zero-bubble") options.schedule = PipelineSchedule::zero_bubble;
  if (chunks > 1)
    options.schedule = interleaved_schedule(
        settings.stages, options.micro_batches.value_or(4 * settings.stages), chunks);
  options.shard_optimizer = settings.shard_optimizer;
  options.shard_weights = settings.shard_weights;
  // Sharded weights are gathered a bucket at a time, and a small model would be all one bucket.
  const std::size_t block_bytes = 12 * sizeof(float) * settings.shape.width * settings.shape.width;
  if (settings.shard_weights)
    options.bucket_bytes = std::min(options.bucket_bytes, block_bytes / 2);
  return {runtime.world(), parameters, gpt_layers(settings.shape), options};
}

void train(DataParallel& trainer, Loader& loader, const GptSettings& settings, bool speaks) {
  const auto save = [&] {
    if (!settings.save.empty())
      save_checkpoint(settings.save, trainer, &loader, settings.metadata());
  };
  const OptimizerStats earlier = trainer.stats().get();
  const std::int64_t last =
      settings.stop_after > 0 ? std::min(settings.stop_after, settings.steps) : settings.steps;
  // Reading the loss is the only wait, so it is not done at each step.
  const std::int64_t stretch = std::clamp<std::int64_t>(settings.steps / 10, 1, 100);
  const std::int64_t first = earlier.steps + earlier.skipped_steps, first_row = loader.position();
  Progress progress("tokens", 0, (last - first) * settings.batch * settings.context);
  for (std::int64_t step = first; step < last;) {
    do {
      trainer.step(loader.next(), rate_at(step++, settings));
      if (step % 1000 == 0 && step < last) save();
    } while (step % stretch != 0 && step < last);

    const double loss = trainer.take_loss().get();
    if (!speaks) continue;
    progress.print(fmt::format("step {}/{}  loss {:.4f}", step, settings.steps, loss),
                   (loader.position() - first_row) * settings.context);
  }
  save();
}

// With the loader's seed. The trainer goes, which leaves room to serve the model.
std::pair<Weights, std::uint64_t> trained_weights(const Runtime& runtime, const Corpus& corpus,
                                                  const GptSettings& settings) {
  DataParallel trainer = make_trainer(runtime, settings);
  // A row may start at any token. It has one more than the context, as the last one's label.
  Loader loader(
      trainer.group(), corpus.training_size() - settings.context,
      [&](std::int64_t first) { return std::vector{corpus.read(first, settings.context + 1)}; },
      {.batch = settings.batch, .seed = static_cast<std::uint64_t>(settings.seed)});
  if (!settings.resume.empty()) load_checkpoint(settings.resume, trainer, &loader);
  train(trainer, loader, settings, /*speaks=*/runtime.process() == 0);
  return {trainer.named_weights(), loader.seed()};
}

double validation_loss(const Weights& weights, const Corpus& corpus, const GptSettings& settings) {
  const Tensor rows = replicate(corpus.validation_rows(16 * settings.batch, settings.context + 1),
                                weights["wte.weight"].group());
  double total = 0;
  for (std::int64_t first = 0; first < rows.size(0); first += settings.batch) {
    const Tensor some = slice(rows, 0, first, std::min(first + settings.batch, rows.size(0)));
    total += sum(gpt_losses(weights, settings.shape, some)).item<float>().get();
  }
  return total / static_cast<double>(rows.count() - rows.size(0));
}

}  // namespace

int main(int argc, char** argv) try {
  GptSettings settings;
  if (const auto status = settings.parse(argc, argv)) return *status;
  const bool is_text = settings.tokens.empty();
  const Corpus corpus(is_text ? settings.text : settings.tokens, is_text);
  settings.fit_model(corpus.vocabulary(), corpus.training_size());

  const Runtime runtime(settings.runtime);
  const bool speaks = runtime.process() == 0;
  if (speaks) {
    if (!settings.save.empty()) require_writable(settings.save);
    fmt::print("{}\n{} tokens; {} layers of width {}; batches of {} x {}\n", runtime.describe(),
               corpus.size(), settings.shape.layers, settings.shape.width, settings.batch,
               settings.context);
  }

  const auto [trained, seed] = trained_weights(runtime, corpus, settings);
  if (!speaks) return 0;

  const Weights weights = gpt_weights_on(first_stage(runtime, settings), settings.shape, trained);
  const auto prompt = corpus.read(corpus.training_size(), 2).to_vector<std::int32_t>();
  const auto sample = gpt_generate(weights, settings.shape, prompt, 200, corpus.vocabulary(), seed);
  fmt::print("\n{}\n\n", corpus.show(sample));
  fmt::print("validation loss {:.4f}\n", validation_loss(weights, corpus, settings));
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "train_gpt: %s\n", error.what()));
  return 1;
}
