// A Fisher-Yates shuffle, or a Feistel network that is applied until it lands on a sample.
#include "train/data/sample_order.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <utility>

namespace troupe::detail {

// The standard fixes the engine's numbers, but not `std::shuffle`'s use of them.
SampleOrder::SampleOrder(std::int64_t count, const LoaderOptions& options, std::uint64_t epoch,
                         bool listed)
    : count_(count), shuffle_(options.shuffle) {
  if (!shuffle_) return;
  std::seed_seq seeds{options.seed, options.seed >> 32, epoch, epoch >> 32};
  std::mt19937_64 random(seeds);
  if (!listed) {
    std::ranges::generate(keys_, std::ref(random));
    return;
  }
  list_.resize(count);
  std::iota(list_.begin(), list_.end(), 0);
  for (std::uint64_t left = count; left > 1; --left)
    std::swap(list_[left - 1], list_[random() % left]);
}

std::int64_t SampleOrder::operator[](std::int64_t position) const {
  if (!shuffle_) return position;
  if (!list_.empty()) return list_[position];
  const int half = static_cast<int>(std::bit_width(count_) + 1) / 2;
  auto sample = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t high = sample >> half, low = sample - (high << half);
    for (const std::uint64_t key : keys_) {
      const std::uint64_t mixed = (low ^ key) * 0x9e3779b97f4a7c15;
      high = std::exchange(low,
                           high ^ (((mixed ^ (mixed >> 32)) * 0x9e3779b97f4a7c15) >> (64 - half)));
    }
    sample = (high << half) | low;
  } while (sample >= count_);
  return static_cast<std::int64_t>(sample);
}

}  // namespace troupe::detail
