// The gradient rules of the ops in reduce.cpp. Each has one input.
#pragma once

#include <troupe/ops/reduce.hpp>

#include "api/grad/traced_op.hpp"

namespace troupe::detail {

/// A norm has saved its input and its result. A max or min has saved its positions, as number 1.
void reduce_backward(Backward& back, op::Reduction kind, std::optional<Axis> axis);
void cumsum_backward(Backward& back, int axis);
/// It has saved its positions.
void top_k_backward(Backward& back, int axis);

}  // namespace troupe::detail
