// The flags are made of fills, so that they can be recorded.
#include "train/optimizer/weight_use.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "core/digest.hpp"

namespace troupe::detail {

WeightUse::WeightUse(std::span<const ModelPart> parts) : parts_(parts) {
  for (const ModelPart& part : parts) used_.emplace_back(part.index->parameters.size(), 1);
}

void WeightUse::clear() {
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    std::ranges::transform(
        parts_[part].index->parameters, used_[part].begin(), [&](const FlatIndex::Entry& entry) {
          return parts_[part].copies.empty() || entry.treatment.frozen || entry.shape.count() == 0;
        });
  }
}

void WeightUse::settle() {
  counts_each = counts_each || std::ranges::any_of(used_, [](const auto& own) {
                  return std::ranges::count(own, 0) != 0;
                });
}

Tensor WeightUse::flags(std::size_t part, const Worker& worker) const {
  const std::vector<std::uint8_t>& own = used_[part];
  Tensor flags = worker.full({std::ssize(own)}, 1);
  for (auto first = std::ranges::find(own, 0); first != own.end();) {
    const auto end = std::find(first, own.end(), 1);
    fill_(slice(flags, 0, first - own.begin(), end - own.begin()), 0);
    first = std::find(end, own.end(), 0);
  }
  return flags;
}

std::uint64_t WeightUse::hash() const {
  std::vector<std::uint8_t> all{static_cast<std::uint8_t>(counts_each)};
  for (const auto& own : used_) all.insert(all.end(), own.begin(), own.end());
  return checksum_of(std::as_bytes(std::span(all)));
}

}  // namespace troupe::detail
