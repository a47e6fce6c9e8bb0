// Lays out a served model's weights so that the compiler can merge their products.
#pragma once

#include "generate/model_probe.hpp"

namespace troupe::detail {

/// Moves the matrices that multiply one input, such as those of q, k and v, into one storage, and
/// likewise their biases. It copies one such lot at a time, and blocks.
void put_side_by_side(PlacedModel& model);

}  // namespace troupe::detail
