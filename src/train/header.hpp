// The two numbers at the start of a gradient: the sum of the losses, and the items that it is over.
#pragma once

#include "api/grad/pullback.hpp"
#include "api/send/model_watch.hpp"
#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// For losses that come with no count. If a `cross_entropy` of the model's call ignores a label or
/// weighs them, this gives what its mean divides by. It throws if the losses are not that op's own.
std::optional<Value> count_of_uneven(const ModelWatch& watch, const Tensor& losses);
/// What the sum of a pass's losses is divided by. Without a count, it throws unless they may be one
/// for each item of these inputs. A mean or a sum would make the result depend on how the batch is
/// shared out.
Value count_of_items(const ModelWatch& watch, const Pullback& pass,
                     const std::optional<Value>& given, const Tensors& inputs);

/// These write, or add to what is there. They throw if a model has given something unfit.
void put_losses(const ModelState& copy, const Tensor& losses, bool adds = false);
void put_count(const ModelState& copy, const Value& items, bool adds = false);
/// Makes the loss fail if the latch has. So an earlier failure reaches a process that has not kept
/// it, such as one whose model threw.
void put_latch(const ModelState& copy);

}  // namespace troupe::detail
