// Copies and conversions.
#pragma once

#include <troupe/core/scalar.hpp>
#include <troupe/tensor.hpp>

namespace troupe {

/// Copies `from`, broadcast to the shape of `to` and converted as by `cast`. They may be on
/// different workers, and either may be pinned. Returns `to`.
Tensor copy_(const Tensor& to, const Tensor& from);
/// A new, contiguous copy on the same worker.
Tensor clone(const Tensor& x);
/// `x` itself if it is contiguous, or else a clone.
Tensor contiguous(const Tensor& x);
/// A new tensor of another type. Floats go to integers by truncating and saturating, with NaN as 0.
/// Integers wrap. Anything but 0 is true.
Tensor cast(const Tensor& x, DType type);
/// Throws if the tensor's type cannot hold the value.
Tensor fill_(const Tensor& x, Scalar value);
/// x[i] = start + i step, for a vector. Throws if its type cannot hold them all.
Tensor arange_(const Tensor& x, Scalar start = 0, Scalar step = 1);
/// Uninitialised and contiguous, with the shape, type and worker of `x`.
Tensor empty_like(const Tensor& x);

}  // namespace troupe
