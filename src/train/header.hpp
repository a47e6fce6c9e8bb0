// The two numbers at the start of a gradient: the sum of the losses, and the items that it is over.
#pragma once

#include "train/model_state.hpp"

namespace troupe::detail {

/// These write, or add to what is there. They throw if a model has given something unfit.
void put_losses(const ModelState& copy, const Tensor& losses, bool adds = false);
void put_count(const ModelState& copy, const Value& items, bool adds = false);
/// Makes the loss fail if the latch has. So an earlier failure reaches a process that has not kept
/// it, such as one whose model threw.
void put_latch(const ModelState& copy);

}  // namespace troupe::detail
