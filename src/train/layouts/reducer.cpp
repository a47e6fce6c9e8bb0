// Counting down each bucket's parameters, and sending its collective when all members have.
#include "train/layouts/reducer.hpp"

#include <algorithm>
#include <ranges>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {

Reducer::Reducer(const ModelGrid& grid, bool learns)
    : grid_(grid), bucket_of_(grid.parts.size()), header_buckets_(grid.parts.size()) {
  for (std::size_t part = grid.parts.size(); part-- > 0;) {
    // The passes sum those themselves. All that is left is to add what has been accumulated.
    if (grid.shards_weights()) {
      order_.push_back(buckets_.size());
      buckets_.push_back({part, {0, grid.at(0, part).gradient.count()}, 1});
      continue;
    }
    const auto own = grid.parts[part].index->trained_buckets();
    for (const auto& bucket : std::views::reverse(own)) {
      for (const std::size_t parameter : bucket.parameters)
        bucket_of_[part][parameter] = buckets_.size();
      order_.push_back(buckets_.size());
      buckets_.push_back({part, bucket, bucket.parameters.size()});
    }
    header_buckets_[part] = order_.back();
    buckets_.back().span.begin = 0;
    ++buckets_.back().awaited;
  }
  if (learns && !grid.shards_weights() && !grid.spans_processes && grid.heads().size() > 1 &&
      buckets_.size() > 1)
    ready_after_.resize(buckets_.size());
}

void Reducer::begin(bool reduces) {
  Progress fresh;
  for (const ModelPart& part : grid_.parts) fresh.ready.emplace_back(part.index->parameters.size());
  for (const Bucket& bucket : buckets_) fresh.missing.push_back(bucket.awaited);
  progress_.assign(grid_.members(), fresh);
  reduces_ = reduces && !grid_.spans_processes;
  reduced_ = 0;
  shares_.clear();
}

void Reducer::set_ready(std::size_t member, std::size_t part, std::size_t parameter) {
  if (is_ready(member, part, parameter)) return;
  progress_[member].ready[part][parameter] = true;
  const auto bucket = bucket_of_[part].find(parameter);
  if (bucket != bucket_of_[part].end()) count_down(member, bucket->second);
}

void Reducer::set_header_ready(std::size_t member, std::size_t part) {
  if (!grid_.shards_weights()) count_down(member, header_buckets_[part]);
}

void Reducer::count_down(std::size_t member, std::size_t bucket) {
  Progress& progress = progress_[member];
  --progress.missing[bucket];
  if (!ready_after_.empty()) ready_after_[bucket] = ++progress.arrivals;
  std::size_t turns = progress.turns_done;
  while (turns + 1 < order_.size() && progress.missing[order_[turns]] == 0) ++turns;
  complete(member, turns);
}

void Reducer::complete(std::size_t member, std::size_t turns) {
  for (std::size_t& done = progress_[member].turns_done; done < turns; ++done) {
    const auto& [part, span, awaited] = buckets_[order_[done]];
    if (grid_.find(member, part) == nullptr) continue;
    const ModelState& copy = grid_.at(member, part);
    if (has_accumulated) add_(span.of(copy.gradient), span.of(accumulated_[grid_.number_of(copy)]));
    // The collective may be sent much later. With an event here, it waits for no more than it must.
    if (reduces_ && !is_recording() && grid_.heads().size() > 1 && done + 1 < order_.size())
      copy.worker.stream(current_stream()).record();
  }
  if (reduces_) reduce(std::ranges::min_element(progress_, {}, &Progress::turns_done)->turns_done);
}

void Reducer::reduce(std::size_t turns) {
  if (grid_.shards_weights()) return;
  while (grid_.is_sharded() && shares_.size() < grid_.states.size()) {
    const ModelState& state = *grid_.states[shares_.size()];
    shares_.push_back(state.worker.empty({state.index->trained_end / state.index->shards}));
  }
  for (; reduced_ < turns; ++reduced_) {
    const Bucket& bucket = buckets_[order_[reduced_]];
    const ModelPart& part = grid_.parts[bucket.part];
    // Shards add up their headers when they join their updates.
    const Span span =
        part.is_sharded() && bucket.span.begin == 0 ? part.index->buckets[0] : bucket.span;
    Tensors gradients, shares;
    for (const ModelState& copy : part.copies) {
      gradients.push_back(span.of(copy.gradient));
      if (part.is_sharded())
        shares.push_back(part.index->in_shard(span).of(shares_[grid_.number_of(copy)]));
    }
    part.is_sharded() ? scatter_gradients(part.group, gradients, shares)
                      : sum_gradients(part.group, gradients);
  }
}

Tensors Reducer::take_sums() {
  if (grid_.is_sharded() && !grid_.shards_weights()) return std::exchange(shares_, {});
  Tensors sums;
  for (const ModelState* state : grid_.states) sums.push_back(state->gradient);
  return sums;
}

void Reducer::reserve() {
  while (accumulated_.size() < grid_.states.size())
    accumulated_.push_back(empty_like(grid_.states[accumulated_.size()]->gradient));
}

void Reducer::keep() const {
  for (std::size_t i = 0; i < accumulated_.size(); ++i)
    copy_(accumulated_[i], grid_.states[i]->gradient);
}

// A process whose shards were empty has seen no backward pass.
bool Reducer::learn_order() {
  if (ready_after_.empty() || is_recording()) return false;
  const std::vector<std::int64_t> agreed =
      largest_in(trainer_name, grid_.heads(), std::exchange(ready_after_, {}));
  if (std::ranges::max(agreed) == 0) ready_after_ = agreed;
  const auto key = [&](std::size_t bucket) { return std::pair(agreed[bucket], bucket); };
  if (std::ranges::is_sorted(order_, {}, key)) return false;
  std::ranges::sort(order_, {}, key);
  return true;
}

}  // namespace troupe::detail
