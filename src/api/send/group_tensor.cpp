// Putting parts together, and taking them apart.
#include "api/send/group_tensor.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "api/send/call.hpp"

namespace troupe::detail {

void Partition::append(int rank, Index count) {
  if (count == 0) return;
  if (segments.empty() || segments.back().rank != rank)
    segments.push_back({rank, total(), total(), sizes[rank]});
  segments.back().end += count;
  sizes[rank] += count;
}

Partition Partition::scaled(Index factor) const {
  Partition result(static_cast<int>(sizes.size()));
  for (const Segment& segment : segments) result.append(segment.rank, segment.size() * factor);
  return result;
}

int GroupPlacement::rank_of(std::size_t member) const {
  return crosses_processes() ? group.rank_of(group.workers()[member]) : static_cast<int>(member);
}

Tensors parts_of(const Tensors& tensors) {
  Tensors all;
  all.reserve(tensors.size());
  for (const Tensor& tensor : tensors) std::ranges::copy(parts_of(tensor), back_inserter(all));
  return all;
}

Tensor assemble(GroupPlacement placement, Tensors parts) {
  if (placement.group.size() == 1) return std::move(parts[0]);
  Shape shape = parts[0].shape();
  if (placement.is_split()) shape[placement.axis] = placement.partition->total();
  TensorState whole{nullptr, parts[0].dtype(), Layout::row_major(shape), nullptr};
  return Handles::tensor(std::make_shared<const GroupTensor>(std::move(whole), std::move(placement),
                                                             std::move(parts)));
}

Tensor map_parts(const Tensor& tensor, const std::function<Tensor(const Tensor&)>& function) {
  if (!is_on_group(tensor)) return function(tensor);
  Tensors results;
  results.reserve(parts_of(tensor).size());
  for (const Tensor& part : parts_of(tensor)) results.push_back(function(part));
  return assemble(placement_of(tensor), std::move(results));
}

std::string describe(const GroupPlacement& placement) {
  constexpr std::size_t most_shown = 24;
  if (!placement.is_split()) return fmt::format("replicated on {} workers", placement.group.size());
  const Partition& partition = *placement.partition;
  const bool is_in_order = std::ranges::is_sorted(partition.segments, {}, &Segment::rank);
  std::vector<Index> sizes = partition.sizes;
  if (!is_in_order) {
    sizes.clear();
    for (const Segment& segment : partition.segments) sizes.push_back(segment.size());
  }
  return fmt::format("split along axis {} {}as {}{}", placement.axis,
                     is_in_order ? "" : "in sections, ",
                     fmt::join(std::span(sizes).first(std::min(sizes.size(), most_shown)), " + "),
                     sizes.size() > most_shown ? " + ..." : "");
}

void Handles::throw_on_group(const char* name, const Tensor& tensor) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: this needs a tensor on one worker, not {}; use each of its `parts`, "
                          "or bring it to one worker with `to`",
                          name, describe(tensor)));
}

PartIndex::PartIndex(const Tensors& wholes) : size_(wholes.size()) {
  if (!is_on_group(wholes)) return;
  firsts_.push_back(0);
  for (const Tensor& tensor : wholes) {
    placements_.push_back(is_on_group(tensor) ? std::optional(placement_of(tensor)) : std::nullopt);
    firsts_.push_back(firsts_.back() + parts_of(tensor).size());
  }
}

const GroupPlacement* PartIndex::placement(std::size_t whole) const {
  if (is_plain()) return nullptr;
  const std::optional<GroupPlacement>& own = placements_[whole];
  return own ? &*own : nullptr;
}

std::size_t PartIndex::whole_of(std::size_t part) const {
  return is_plain() ? part : std::ranges::upper_bound(firsts_, part) - firsts_.begin() - 1;
}

bool PartIndex::is_further_copy(std::size_t part) const {
  const std::size_t number = whole_of(part);
  const GroupPlacement* own = placement(number);
  return own != nullptr && !own->is_split() && own->rank_of(part - first(number)) != 0;
}

Tensor PartIndex::whole(std::size_t number, const Tensors& parts) const {
  const std::span own = std::span(parts).first(first(number + 1)).subspan(first(number));
  const GroupPlacement* placed = placement(number);
  return placed != nullptr && own[0].defined() ? assemble(*placed, {own.begin(), own.end()})
                                               : own[0];
}

Tensors PartIndex::wholes(Tensors parts) const {
  if (is_plain()) return parts;
  Tensors all;
  for (std::size_t i = 0; i < size_; ++i) all.push_back(whole(i, parts));
  return all;
}

Tensors PartIndex::parts_like(Tensors others, const char* name, const char* what) const {
  if (is_plain() && !is_on_group(others)) return others;
  Tensors parts;
  for (std::size_t i = 0; i < others.size(); ++i) {
    const Tensor& other = others[i];
    const GroupPlacement* wanted = placement(i);
    const bool fits = is_on_group(other) ? wanted != nullptr && *wanted == placement_of(other)
                                         : wanted == nullptr || !other.defined();
    if (!fits) {
      const bool is_elsewhere =
          wanted != nullptr && is_on_group(other) && wanted->group != other.group();
      throw Error(
          ErrorCode::invalid_argument,
          fmt::format("{}: {} {} is {}, but must be {}{}; use place_like", name, what, i,
                      describe(other), wanted != nullptr ? describe(*wanted) : "on one worker",
                      is_elsewhere ? ", on another group" : ""));
    }
    std::ranges::copy(parts_of(other), back_inserter(parts));
    parts.resize(first(i + 1));
  }
  return parts;
}

}  // namespace troupe::detail
