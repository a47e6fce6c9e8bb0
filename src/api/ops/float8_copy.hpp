// How a trainer hands its products a weight that is in 8 bits already.
#pragma once

#include <memory>

#include <troupe/ops/float8.hpp>

namespace troupe::detail {

/// Why a trainer keeps the products of such a matrix out of 8 bits. Null if it does not.
const char* reason_against_float8(const Shape& weight, std::int64_t least_size);

/// A scalar, from ops that the compiler can put into the kernel that makes `x`.
Tensor largest_magnitude(const Tensor& x);
/// Some elements of a weight that has this largest magnitude, rounded as a product rounds them.
Quantized quantize_weights(const Tensor& some, const Tensor& largest);

struct Float8Copy {
  /// Of the weight's elements. `values` may have padding after those.
  std::int64_t count;
  Tensor values, scale, largest;
};
/// For a weight that starts its storage. While the result lives, a trainer's products take the copy
/// in the weight's place, so the weight itself may never be read.
std::shared_ptr<const Float8Copy> offer_float8_copy(const Tensor& weight, Float8Copy copy);

}  // namespace troupe::detail
