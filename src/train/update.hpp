// One step of an optimiser, as ordinary ops.
#pragma once

#include "train/model_state.hpp"

namespace troupe::detail {

/// Sets the model's latch if its gradient or its buffers turn out to have failed. Returns the
/// gradient's norm.
Tensor examine_gradient(const ModelState& model);

/// Updates the model by its gradient at its `rate`, unless the step must not count. The gradient is
/// divided by its number of items, if that is not 0. `norm` is that of all of the model's parts.
void update_weights(const ModelState& model, const Tensor& norm);

}  // namespace troupe::detail
