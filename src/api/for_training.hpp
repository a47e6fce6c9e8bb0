// What lets an optimiser decide on the device whether a step counts. It is not public.
#pragma once

#include <troupe/collectives.hpp>

namespace troupe::detail {

/// Sets the f32 scalar `latch` to 1 if work that the tensors depend on turns out to have failed on
/// the device, as with a bad index. Otherwise it leaves it alone. The host does not wait for that
/// work, and `latch` fails with it as any output would.
void latch_failure(const Tensor& latch, const Tensors& tensors);

/// An all-reduce of tensors that nobody needs if it fails, so it keeps no copy of them.
void sum_gradients(const Group& group, const Tensors& tensors);

}  // namespace troupe::detail
