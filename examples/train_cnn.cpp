// Trains a convolutional network with batch norm on Fashion-MNIST, data-parallel.
#include <chrono>
#include <cmath>
#include <cstdio>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "dataset.hpp"
#include "flags.hpp"

using namespace troupe;

namespace {

// The first layer and the last halve the image.
constexpr int layers = 3, halvings = 2;
constexpr std::int64_t evaluated_at_once = 500;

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

  Tensor logits(const Weights& weights, const Tensor& pixels, bool training) const {
    Tensor x = reshape(cast(pixels, DType::f32) * scale, {pixels.size(0), 1, side, side});
    for (int layer = 0; layer < layers; ++layer) {
      const Weights w = weights.within(name_of(layer, ""));
      x = conv2d(x, w["filter"], {}, /*stride=*/1, /*padding=*/1);
      if (layer == 0 || layer == layers - 1) x = max_pool2d(x, 2);
      x = relu(batch_norm(x, w["mean"], w["variance"], w["gain"], w["bias"], training));
    }
    x = reshape(x, {pixels.size(0), -1});
    return linear(training ? dropout(x, 0.3).y : x, weights["head.weight"], weights["head.bias"]);
  }

  std::int64_t side, classes, channels;
  double scale;
};

double accuracy(const Network& network, const Weights& weights, const example::Samples& test) {
  const Worker worker = weights["head.bias"].worker();
  const Tensor images = worker.upload(test.images),
               guesses = worker.empty({images.size(0)}, DType::i64);
  for (std::int64_t first = 0; first < images.size(0); first += evaluated_at_once) {
    const std::int64_t end = std::min(first + evaluated_at_once, images.size(0));
    argmax(network.logits(weights, slice(images, 0, first, end), /*training=*/false), 1,
           into(slice(guesses, 0, first, end)));
  }
  const Tensor right = guesses == cast(worker.upload(test.labels), DType::i64);
  return mean(cast(right, DType::f64)).item<double>().get();
}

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
        return cross_entropy(network.logits(weights, shard[0], /*training=*/true), shard[1]).loss;
      },
      {.optimizer = AdamW{.weight_decay = 0.05}, .buffers = network.buffers(runtime.worker(0))});
  Loader loader(runtime.world(), {set.train.images, set.train.labels}, {.batch = batch, .seed = 1});
  std::int64_t steps = epochs * ((loader.size() + batch - 1) / batch);
  if (most_steps > 0) steps = std::min<std::int64_t>(steps, most_steps);
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t step = 1; step <= steps; ++step) {
    // The rate rises for a tenth of the steps, and then falls to 0.
    const double done = (static_cast<double>(step) - 0.5) / static_cast<double>(steps);
    trainer.step(loader.next(), 0.004 * std::min(10 * done, (1 - done) / 0.9));
    if (step % 100 != 0 && step != steps) continue;
    const double loss = trainer.take_loss().get();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (!speaks) continue;
    fmt::print("step {}/{}  loss {:.4f}  {:.0f} samples/s\n", step, steps, loss,
               static_cast<double>(loader.position()) / elapsed.count());
    static_cast<void>(std::fflush(stdout));
  }
  if (speaks)
    fmt::print("test accuracy {:.4f}\n", accuracy(network, trainer.named_weights(), set.test));
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "train_cnn: %s\n", error.what()));
  return 1;
}
