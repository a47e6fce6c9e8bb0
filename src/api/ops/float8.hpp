// What a trainer's 8-bit products are made of.
#pragma once

#include <optional>

#include <troupe/ops/matmul.hpp>

#include "api/ops/float8_copy.hpp"
#include "api/send/call.hpp"

namespace troupe::detail {

/// cuBLASLt wants the inner size and the columns of an 8-bit product to be multiples of this.
inline constexpr Index float8_multiple = 16;

/// A matrix in 8 bits. `transposed` has zeros after each row, up to a multiple of 16.
struct ScaledMatrix {
  Tensor values, transposed, scale;
};

/// Takes x's last axis as the columns. It is not empty.
ScaledMatrix scale_to(DType type, const Tensor& x, const Tensor& largest, op::Quantize wanted);

struct ScaledRows {
  Tensor rows, scale;
};
/// Writes a times the transpose of b to `result`, whose last axis has the columns, or adds it.
void multiply_scaled(const Call& call, const Tensor& result, const ScaledRows& a,
                     const ScaledRows& b, const Tensor& bias, bool adds);

[[noreturn]] void refuse_lost_gradient(const Call& call);

/// x b + bias, on the tape and in 8 bits, if this thread is in a trainer's step that chooses so.
/// Only while tracing.
std::optional<Tensor> try_float8_product(const char* name, const Tensor& x, const Tensor& b,
                                         const Tensor& bias, const MatmulOptions& options,
                                         const Into& out);

}  // namespace troupe::detail
