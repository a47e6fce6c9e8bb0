// Making GPT-2's weights or loading them, and how they are trained.
#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "gpt.hpp"

namespace example {

using namespace troupe;

namespace {

bool has(const SafetensorsFile& file, const std::string& name) {
  return std::ranges::binary_search(file.names(), name);
}

std::string prefix_in(const SafetensorsFile& file) {
  return has(file, "transformer.wte.weight") ? "transformer." : "";
}

}  // namespace

std::vector<Parameter> gpt_parameters(const Worker& worker, const GptShape& shape,
                                      std::uint64_t seed) {
  Generator generator{.seed = seed};
  std::vector<Parameter> all;
  const auto matrix = [&](const std::string& name, const Shape& sizes, double stddev) {
    all.push_back(
        {name + ".weight", worker.random(sizes, Normal{0, stddev}, DType::f32, &generator)});
  };
  const auto dense = [&](const std::string& name, const Shape& sizes, double stddev) {
    matrix(name, sizes, stddev);
    all.push_back({name + ".bias", worker.zeros({sizes[1]})});
  };
  const std::int64_t width = shape.width;
  const auto norm = [&](const std::string& name) {
    all.push_back({name + ".weight", worker.full({width}, 1)});
    all.push_back({name + ".bias", worker.zeros({width})});
  };

  // What is added to the residual stream starts smaller, so that depth does not make that grow.
  const double stddev = 0.02, residual = stddev / std::sqrt(2 * static_cast<double>(shape.layers));
  matrix("wte", {shape.vocabulary, width}, stddev);
  matrix("wpe", {shape.positions, width}, stddev);
  for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
    const std::string block = fmt::format("h.{}.", layer);
    norm(block + "ln_1");
    dense(block + "attn.c_attn", {width, 3 * width}, stddev);
    dense(block + "attn.c_proj", {width, width}, residual);
    norm(block + "ln_2");
    dense(block + "mlp.c_fc", {width, 4 * width}, stddev);
    dense(block + "mlp.c_proj", {4 * width, width}, residual);
  }
  norm("ln_f");
  return all;
}

DataParallelOptions gpt_training(DType compute) {
  return {.optimizer = AdamW{.beta2 = 0.95, .weight_decay = 0.1},
          .compute = compute,
          .clip_norm = 1,
          .groups = {{.names = {"*.bias", "*ln_*"}, .weight_decay = 0}}};
}

// The head may be more than a fair share by itself, so this starts from the end.
std::vector<int> gpt_stage_layers(const GptShape& shape, int stages) {
  if (stages > shape.layers + 2) {
    throw std::runtime_error(
        fmt::format("this model has at most {} stages, not {}", shape.layers + 2, stages));
  }
  // Multiplications for each token and column.
  const auto block = static_cast<double>((12 * shape.width) + shape.positions);
  std::vector<double> costs(shape.layers + 2, block);
  costs.front() = 0;
  costs.back() = static_cast<double>(shape.vocabulary);
  std::vector<int> counts(stages);
  for (int stage = stages - 1; stage > 0; --stage) {
    double room = std::reduce(costs.begin(), costs.end()) / (stage + 1);
    do {
      room -= costs.back();
      costs.pop_back();
      ++counts[stage];
    } while (std::ssize(costs) > stage && room > costs.back() / 2);
  }
  counts[0] = static_cast<int>(costs.size());
  return counts;
}

GptShape gpt_shape_in(const SafetensorsFile& file) {
  const std::string prefix = prefix_in(file);
  const Shape tokens = file.read(prefix + "wte.weight").shape();
  const Shape positions = file.read(prefix + "wpe.weight").shape();
  if (tokens.rank() != 2 || positions.rank() != 2 || tokens[1] % 64 != 0) {
    throw std::runtime_error(
        fmt::format("wte.weight is {} and wpe.weight is {}; GPT-2's are matrices, with 64 columns "
                    "for each head",
                    to_string(tokens), to_string(positions)));
  }
  GptShape shape{0, tokens[1] / 64, tokens[1], tokens[0], positions[0]};
  while (has(file, fmt::format("{}h.{}.ln_1.weight", prefix, shape.layers))) ++shape.layers;
  return shape;
}

void load_gpt(const SafetensorsFile& file, const std::vector<Parameter>& parameters) {
  const std::string prefix = prefix_in(file);
  for (const auto& [name, initial] : parameters) {
    const Tensor values = file.read(prefix + name, initial.worker());
    if (values.shape() != initial.shape()) {
      throw std::runtime_error(fmt::format("{} is {} in the file, but {} in GPT-2", name,
                                           to_string(values.shape()), to_string(initial.shape())));
    }
    copy_(initial, values);
  }
}

}  // namespace example
