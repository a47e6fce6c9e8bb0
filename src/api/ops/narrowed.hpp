// Weights that are kept in 8 bits, behind a model's back.
#pragma once

#include <troupe/tensor.hpp>

namespace troupe::detail {

/// Converts the storage that these plain tensors share to e4m3, with one scale, and replaces each
/// by a stand-in of the same type and layout. A stand-in has no memory, and only the right side of
/// a product can be one. False if a value is not finite, or so large that most others would lose
/// digits, and then they stay as they are. It blocks.
bool try_narrowing(const std::vector<Tensor*>& tensors);

}  // namespace troupe::detail
