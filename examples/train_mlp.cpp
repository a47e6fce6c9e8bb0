// Trains a 784-512-512-10 network on Fashion-MNIST, data-parallel.
// Under mpirun, the same program trains across processes and machines.
#include <cstdio>
#include <limits>
#include <sstream>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "dataset.hpp"
#include "flags.hpp"
#include "mlp.hpp"
#include "progress.hpp"

using namespace troupe;

namespace {

struct Settings {
  Options runtime;
  std::string data = "/usr/share/datasets/fashion-mnist";
  int epochs = 10;
  int batch = 256;
  std::int64_t seed = 1;
  std::string save, resume;
  int stop_after = 0;
};

Tensor logits(const Weights& w, const Tensor& pixels, const example::Dataset& set) {
  Tensor x = cast(pixels, DType::f32) * set.scale;
  x = linear(x, w["layer1.weight"], w["layer1.bias"], Activation::relu);
  x = linear(x, w["layer2.weight"], w["layer2.bias"], Activation::relu);
  return linear(x, w["layer3.weight"], w["layer3.bias"]);
}

void train_epoch(DataParallel& trainer, Loader& loader, const Settings& settings, bool speaks) {
  const std::int64_t epoch = loader.position() / loader.size();
  const auto done = [&] {
    return (static_cast<double>(loader.position()) / static_cast<double>(loader.size())) -
           static_cast<double>(epoch);
  };
  example::Progress progress("samples", loader.position(), settings.epochs * loader.size());
  // Reading the loss is the only wait, so it is done just a few times.
  for (int third = 1; done() < 1; ++third) {
    do {
      const double rate = 0.05 * (1 - ((static_cast<double>(epoch) + done()) / settings.epochs));
      trainer.step(loader.next(), rate);
    } while (done() < third / 3.0 && done() < 1);

    const double loss = trainer.take_loss().get();
    if (!speaks) continue;
    progress.print(fmt::format("epoch {}/{} {:3.0f}%  loss {:.4f}", epoch + 1, settings.epochs,
                               100 * done(), loss),
                   loader.position());
  }
}

double accuracy(const Worker& worker, const Weights& weights, const example::Dataset& set) {
  const Tensor guesses = argmax(logits(weights, worker.upload(set.test.images), set), /*axis=*/1);
  const Tensor right = guesses == cast(worker.upload(set.test.labels), DType::i64);
  return mean(cast(right, DType::f64)).item<double>().get();
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  example::Flags flags("Trains a small network on an image set, data-parallel.");
  flags.add_runtime(settings.runtime);
  flags.add("--data", settings.data, "A folder with four IDX files, gzipped or not");
  flags.add("--epochs", settings.epochs, 1, 1 << 30, "Passes over the data");
  flags.add("--batch", settings.batch, 1, 1 << 30, "Samples per step, over all workers");
  flags.add("--seed", settings.seed, 0, std::numeric_limits<std::int64_t>::max(),
            "For the weights and the shuffling");
  flags.add("--save", settings.save, "A checkpoint to write after each epoch");
  flags.add("--resume", settings.resume,
            "A checkpoint to go on from, with its seed, epochs and batch");
  flags.add("--stop-after", settings.stop_after, 1, 1 << 30,
            "End with this epoch, to resume later");
  if (const auto status = flags.parse(argc, argv)) return *status;
  if (!settings.resume.empty()) {
    // The saved settings take the place of the defaults, and flags still override them.
    for (const auto& [key, value] : Metadata(SafetensorsFile(settings.resume).metadata())) {
      if (key == "epochs" || key == "batch")
        std::istringstream(value) >> (key == "epochs" ? settings.epochs : settings.batch);
    }
    flags.parse(argc, argv);
  }

  const example::Dataset set = example::load_dataset(settings.data);
  const Runtime runtime(settings.runtime);
  const bool speaks = runtime.process() == 0;
  if (speaks) {
    if (!settings.save.empty()) example::require_writable(settings.save);
    fmt::print("{}\n{} training and {} test images of {} pixels, in {} classes\n",
               runtime.describe(), set.train.labels.shape()[0], set.test.labels.shape()[0],
               set.pixels, set.classes);
  }

  const auto seed = static_cast<std::uint64_t>(settings.seed);
  DataParallel trainer(
      runtime.world(),
      example::mlp_parameters(runtime.worker(0), {set.pixels, 512, 512, set.classes}, seed),
      [&](const Weights& weights, const Tensors& shard) {
        return cross_entropy(logits(weights, shard[0], set), shard[1]).loss;
      });
  Loader loader(runtime.world(), {set.train.images, set.train.labels},
                {.batch = settings.batch, .seed = seed});

  if (!settings.resume.empty()) load_checkpoint(settings.resume, trainer, &loader);

  const int last =
      settings.stop_after > 0 ? std::min(settings.stop_after, settings.epochs) : settings.epochs;
  while (loader.position() / loader.size() < last) {
    train_epoch(trainer, loader, settings, speaks);
    if (settings.save.empty()) continue;
    save_checkpoint(
        settings.save, trainer, &loader,
        {{"epochs", std::to_string(settings.epochs)}, {"batch", std::to_string(settings.batch)}});
  }
  if (speaks)
    fmt::print("test accuracy {:.4f}\n", accuracy(runtime.worker(0), trainer.named_weights(), set));
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "train_mlp: %s\n", error.what()));
  return 1;
}
