// Products of 8-bit floats. These ops have no gradients: to train with them, see
// `DataParallelOptions::fp8`.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>

#include <troupe/tensor.hpp>

namespace troupe {

/// Stands for `values` times `scale`, which is an f32 scalar.
struct Quantized {
  Tensor values, scale;
};

/// Converts f16, bf16 or f32 to e4m3 or e5m2, with the scale that just fits its greatest magnitude.
/// If a value is not finite, nor is the scale.
Quantized quantize(const Tensor& x, DType type = DType::e4m3);

/// What a trainer with `fp8` has done with the products of one size.
struct ProductChoice {
  auto operator<=>(const ProductChoice&) const = default;

  std::int64_t inputs = 0, outputs = 0;
  bool in_8_bits = false;
  /// Why they are not. Empty if they are.
  std::string reason{};
};

struct ScaledMatmulOptions {
  /// [columns], in the result's type.
  Tensor bias{};
  /// f16, bf16 or f32. By default that of `into`, or else that of the bias, or else bf16.
  std::optional<DType> dtype{};
};

/// (a scale_a) (b scale_b) + bias, for 8-bit floats a [..., inner] and b [inner, columns], and f32
/// scales of one element. It is fastest if b is a transposed view, and both its sizes are multiples
/// of 16.
Tensor scaled_matmul(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                     const ScaledMatmulOptions& options = {}, const Into& out = {});

}  // namespace troupe
