// How a replica keeps its weights, beyond what the model sees.
#pragma once

#include "generate/model_probe.hpp"

namespace troupe::detail {

/// Moves the matrices that multiply one input, such as those of q, k and v, into one storage, and
/// likewise their biases. It copies one such lot at a time, and blocks.
void put_side_by_side(PlacedModel& model);
/// Keeps those in 8 bits that only products read. Weights that are side by side share a scale, so
/// their products can still merge. False if there are none.
bool try_narrowing_weights(PlacedModel& model);

}  // namespace troupe::detail
