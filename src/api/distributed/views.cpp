// Views of a tensor on a group are views of its parts, under a new partition.
#include <algorithm>
#include <numeric>

#include "api/distributed/parts.hpp"

namespace troupe::detail {
namespace {

template <class View>
Tensor view_each(const Tensor& x, const GroupPlacement& placement, const View& view) {
  Tensors parts;
  parts.reserve(parts_of(x).size());
  for (const Tensor& part : parts_of(x)) parts.push_back(view(part, parts.size()));
  return assemble(placement, std::move(parts));
}

// For a view that takes the whole shape: each part gets that with its own size in it.
Tensor view_as(const Tensor& x, const GroupPlacement& placement, const Shape& shape,
               Tensor (*view)(const Tensor&, const Shape&)) {
  return view_each(x, placement, [&](const Tensor& part, std::size_t member) {
    return view(part, shape_of_part(placement, shape, member));
  });
}

// The partition of the positions begin, begin + step, ... before `end`. `firsts` gets each rank's
// first, in its part. Empty if some rank's are not evenly spaced there.
std::optional<Partition> sliced(const Partition& whole, Index begin, Index end, Index step,
                                std::vector<Index>& firsts) {
  Partition result(static_cast<int>(whole.sizes.size()));
  firsts.assign(whole.sizes.size(), 0);
  const auto count_before = [&](Index position) {
    return position <= begin || begin == end ? 0
                                             : ((std::min(position, end) - begin - 1) / step) + 1;
  };
  const auto first = std::ranges::upper_bound(whole.segments, begin, {}, &Segment::end);
  for (auto at = first; at != whole.segments.end() && at->begin < end; ++at) {
    const Index skipped = count_before(at->begin), count = count_before(at->end) - skipped;
    if (count == 0) continue;
    const Index local = at->local + begin + (skipped * step) - at->begin;
    if (result.sizes[at->rank] == 0) firsts[at->rank] = local;
    if (local != firsts[at->rank] + (result.sizes[at->rank] * step)) return std::nullopt;
    result.append(at->rank, count);
  }
  return result;
}

// `elements` says who holds each element, and repeats. This gives the partition of an axis of
// `size` positions with `inner` elements each, if the holder depends on that axis alone.
std::optional<Partition> regrouped(const Partition& elements, Index size, Index inner) {
  const Index period = std::gcd(elements.total(), size * inner);
  std::vector<Index> firsts;
  const std::optional<Partition> pattern = sliced(elements, 0, period, 1, firsts);
  for (Index at = period; elements.segments.size() > 1 && at < elements.total(); at += period) {
    if (sliced(elements, at, at + period, 1, firsts) != pattern) return std::nullopt;
  }
  if (!pattern) return std::nullopt;
  Partition result(static_cast<int>(elements.sizes.size()));
  if (pattern->segments.size() == 1) {
    result.append(pattern->segments[0].rank, size);
    return result;
  }
  for (Index at = 0; at < size * inner; at += period) {
    for (const Segment& segment : pattern->segments) {
      if (segment.size() % inner != 0) return std::nullopt;
      result.append(segment.rank, segment.size() / inner);
    }
  }
  return result;
}

// If one rank holds everything, any axis would do. The best is that which stands where the old did.
int likeliest_axis(const Shape& old, int axis, const Shape& shape) {
  const Index before = axes_of(old, 0, axis).count();
  int likeliest = 0, ones = 0;
  while (ones < axis && old[axis - ones - 1] == 1) ++ones;
  while (likeliest + 1 < shape.rank() && axes_of(shape, 0, likeliest).count() < before) ++likeliest;
  for (; ones > 0 && likeliest + 1 < shape.rank() && shape[likeliest] == 1; --ones) ++likeliest;
  return likeliest;
}

}  // namespace

Tensor slice_on_group(const Call& call, const Tensor& x, int axis, Index begin, Index end,
                      Index step) {
  const GroupPlacement& placement = placement_of(x);
  if (axis != placement.axis)
    return map_parts(x, [&](const Tensor& part) { return slice(part, axis, begin, end, step); });
  std::vector<Index> firsts;
  const std::optional<Partition> partition = sliced(*placement.partition, begin, end, step, firsts);
  if (!partition)
    call.reject("with this step the sections give no view; slice each, or use replicate first");
  return view_each(x, placement.along(axis, *partition), [&](const Tensor& part, std::size_t own) {
    const int rank = placement.rank_of(own);
    const Index count = partition->sizes[rank];
    return slice(part, axis, firsts[rank],
                 firsts[rank] + (count == 0 ? 0 : ((count - 1) * step) + 1), step);
  });
}

Tensor select_on_group(const Call& call, const Tensor& x, int axis, Index index) {
  const GroupPlacement& placement = placement_of(x);
  if (axis == placement.axis) {
    call.reject(
        "only one worker holds that position of the split axis; take a slice of it, and use "
        "replicate on that first");
  }
  return view_each(
      x, placement.along(placement.axis - (axis < placement.axis ? 1 : 0)),
      [&](const Tensor& part, std::size_t /*member*/) { return select(part, axis, index); });
}

Tensor reshape_on_group(const Call& call, const Tensor& x, const Shape& shape) {
  const GroupPlacement& placement = placement_of(x);
  if (!placement.is_split()) return view_as(x, placement, shape, reshape);
  const Index old_inner = axes_of(x.shape(), placement.axis + 1, x.rank()).count();
  const Partition elements = placement.partition->scaled(old_inner);
  const int likeliest = likeliest_axis(x.shape(), placement.axis, shape);
  for (int turn = 0; turn < shape.rank() && elements.total() != 0; ++turn) {
    const int axis = (likeliest + turn) % shape.rank();
    const Index inner = axes_of(shape, axis + 1, shape.rank()).count();
    if (shape[axis] * inner == 0) continue;
    if (std::optional<Partition> partition = regrouped(elements, shape[axis], inner))
      return view_as(x, placement.along(axis, std::move(*partition)), shape, reshape);
  }
  if (x.count() == 0) return view_as(x, placement.replicated(), shape, reshape);
  call.reject(
      "as {}, it would not be split along one axis: the split cuts a head, or another run of the "
      "last axes, in two; distribute with a `unit` of that size, or use replicate first",
      to_string(shape));
}

Tensor permute_on_group(const Call& call, const Tensor& x, const std::vector<int>& axes) {
  const GroupPlacement& placement = placement_of(x);
  const auto plain = [&](int axis) { return call.axis(axis, x.rank()); };
  const auto moved =
      static_cast<int>(std::ranges::find(axes, placement.axis, plain) - axes.begin());
  return view_each(x, placement.along(moved),
                   [&](const Tensor& part, std::size_t /*member*/) { return permute(part, axes); });
}

Tensor broadcast_on_group(const Call& call, const Tensor& x, const Shape& shape) {
  const GroupPlacement placement =
      placement_of(x).along(placement_of(x).axis + shape.rank() - x.rank());
  if (placement.is_split() && shape[placement.axis] != placement.partition->total())
    call.reject("only one worker holds the axis that would stretch; use replicate first");
  return view_as(x, placement, shape, broadcast_to);
}

Tensor unsqueeze_on_group(const Tensor& x, int axis) {
  const GroupPlacement& placement = placement_of(x);
  return view_each(
      x, placement.along(placement.axis + (axis <= placement.axis ? 1 : 0)),
      [&](const Tensor& part, std::size_t /*member*/) { return unsqueeze(part, axis); });
}

}  // namespace troupe::detail
