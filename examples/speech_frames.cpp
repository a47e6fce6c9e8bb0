// The job of a hybrid speech recogniser's acoustic model: splice each frame with its neighbours,
// normalise, and train a sigmoid network to name the frame's state. The features are generated, not
// speech, so the accuracy says that training works and nothing about recognition.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>

#include <fmt/core.h>

#include <troupe/troupe.hpp>

#include "flags.hpp"

using namespace troupe;

namespace {

constexpr std::int64_t bands = 40;
constexpr std::int64_t context = 5;
constexpr std::int64_t batch = 256;

struct Settings {
  Options runtime{.workers = 1};
  // 0 picks a size that suits the back end.
  std::int64_t layers = 0, width = 0, states = 0, frames = 0;
  int epochs = 4;
};

struct Frames {
  Tensor features, states;
};

// Each state has a spectrum, and lasts for some frames. Noise hides it in any one frame.
Frames generate(const Tensor& spectra, std::int64_t count, std::mt19937& random) {
  std::vector<std::int32_t> states;
  while (std::ssize(states) < count) {
    states.insert(states.end(), 8 + (random() % 16),
                  static_cast<std::int32_t>(random() % spectra.size(0)));
  }
  states.resize(count);
  const Worker worker = spectra.worker();
  const Tensor labels = worker.upload(states, {count});
  return {gather_rows(spectra, labels) + worker.random({count, bands}, Normal{.stddev = 2}),
          labels};
}

// Each band's values over the context end up side by side.
Tensor splice(const Tensor& features) {
  return rearrange_frames(expand_frames(features, context), (2 * context) + 1);
}

struct Parameter {
  explicit Parameter(const Tensor& start)
      : value(start), velocity(start.worker().zeros(start.shape())) {}
  void update(const Tensor& gradient, double rate) const {
    sgd_(value, velocity, gradient, rate, 0.9);
  }
  Tensor value, velocity;
};

class Network {
 public:
  Network(const Worker& worker, const Settings& settings) {
    std::int64_t inputs = ((2 * context) + 1) * bands;
    for (std::int64_t layer = 0; layer <= settings.layers; ++layer) {
      const std::int64_t outputs = layer < settings.layers ? settings.width : settings.states;
      // A sigmoid's slope is a quarter at best, and its outputs centre on a half. Weights that make
      // up for the first, and biases for the second, let a deep stack learn from the start.
      const double gain = layer == 0 ? 1 : 4;
      const Tensor weight =
          worker.random({outputs, inputs}, Normal{.stddev = gain / std::sqrt(inputs)});
      weights_.emplace_back(weight);
      biases_.emplace_back(sum(weight, /*axis=*/1) * (layer == 0 ? 0 : -0.5));
      inputs = outputs;
    }
  }

  /// The input and each layer's output. The last is the logits.
  std::vector<Tensor> forward(const Tensor& x) const {
    std::vector<Tensor> outputs{x};
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      outputs.push_back(linear(outputs.back(), weights_[i].value, biases_[i].value,
                               i + 1 < weights_.size() ? Activation::sigmoid : Activation::none));
    }
    return outputs;
  }

  /// Returns the summed loss.
  Tensor train(const Tensor& x, const Tensor& states, double rate) const {
    const std::vector<Tensor> outputs = forward(x);
    auto [loss, error] = cross_entropy(outputs.back(), states, {.scale = 1.0 / batch});
    for (std::size_t i = weights_.size(); i-- > 0;) {
      const Tensor below =
          i > 0 ? sigmoid_grad(matmul(error, weights_[i].value), outputs[i]) : Tensor();
      weights_[i].update(matmul(transpose(error), outputs[i]), rate);
      biases_[i].update(sum(error, /*axis=*/0), rate);
      error = below;
    }
    return sum(loss);
  }

 private:
  std::vector<Parameter> weights_, biases_;
};

void run(const Worker& worker, const Settings& settings) {
  std::mt19937 random(1);
  const Tensor spectra =
      worker.random({settings.states, bands}, Normal{}) + worker.arange(0, bands, 1, DType::f32);
  const Frames train = generate(spectra, settings.frames, random);
  const Frames test = generate(spectra, 10'000, random);

  const Tensor spliced = splice(train.features);
  const Tensor centre = mean(spliced, /*axis=*/0);
  spliced -= centre;
  const Tensor scale = std::sqrt(settings.frames) / norm(spliced, /*axis=*/0);
  spliced *= scale;

  const Network network(worker, settings);
  for (int epoch = 0; epoch < settings.epochs; ++epoch) {
    const Tensor order =
        top_k(worker.random({settings.frames}, Uniform{}), settings.frames).positions;
    const Tensor loss = worker.zeros({});
    for (std::int64_t begin = 0; begin < settings.frames; begin += batch) {
      const Tensor rows = slice(order, 0, begin, std::min(begin + batch, settings.frames));
      const double done =
          (epoch + (static_cast<double>(begin) / static_cast<double>(settings.frames))) /
          settings.epochs;
      loss += network.train(gather_rows(spliced, rows), gather_rows(train.states, rows),
                            0.1 * (1 - done));
    }
    fmt::print("epoch {}/{}  loss {:.4f}\n", epoch + 1, settings.epochs,
               (loss / settings.frames).item<float>().get());
  }

  const Tensor logits = network.forward((splice(test.features) - centre) * scale).back();
  const Tensor right = argmax(logits, /*axis=*/1) == cast(test.states, DType::i64);
  fmt::print("frame accuracy {:.4f}\n", mean(cast(right, DType::f64)).item<double>().get());
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  example::Flags flags("Trains a sigmoid network on spliced frames of generated features.");
  flags.add_backend(settings.runtime);
  constexpr int most = 1 << 30;
  flags.add("--layers", settings.layers, 1, most,
            "Hidden layers. Default: 6 on a GPU, 2 on the host");
  flags.add("--width", settings.width, 1, most, "Of each. Default: 2048, or 256");
  flags.add("--states", settings.states, 1, most, "Classes. Default: 3000, or 50");
  flags.add("--frames", settings.frames, batch, most, "For training. Default: 1000000, or 30000");
  flags.add("--epochs", settings.epochs, 1, most, "Passes over the frames");
  if (const auto status = flags.parse(argc, argv)) return *status;

  settings.runtime.tf32 = true;
  const Runtime runtime(settings.runtime);
  const auto by_default = [&](std::int64_t& size, std::int64_t on_gpu, std::int64_t on_host) {
    if (size == 0) size = runtime.backend() == Backend::cuda ? on_gpu : on_host;
  };
  by_default(settings.layers, 6, 2);
  by_default(settings.width, 2048, 256);
  by_default(settings.states, 3000, 50);
  by_default(settings.frames, 1'000'000, 30'000);
  fmt::print("{}\n{} frames of generated features, not speech; {} hidden layers of {}; {} states\n",
             runtime.describe(), settings.frames, settings.layers, settings.width, settings.states);
  run(runtime.worker(0), settings);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "speech_frames: %s\n", error.what()));
  return 1;
}
