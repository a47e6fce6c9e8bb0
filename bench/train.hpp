// The training workload: batch 256, f32 with TF32 products, softmax cross-entropy, and SGD with
// momentum. A step is the forward pass, the backward pass and the update, on a resident batch.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace bench {

inline constexpr int batch = 256;
inline constexpr float rate = 0.01F;
inline constexpr float momentum = 0.9F;

struct Network {
  std::string name;
  std::vector<std::int64_t> widths;
  bool sigmoid = false;
  /// At the start. Each layer's weights are [outputs, inputs].
  std::vector<std::vector<float>> weights{};
  std::vector<float> inputs{};
  std::vector<int> labels{};

  std::size_t layers() const { return widths.size() - 1; }
};

/// It starts from the network's weights, with biases and velocities of 0.
struct Trainer {
  /// Takes this many steps, and waits for them.
  std::function<void(int)> train;
  /// Each layer's weights, then its bias.
  std::function<std::vector<std::vector<float>>()> parameters;
};

/// A hand-written graph of cuBLASLt calls and kernels, once for each of its settings.
std::vector<Trainer> raw_trainers(const Network& network);

}  // namespace bench
