// Copying between a whole and one part, by the ranges that both have.
#include "api/distributed/shares.hpp"

#include <cstring>

#include "api/distributed/parts.hpp"

namespace troupe::detail {
namespace {

bool is_split(const Tensor& like) { return is_on_group(like) && placement_of(like).is_split(); }

/// All of a tensor, or what one worker holds of it between two positions of its split axis.
struct HeldRange {
  Tensor view;
  int axis = -1;
  Index begin = 0, end = 0;
};

void add_ranges(std::vector<HeldRange>& all, const Tensor& part, const Tensor& like,
                std::size_t member) {
  if (!is_split(like)) return all.push_back({part});
  const GroupPlacement& placement = placement_of(like);
  const int rank = placement.rank_of(member);
  for (const Segment& own : placement.partition->segments) {
    if (own.rank != rank) continue;
    all.push_back({slice(part, placement.axis, own.local, own.local + own.size()), placement.axis,
                   own.begin, own.end});
  }
}

void copy_overlap(const HeldRange& to, const HeldRange& from) {
  const auto within = [](const HeldRange& range, const HeldRange& other) {
    if (other.axis < 0) return range.view;
    if (other.axis != range.axis) return slice(range.view, other.axis, other.begin, other.end);
    return slice(range.view, range.axis, std::max(other.begin, range.begin) - range.begin,
                 std::min(other.end, range.end) - range.begin);
  };
  if (to.axis < 0 || to.axis != from.axis || (to.begin < from.end && from.begin < to.end))
    copy_(within(to, from), within(from, to));
}

// `visit` gets the same bytes of the whole and of the part.
template <class Visit>
void for_shared_bytes(const HostArray& whole, const HostArray& part,
                      const GroupPlacement& placement, std::size_t member, const Visit& visit) {
  const Shape& shape = whole.shape();
  const int axis = placement.axis, rank = placement.rank_of(member);
  const Index bytes = axes_of(shape, axis + 1, shape.rank()).count() * size_of(whole.dtype());
  const Index rows = shape.count() == 0 ? 0 : axes_of(shape, 0, axis).count();
  for (const Segment& own : placement.partition->segments) {
    for (Index row = 0; row < rows && own.rank == rank; ++row) {
      visit(&whole.bytes()[((row * shape[axis]) + own.begin) * bytes],
            &part.bytes()[((row * part.shape()[axis]) + own.local) * bytes], own.size() * bytes);
    }
  }
}

HostArray part_of(const HostArray& whole, const GroupPlacement& placement, std::size_t member) {
  if (!placement.is_split()) return whole;
  HostArray part(shape_of_part(placement, whole.shape(), member), whole.dtype());
  for_shared_bytes(whole, part, placement, member,
                   [](const std::byte* from, std::byte* to, Index n) { std::memcpy(to, from, n); });
  return part;
}

}  // namespace

Shape shape_of_part(const GroupPlacement& placement, Shape shape, std::size_t member) {
  if (placement.is_split())
    shape[placement.axis] = placement.partition->sizes[placement.rank_of(member)];
  return shape;
}

Tensor empty_on(const GroupPlacement& placement, const Shape& shape, DType type) {
  Tensors parts;
  for (const Worker& worker : placement.group.workers())
    parts.push_back(worker.empty(shape_of_part(placement, shape, parts.size()), type));
  return assemble(placement, std::move(parts));
}

Tensor upload_own(const Worker& worker, HostArray array) {
  return Handles::upload(worker, std::make_shared<const HostArray>(std::move(array).unshared()));
}

Tensor upload_parts(const char* name, const HostArray& array, const GroupPlacement& placement) {
  Tensors parts;
  for (const Worker& worker : placement.group.workers())
    parts.push_back(upload_own(worker, part_of(array, placement, parts.size())));
  Tensor result = assemble(placement, std::move(parts));
  if (placement.crosses_processes() && !placement.is_split()) follow_rank_zero(name, result);
  return result;
}

Tensors raw_parts(const Tensor& x) { return {parts_of(x).begin(), parts_of(x).end()}; }

Tensor join_parts(const Group& group, const Tensor& like, Tensors parts) {
  GroupPlacement placement = is_on_group(like) ? placement_of(like) : GroupPlacement{group};
  placement.group = group;
  return assemble(std::move(placement), std::move(parts));
}

Tensor join_rows(const Group& group, const std::vector<Index>& rows, Tensors parts) {
  Partition partition(group.size());
  for (int rank = 0; rank < group.size(); ++rank) partition.append(rank, rows[rank]);
  return assemble(GroupPlacement{group}.along(0, std::move(partition)), std::move(parts));
}

Tensor place_on(const Group& group, const Tensor& like, const Tensor& x) {
  if (!is_split(like) || group.size() == 1) return replicate(x, group);
  GroupPlacement placement = placement_of(like);
  placement.group = group;
  return place_like(x, empty_on(placement, x.shape(), x.dtype()));
}

void copy_part(const Tensor& to, const Tensor& from, const Tensor& like, std::size_t member) {
  if (is_split(from) && placement_of(from).crosses_processes())
    return copy_part(to, gather_parts("copy_", from), like, member);
  const std::span parts = parts_of(from);
  std::vector<HeldRange> targets, sources;
  add_ranges(targets, to, like, member);
  for (std::size_t i = 0; is_split(from) && i < parts.size(); ++i)
    add_ranges(sources, parts[i], from, i);
  if (!is_split(from)) {
    const auto near = std::ranges::find(parts, to.worker(), &Tensor::worker);
    sources.push_back({near != parts.end() ? *near : parts[0]});
  }
  for (const HeldRange& target : targets) {
    for (const HeldRange& source : sources) copy_overlap(target, source);
  }
}

HostArray part_of(const HostArray& whole, const Tensor& like, std::size_t member) {
  return is_split(like) ? part_of(whole, placement_of(like), member) : whole;
}

void put_part(const HostArray& whole, const HostArray& part, const Tensor& like,
              std::size_t member) {
  for_shared_bytes(whole, part, placement_of(like), member,
                   [](std::byte* to, const std::byte* from, Index n) { std::memcpy(to, from, n); });
}

void upload_into(const Tensor& to, const HostArray& values) {
  copy_(to, upload_parts("upload", values, placement_of(to)));
}

}  // namespace troupe::detail
