// Views: new layouts over the same storage.
#include <numeric>

#include <fmt/format.h>

#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>

#include "api/ops/channel_order.hpp"
#include "api/ops/group_rules.hpp"

namespace troupe {

using detail::Call;
using detail::Index;
using detail::is_on_group;
using detail::Layout;
using detail::or_on_group;
using detail::view_of;

namespace {

// For a tensor on a group, it has only the shape.
const Layout& whole_layout(const Tensor& x) { return detail::Handles::of_any(x).layout; }

// Without a size of -1.
Shape filled_in(const Call& call, const Tensor& x, const Shape& shape) {
  Shape target = shape;
  int open = -1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] != -1) continue;
    if (open >= 0) call.reject("only one size in {} may be -1", to_string(shape));
    open = axis;
    target[axis] = 1;
  }
  call.bytes_of(target, x.dtype());
  if (open >= 0) {
    if (target.count() == 0)
      call.reject("-1 could be anything in {}; give the size", to_string(shape));
    target[open] = x.count() / target.count();
  }
  if (target.count() != x.count()) {
    call.reject("{} elements do not fill the shape {}", x.count(), to_string(shape));
  }
  return target;
}

}  // namespace

Tensor slice(const Tensor& x, int axis, Index begin, Index end, Index step) {
  const Call call("slice", {&x}, or_on_group);
  axis = call.axis(axis, x.rank());
  Layout layout = whole_layout(x);
  if (begin < 0 || begin > end || end > layout.shape[axis]) {
    call.reject("[{}, {}) is not a range within axis {}, which is [0, {})", begin, end, axis,
                layout.shape[axis]);
  }
  if (step < 1) call.reject("the step is {}; use 1 or more", step);
  if (is_on_group(x)) return slice_on_group(call, x, axis, begin, end, step);
  layout.offset += begin * layout.strides[axis];
  layout.shape[axis] = begin == end ? 0 : ((end - begin - 1) / step) + 1;
  if (layout.shape[axis] > 1) layout.strides[axis] *= step;
  return view_of(x, layout);
}

Tensor select(const Tensor& x, int axis, Index index) {
  const Call call("select", {&x}, or_on_group);
  axis = call.axis(axis, x.rank());
  const Layout& whole = whole_layout(x);
  if (index < 0 || index >= whole.shape[axis]) {
    call.reject("index {} is outside axis {}, which is [0, {})", index, axis, whole.shape[axis]);
  }
  if (is_on_group(x)) return select_on_group(call, x, axis, index);
  Layout layout{.offset = whole.offset + (index * whole.strides[axis])};
  for (int i = 0; i < whole.rank(); ++i) {
    if (i != axis) layout.push_back(whole.shape[i], whole.strides[i]);
  }
  return view_of(x, layout);
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  const Call call("reshape", {&x}, or_on_group);
  const Shape target = filled_in(call, x, shape);
  if (is_on_group(x)) return reshape_on_group(call, x, target);
  const std::optional<Layout> layout = whole_layout(x).reshaped(target);
  if (!layout && detail::is_reordered(x)) return reshape_or_copy(x, target);
  if (!layout) {
    call.reject("these strides allow no view as {}; use reshape(contiguous(x), ...)",
                to_string(target));
  }
  return view_of(x, *layout);
}

Tensor reshape_or_copy(const Tensor& x, const Shape& shape) {
  const Shape target = filled_in(Call("reshape", {&x}, or_on_group), x, shape);
  if (target == x.shape()) return x;
  if (is_on_group(x) ? x.is_contiguous() : whole_layout(x).reshaped(target).has_value())
    return reshape(x, target);
  return detail::map_parts(reshape(clone(x), target), [](const Tensor& part) {
    return detail::Handles::protect(
        part, "a copy that a reshape had to make; write the tensor itself, or a clone");
  });
}

Tensor permute(const Tensor& x, const std::vector<int>& axes) {
  const Call call("permute", {&x}, or_on_group);
  const Layout& whole = whole_layout(x);
  if (std::ssize(axes) != whole.rank()) {
    call.reject("list all {} axes, not {}", whole.rank(), axes.size());
  }
  Layout layout{.offset = whole.offset};
  std::array<bool, Shape::max_rank> listed{};
  for (const int given : axes) {
    const int axis = call.axis(given, whole.rank());
    if (std::exchange(listed[axis], true)) call.reject("list axis {} only once", axis);
    layout.push_back(whole.shape[axis], whole.strides[axis]);
  }
  return is_on_group(x) ? permute_on_group(call, x, axes) : view_of(x, layout);
}

Tensor transpose(const Tensor& x, int first, int second) {
  const Call call("transpose", {&x}, or_on_group);
  first = call.axis(first, x.rank());
  second = call.axis(second, x.rank());
  if (is_on_group(x)) {
    std::vector<int> axes(x.rank());
    std::iota(axes.begin(), axes.end(), 0);
    std::swap(axes[first], axes[second]);
    return permute_on_group(call, x, axes);
  }
  Layout layout = whole_layout(x);
  std::swap(layout.shape[first], layout.shape[second]);
  std::swap(layout.strides[first], layout.strides[second]);
  return view_of(x, layout);
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  const Call call("broadcast_to", {&x}, or_on_group);
  call.bytes_of(shape, x.dtype());
  const std::optional<Layout> layout = whole_layout(x).broadcast(shape);
  if (!layout) {
    call.reject(
        "it does not stretch to {}; counting from the last axis, its sizes must be equal or 1",
        to_string(shape));
  }
  return is_on_group(x) ? broadcast_on_group(call, x, shape) : view_of(x, *layout);
}

Tensor unsqueeze(const Tensor& x, int axis) {
  const Call call("unsqueeze", {&x}, or_on_group);
  const Layout& whole = whole_layout(x);
  if (whole.rank() == Shape::max_rank) call.reject("a tensor has at most 8 axes; merge some first");
  axis = call.axis(axis, whole.rank() + 1);
  if (is_on_group(x)) return detail::unsqueeze_on_group(x, axis);
  Layout layout{.offset = whole.offset};
  for (int i = 0; i <= whole.rank(); ++i) {
    if (i == axis) layout.push_back(1, 1);
    if (i < whole.rank()) layout.push_back(whole.shape[i], whole.strides[i]);
  }
  return view_of(x, layout);
}

Tensor squeeze(const Tensor& x, int axis) {
  const Call call("squeeze", {&x}, or_on_group);
  axis = call.axis(axis, x.rank());
  if (x.size(axis) != 1) call.reject("axis {} has size {}, not 1", axis, x.size(axis));
  return select(x, axis, 0);
}

Tensors split(const Tensor& x, Index parts, int axis) {
  const Call call("split", {&x}, or_on_group);
  const Index size = x.size(call.axis(axis, x.rank()));
  if (parts < 1 || size % parts != 0)
    call.reject("{} does not divide into {} equal parts; give their sizes", size, parts);
  return split(x, std::vector<Index>(parts, size / parts), axis);
}

Tensors split(const Tensor& x, const std::vector<Index>& sizes, int axis) {
  const Call call("split", {&x}, or_on_group);
  const Index size = x.size(call.axis(axis, x.rank()));
  Tensors parts;
  Index begin = 0;
  for (const Index each : sizes) {
    if (each < 0 || each > size - begin) break;
    parts.push_back(slice(x, axis, begin, begin + each));
    begin += each;
  }
  if (parts.size() != sizes.size() || begin != size)
    call.reject("the sizes [{}] must add up to {}, and none may be negative",
                fmt::join(sizes, ", "), size);
  return parts;
}

Tensor storage_view(const Tensor& x) {
  const Call call("storage_view", {&x});
  const std::size_t count = detail::Handles::of(x).storage->spec.bytes / size_of(x.dtype());
  return view_of(x, Layout::row_major({static_cast<Index>(count)}));
}

}  // namespace troupe
