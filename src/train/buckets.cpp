// Cutting the gradient into buckets, and counting down their parameters.
#include "train/buckets.hpp"

#include <algorithm>

#include <troupe/ops/views.hpp>

namespace troupe::detail {

Buckets::Buckets(const FlatLayout& layout, std::size_t least_bytes)
    : bucket_of_(layout.parameters.size()) {
  Bucket open{layout.trained_end, layout.trained_end, 0};
  for (std::size_t i = layout.parameters.size(); i-- > 0;) {
    if (layout.parameters[i].treatment.frozen) continue;
    if (open.parameters != 0 && (open.end - open.begin) * sizeof(float) >= least_bytes) {
      buckets_.push_back(open);
      open = {open.begin, open.begin, 0};
    }
    bucket_of_[i] = buckets_.size();
    open.begin = layout.parameters[i].offset;
    ++open.parameters;
  }
  buckets_.push_back({0, open.end, open.parameters});
  while (order_.size() < count()) order_.push_back(order_.size());
}

bool Buckets::sort_by(std::span<const std::int64_t> keys) {
  const auto key = [&](std::size_t bucket) { return keys[bucket]; };
  if (std::ranges::is_sorted(order_, {}, key)) return false;
  std::ranges::sort(order_, {}, [&](std::size_t bucket) { return std::pair(key(bucket), bucket); });
  return true;
}

Tensor Buckets::view(std::size_t turn, const Tensor& flat) const {
  const Bucket& bucket = buckets_[order_[turn]];
  return slice(flat, 0, bucket.begin, bucket.end);
}

Buckets::Progress::Progress(const Buckets& buckets)
    : buckets_(&buckets), ready_(buckets.bucket_of_.size()) {
  for (const Bucket& bucket : buckets.buckets_) missing_.push_back(bucket.parameters);
}

void Buckets::Progress::set_ready(std::size_t parameter) {
  const std::optional<std::size_t> bucket = buckets_->bucket_of_[parameter];
  if (bucket && !ready_[parameter]) --missing_[*bucket];
  ready_[parameter] = true;
  while (complete_ + 1 < missing_.size() && missing_[buckets_->order_[complete_]] == 0) ++complete_;
}

}  // namespace troupe::detail
