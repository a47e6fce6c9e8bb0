// Trains a convolutional network with batch norm on Fashion-MNIST, data-parallel.
#include <cmath>
#include <cstdio>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "dataset.hpp"
#include "flags.hpp"
#include "progress.hpp"

using namespace troupe;

namespace {

// The first layer and the last halve the image.
constexpr int layers = 3, halvings = 2;

struct Network {
  static std::string name_of(int layer, const char* what) {
    return fmt::format("layer{}.{}", layer, what);
  }
  std::int64_t channels_after(int layer) const {
    return layer < 0 ? 1 : layer == 0 ? channels : 2 * channels;
  }

  std::vector<Parameter> parameters(const Worker& worker) const {
    std::vector<Parameter> all;
    for (int layer = 0; layer < layers; ++layer) {
      const std::int64_t inputs = channels_after(layer - 1), outputs = channels_after(layer);
      const Normal spread{0, std::sqrt(2.0 / static_cast<double>(9 * inputs))};
      all.insert(all.end(),
                 {{name_of(layer, "filter"), worker.random({outputs, inputs, 3, 3}, spread)},
                  {name_of(layer, "gain"), worker.full({outputs}, 1)},
                  {name_of(layer, "bias"), worker.zeros({outputs})}});
    }
    const std::int64_t features =
        channels_after(layers - 1) * (side >> halvings) * (side >> halvings);
    all.insert(all.end(), {{"head.weight", worker.zeros({classes, features})},
                           {"head.bias", worker.zeros({classes})}});
    return all;
  }

  std::vector<Parameter> buffers(const Worker& worker) const {
    std::vector<Parameter> all;
    for (int layer = 0; layer < layers; ++layer) {
      all.insert(all.end(),
                 {{name_of(layer, "mean"), worker.zeros({channels_after(layer)})},
                  {name_of(layer, "variance"), worker.full({channels_after(layer)}, 1)}});
    }
    return all;
  }

  Tensor logits(const Weights& weights, const Tensor& pixels) const {
    Tensor x = reshape(cast(pixels, DType::f32) * scale, {pixels.size(0), 1, side, side});
    for (int layer = 0; layer < layers; ++layer) {
      const Weights w = weights.within(name_of(layer, ""));
      x = conv2d(x, w["filter"], {}, /*stride=*/1, /*padding=*/1);
      if (layer == 0 || layer == layers - 1) x = max_pool2d(x, 2);
      x = relu(batch_norm(x, w["mean"], w["variance"], w["gain"], w["bias"], /*training=*/true));
    }
    x = reshape(x, {pixels.size(0), -1});
    return linear(dropout(x, 0.3).y, weights["head.weight"], weights["head.bias"]);
  }

  std::int64_t side, classes, channels;
  double scale;
};

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  std::string data = "/usr/share/datasets/fashion-mnist";
  int epochs = 5, batch = 128, channels = 32, most_steps = 0;
  example::Flags flags("Trains a convolutional network on square images, data-parallel.");
  flags.add_runtime(options);
  flags.add("--data", data, "A folder with four IDX files, gzipped or not");
  flags.add("--epochs", epochs, 1, 1 << 20, "Passes over the data");
  flags.add("--steps", most_steps, 1, 1 << 30, "Train for at most so many steps");
  flags.add("--batch", batch, 1, 1 << 30, "Samples per step, over all workers");
  flags.add("--channels", channels, 1, 1 << 12, "Of the first layer");
  if (const auto status = flags.parse(argc, argv)) return *status;

  const example::Dataset set = example::load_dataset(data);
  const Network network{std::llround(std::sqrt(set.pixels)), set.classes, channels, set.scale};
  if (network.side * network.side != set.pixels || network.side >> halvings == 0)
    throw std::runtime_error(fmt::format("{} pixels make no square of 4 x 4 or more", set.pixels));
  const Runtime runtime(options);
  const bool speaks = runtime.process() == 0;
  if (speaks) fmt::print("{}\n", runtime.describe());

  DataParallel trainer(
      runtime.world(), network.parameters(runtime.worker(0)),
      [&](const Weights& weights, const Tensors& shard) {
        const Tensor logits = network.logits(weights, shard[0]);
        return Losses(cross_entropy(logits, shard[1]).loss)
            .with("accuracy", argmax(logits, 1) == cast(shard[1], DType::i64));
      },
      {.optimizer = AdamW{.weight_decay = 0.05}, .buffers = network.buffers(runtime.worker(0))});
  Loader loader(runtime.world(), {set.train.images, set.train.labels}, {.batch = batch, .seed = 1});
  std::int64_t steps = epochs * ((loader.size() + batch - 1) / batch);
  if (most_steps > 0) steps = std::min<std::int64_t>(steps, most_steps);
  example::Progress progress("samples", 0, std::min(steps * batch, epochs * loader.size()));
  for (std::int64_t step = 1; step <= steps; ++step) {
    // The rate rises for a tenth of the steps, and then falls to 0.
    const double done = (static_cast<double>(step) - 0.5) / static_cast<double>(steps);
    trainer.step(loader.next(), 0.004 * std::min(10 * done, (1 - done) / 0.9));
    if (step % 100 != 0 && step != steps) continue;
    const double loss = trainer.take_loss().get();
    const double accuracy = trainer.take_metrics().get().at("accuracy");
    if (!speaks) continue;
    progress.print(
        fmt::format("step {}/{}  loss {:.4f}  accuracy {:.4f}", step, steps, loss, accuracy),
        loader.position());
  }
  Loader test(runtime.world(), {set.test.images, set.test.labels},
              {.batch = 500, .shuffle = false});
  const MetricMeans means = trainer.evaluate(test).get();
  if (speaks) fmt::print("test accuracy {:.4f}\n", means.at("accuracy"));
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "train_cnn: %s\n", error.what()));
  return 1;
}
