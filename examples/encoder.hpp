// A sentence encoder of BERT's kind, such as MiniLM, on sequences that are packed end to end.
#pragma once

#include <troupe/troupe.hpp>

namespace example {

/// The weights of a Hugging Face BERT, in the order that `encode` takes: the tables of tokens and
/// of positions, and then a weight and a bias for each norm and each product, as they are used.
troupe::Tensors load_encoder(const troupe::SafetensorsFile& file, const troupe::Worker& worker,
                             troupe::DType type);

/// The mean of each sequence's outputs.
troupe::Tensor encode(const troupe::Tensors& weights, std::int64_t heads,
                      const troupe::Tensor& tokens, const troupe::Packing& packing);

}  // namespace example
