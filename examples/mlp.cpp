// The forward pass, and a backward pass written by hand. Nothing here waits: every call is a
// message.
#include "mlp.hpp"

#include <cmath>

namespace example {

using namespace troupe;

std::vector<Parameter> mlp_parameters(const Worker& worker, const std::vector<std::int64_t>& widths,
                                      std::uint64_t seed) {
  Generator generator{.seed = seed};
  std::vector<Parameter> parameters;
  for (std::size_t i = 1; i < widths.size(); ++i) {
    const std::string layer = "layer" + std::to_string(i);
    const Normal he{.stddev = std::sqrt(2 / static_cast<double>(widths[i - 1]))};
    parameters.push_back(
        {layer + ".weight", worker.random({widths[i], widths[i - 1]}, he, DType::f32, &generator)});
    parameters.push_back({layer + ".bias", worker.zeros({widths[i]})});
  }
  return parameters;
}

Tensors mlp_forward(const Tensors& weights, const Tensor& x) {
  Tensors outputs{x};
  for (std::size_t i = 0; i < weights.size(); i += 2) {
    const Activation activation = i + 2 == weights.size() ? Activation::none : Activation::relu;
    outputs.push_back(linear(outputs.back(), weights[i], weights[i + 1], activation));
  }
  return outputs;
}

Tensor mlp_backward(const Replica& replica, std::size_t layers, const Tensor& x,
                    const Tensor& labels) {
  Tensors weights;
  for (std::size_t i = 0; i < 2 * layers; ++i) weights.push_back(replica.weight(i));
  const Tensors outputs = mlp_forward(weights, x);

  auto [losses, error] = cross_entropy(outputs.back(), labels);
  for (std::size_t layer = layers; layer-- > 0;) {
    const std::size_t weight = 2 * layer, bias = weight + 1;
    matmul(transpose(error), outputs[layer], into(replica.gradient(weight)));
    sum(error.dtype() == DType::f32 ? error : cast(error, DType::f32), /*axis=*/0,
        into(replica.gradient(bias)));
    // These are reduced over the workers while the layers below are worked on.
    replica.ready(weight);
    replica.ready(bias);
    if (layer > 0) error = relu_grad(matmul(error, weights[weight]), outputs[layer]);
  }
  return losses;
}

}  // namespace example
