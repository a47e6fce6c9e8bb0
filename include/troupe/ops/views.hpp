// Views. They share their tensor's data, copy nothing and send no message.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include <troupe/tensor.hpp>

namespace troupe {

/// Positions `begin`, `begin + step`, ... before `end`. Throws unless 0 <= begin <= end <= size.
Tensor slice(const Tensor& x, int axis, std::int64_t begin, std::int64_t end,
             std::int64_t step = 1);
/// One position, without that axis.
Tensor select(const Tensor& x, int axis, std::int64_t index);
/// One size may be -1, for whatever is left. Throws if the strides do not allow a view: it does not
/// copy, so a write to the result is never lost. `reshape(contiguous(x), ...)` always works.
/// Where troupe has chosen the strides, as after a convolution, it is `reshape_or_copy`.
Tensor reshape(const Tensor& x, const Shape& shape);
/// As PyTorch's `reshape`: a view if it can be, and otherwise a copy. A write to such a copy
/// throws, so that none is lost.
Tensor reshape_or_copy(const Tensor& x, const Shape& shape);
/// Axis i of the result is axis `axes[i]` of `x`.
Tensor permute(const Tensor& x, const std::vector<int>& axes);
/// Swaps two axes, by default the last two.
Tensor transpose(const Tensor& x, int first = -2, int second = -1);
/// By NumPy's rule. The result can be read, but not written.
Tensor broadcast_to(const Tensor& x, const Shape& shape);
/// Adds an axis of size 1, which becomes axis `axis` of the result.
Tensor unsqueeze(const Tensor& x, int axis);
/// Takes out an axis of size 1.
Tensor squeeze(const Tensor& x, int axis);
/// Cuts an axis into so many equal parts.
Tensors split(const Tensor& x, std::int64_t parts, int axis = 0);
/// Cuts it into parts of these sizes, which must add up to its own.
Tensors split(const Tensor& x, const std::vector<std::int64_t>& sizes, int axis = 0);
inline Tensors split(const Tensor& x, std::initializer_list<std::int64_t> sizes, int axis = 0) {
  return split(x, std::vector(sizes), axis);
}
/// All of the storage that `x` is a view of, padding included, as a vector.
Tensor storage_view(const Tensor& x);

}  // namespace troupe
