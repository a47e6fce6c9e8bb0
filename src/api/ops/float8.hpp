// What a trainer's 8-bit products are made of.
#pragma once

#include <optional>

#include <troupe/ops/matmul.hpp>

#include "api/send/call.hpp"

namespace troupe::detail {

/// cuBLASLt wants the inner size and the columns of an 8-bit product to be multiples of this.
inline constexpr Index float8_multiple = 16;

/// A matrix in 8 bits. `transposed` has zeros after each row, up to a multiple of 16.
struct ScaledMatrix {
  Tensor values, transposed, scale;
};

/// What `scale_to` would make of a weight that starts its storage. A trainer's product takes it in
/// the weight's place for as long as it lives, so the weight itself may never be read.
struct Float8Copy {
  /// Of the weight's elements. `values` may have padding after those.
  Index count;
  Tensor values, scale, largest;
};
/// Gradients need the range more than the third bit.
inline constexpr DType type_of_values = DType::e4m3, type_of_gradients = DType::e5m2;

/// A scalar, from ops that the compiler can put into the kernel that makes `x`.
Tensor largest_magnitude(const Tensor& x);
/// Takes x's last axis as the columns. It is not empty.
ScaledMatrix scale_to(DType type, const Tensor& x, const Tensor& largest, op::Quantize wanted);

struct ScaledRows {
  Tensor rows, scale;
};
/// Writes a times the transpose of b to `result`, whose last axis has the columns, or adds it.
void multiply_scaled(const Call& call, const Tensor& result, const ScaledRows& a,
                     const ScaledRows& b, const Tensor& bias, bool adds);

[[noreturn]] void refuse_lost_gradient(const Call& call);

/// Why a trainer keeps the products of such a matrix out of 8 bits. Null if it does not.
const char* reason_against_float8(const Shape& weight, Index least_size);

/// x b + bias, on the tape and in 8 bits, if this thread is in a trainer's step that chooses so.
/// Only while tracing.
std::optional<Tensor> try_float8_product(const char* name, const Tensor& x, const Tensor& b,
                                         const Tensor& bias, const MatmulOptions& options,
                                         const Into& out);

}  // namespace troupe::detail
