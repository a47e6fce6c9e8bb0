// Keeping the channels last in memory, from a convolution on.
//
// Such a result is a permuted view of a contiguous tensor, whose storage is marked. An op that
// keeps the order permutes its operands back, and then its result. So kernels, the tape and the
// compiler see only contiguous tensors, and tensors that users have permuted behave as ever.
#pragma once

#include "api/send/state.hpp"

namespace troupe::detail {

/// False for a tensor on a group, whose parts each have their own order.
inline bool is_reordered(const Tensor& x) {
  const Storage* storage = x.defined() ? Handles::of_any(x).storage : nullptr;
  return storage != nullptr && storage->is_reordered.load(std::memory_order_relaxed);
}
/// Whether ops on `x` should keep its order.
inline bool has_channels_last(const Tensor& x) {
  return is_reordered(x) && x.rank() >= 3 && x.size(1) > 1 && x.stride(1) == 1 &&
         !x.is_contiguous();
}

/// A view with axis 1 at the end. If `x` has fewer axes than `rank`, it first gains some in front.
Tensor channels_to_end(const Tensor& x, int rank = 0);
/// The way back, for a new result.
Tensor channels_to_front(const Tensor& y);

}  // namespace troupe::detail
