// The built-in kernels that a command can ask for. Each lists its operands, outputs first. The API
// has already checked them, and brought them into the form that the op describes.
// "Rows" are two-dimensional, with adjacent columns and any stride between rows.
#pragma once

#include <utility>
#include <variant>

#include "core/ops/attention.hpp"
#include "core/ops/elementwise.hpp"
#include "core/ops/float8.hpp"
#include "core/ops/generation.hpp"
#include "core/ops/images.hpp"
#include "core/ops/indexing.hpp"
#include "core/ops/products.hpp"
#include "core/ops/random.hpp"
#include "core/ops/reductions.hpp"
#include "core/ops/rows.hpp"
#include "core/ops/training.hpp"

namespace troupe::detail {

using Op =
    std::variant<op::Copy, op::Map, op::Matmul, op::MergedMatmul, op::ThinProducts, op::Reduce,
                 op::Softmax, op::SoftmaxGrad, op::Norm, op::NormGrad, op::Attention,
                 op::AttentionGrad, op::Rotary, op::Cumsum, op::CrossEntropy, op::GatherRows,
                 op::GatherAlong, op::ScatterRows, op::OneHot, op::ExpandFrames, op::TopK,
                 op::Arange, op::Random, op::Combine, op::LatchFailure, op::DecideStep, op::Pool,
                 op::StoreTokens, op::PagedAttention, op::ChooseTokens, op::Convolve, op::Resample,
                 op::Float8Cast, op::Quantize, op::ScaledMatmul>;

inline op::Outputs outputs_of(const Op& op) {
  return std::visit([](const auto& kind) { return kind.outputs(); }, op);
}

/// How an op with these outputs uses its operand number `index`.
inline Access access_of(op::Outputs outputs, std::size_t index) {
  if (index >= static_cast<std::size_t>(outputs.count)) return Access::read;
  return outputs.read && std::cmp_greater_equal(index, outputs.fresh) ? Access::update
                                                                      : Access::write;
}

}  // namespace troupe::detail
