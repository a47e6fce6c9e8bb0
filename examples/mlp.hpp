// A network with ReLU between its layers. Its parameters are each layer's weight and then its bias.
#pragma once

#include <cstdint>
#include <vector>

#include <troupe/troupe.hpp>

namespace example {

/// `widths` runs from the input to the classes.
std::vector<troupe::Parameter> mlp_parameters(const troupe::Worker& worker,
                                              const std::vector<std::int64_t>& widths,
                                              std::uint64_t seed);

/// The input and each layer's output. The last is the logits.
troupe::Tensors mlp_forward(const troupe::Tensors& weights, const troupe::Tensor& x);

/// Writes the replica's gradients, and returns each sample's loss.
troupe::Tensor mlp_backward(const troupe::Replica& replica, std::size_t layers,
                            const troupe::Tensor& x, const troupe::Tensor& labels);

}  // namespace example
