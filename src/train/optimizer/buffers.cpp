// Sums are in f64, where the mean of equal values of a narrower type is that very value.
#include "train/optimizer/buffers.hpp"

#include <algorithm>
#include <limits>

#include <troupe/troupe.hpp>

namespace troupe::detail {

ReplicatedBuffers::ReplicatedBuffers(std::span<const ModelPart> parts) {
  for (const ModelPart& part : parts) {
    for (const auto& [type, size] : part.index->buffer_sizes) {
      if (part.copies.empty()) continue;
      Flat& flat = flats_.emplace_back(Flat{&part});
      for (const ModelState& copy : part.copies) {
        flat.writes.emplace_back(flat.copies.emplace_back(copy.buffers.at(type)).live);
      }
    }
  }
}

void ReplicatedBuffers::adopt_users_writes() {
  for (Flat& flat : flats_) {
    if (!flat.writes[0].has_grown() && !flat.writes[0].may_miss_some()) continue;
    has_user_written_ = has_user_written_ || flat.writes[0].has_grown();
    const Tensor& given = flat.copies[0].live;
    // Between two passes of one step, each replica keeps what its model has written elsewhere.
    const Tensor is_new = flat.accumulated.empty() ? Tensor() : given != flat.accumulated[0];
    for (std::size_t i = 0; i < flat.copies.size(); ++i) {
      Tensors targets{flat.copies[i].kept};
      if (i != 0) targets.push_back(flat.copies[i].live);
      if (is_new.defined()) targets.push_back(flat.accumulated[i]);
      for (const Tensor& target : targets) {
        const Worker worker = target.worker();
        is_new.defined() ? where(is_new.to(worker), given.to(worker), target, into(target))
                         : copy_(target, given);
      }
    }
  }
  reset_counts();
}

void ReplicatedBuffers::merge(const std::vector<std::int64_t>& rows, bool all) const {
  for (const Flat& flat : flats_) {
    if (flat.part->group.size() == 1 || flat.copies[0].live.count() == 0 ||
        !(all || std::ranges::any_of(flat.writes, &WriteCount::has_grown)))
      continue;
    std::vector<std::int64_t> own;
    own.reserve(flat.copies.size());
    for (const ModelState& copy : flat.part->copies) own.push_back(rows[copy.replica]);
    is_floating(flat.copies[0].live.dtype()) ? merge_floats(flat, own) : merge_integers(flat, own);
  }
}

// Each replica gives its values times its rows, then whether each has changed, and then its rows.
void ReplicatedBuffers::merge_floats(const Flat& flat, const std::vector<std::int64_t>& rows) {
  const std::int64_t size = flat.copies[0].live.count();
  const Span values{0, size}, changes{size, 2 * size}, weight{2 * size, (2 * size) + 1};
  Tensors sums;
  for (std::size_t i = 0; i < flat.copies.size(); ++i) {
    const auto& [live, kept] = flat.copies[i];
    const Tensor& sum = sums.emplace_back(live.worker().empty({weight.end}, DType::f64));
    rows[i] == 0 ? fill_(values.of(sum), 0)
                 : mul(cast(live, DType::f64), rows[i], into(values.of(sum)));
    copy_(changes.of(sum), live != kept);
    fill_(weight.of(sum), rows[i]);
  }
  sum_gradients(flat.part->group, sums);
  for (std::size_t i = 0; i < flat.copies.size(); ++i) {
    const auto& [live, kept] = flat.copies[i];
    where(changes.of(sums[i]) > 0, cast(values.of(sums[i]) / weight.of(sums[i]), live.dtype()),
          kept, into(live));
  }
}

// The largest of -1 - x gives the smallest x.
void ReplicatedBuffers::merge_integers(const Flat& flat, const std::vector<std::int64_t>& rows) {
  constexpr std::int64_t lowest = std::numeric_limits<std::int64_t>::min();
  Tensors extremes;
  for (std::size_t i = 0; i < flat.copies.size(); ++i) {
    const Tensor wide = cast(flat.copies[i].live, DType::i64);
    extremes.push_back(rows[i] == 0 ? wide.worker().full({2 * wide.count()}, lowest, DType::i64)
                                    : concatenate({wide, -1 - wide}));
  }
  flat.part->group.all_reduce(extremes, ReduceOp::max);
  for (std::size_t i = 0; i < flat.copies.size(); ++i) {
    const auto& [live, kept] = flat.copies[i];
    const Tensors halves = split(extremes[i], 2, /*axis=*/0);
    const Tensor &largest = halves[0], smallest = -1 - halves[1];
    const Tensor zero = zero_unless(
        max(cast(largest > smallest, DType::u8)) != 0,
        "step: the replicas have written different integers into a buffer, and those have no mean; "
        "write the same on all, or give the buffer a floating type. The check for that");
    where(largest == smallest + zero, cast(largest, live.dtype()), kept, into(live));
  }
}

void ReplicatedBuffers::note_accumulated() {
  for (Flat& flat : flats_) {
    flat.accumulated.clear();
    for (const ModelState::Buffers& copy : flat.copies)
      flat.accumulated.push_back(clone(copy.live));
  }
  reset_counts();
}

void ReplicatedBuffers::note_updated() {
  for (Flat& flat : flats_) flat.accumulated.clear();
  has_user_written_ = false;
  reset_counts();
}

void ReplicatedBuffers::undo_pass() {
  for (const Flat& flat : flats_) {
    for (std::size_t i = 0; i < flat.copies.size(); ++i)
      copy_(flat.copies[i].live,
            flat.accumulated.empty() ? flat.copies[i].kept : flat.accumulated[i]);
  }
  reset_counts();
}

void ReplicatedBuffers::reset_counts() {
  for (Flat& flat : flats_) std::ranges::for_each(flat.writes, &WriteCount::reset);
}

}  // namespace troupe::detail
