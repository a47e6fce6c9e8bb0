// Temporaries whose lives do not overlap share a block, which is as large as the largest of them.
#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "schedule/passes.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t alignment = 256;

struct Block {
  std::size_t number = 0;
  std::size_t bytes = 0;
  Frontier free_after{};
  std::vector<BufferId> users{};
};

class Blocks {
 public:
  const std::deque<Block>& all() const { return all_; }

  /// The smallest that is free after `begins_after` and large enough, or else the largest that is
  /// free, or else a new one. `node` must not fall from call to call.
  Block& take(std::size_t bytes, const Frontier& begins_after, std::size_t node) {
    for (; !in_use_.empty() && in_use_.begin()->first <= node; in_use_.erase(in_use_.begin())) {
      const Block& block = all_[in_use_.begin()->second];
      unused_.emplace(block.bytes, block.number);
      latest_.push_front(block.number);
      if (latest_.size() > most_tried) latest_.pop_back();
    }
    const auto misfit = [&](const Block& block) {
      return std::tuple(block.bytes < bytes,
                        block.bytes < bytes ? bytes - block.bytes : block.bytes, block.number);
    };
    Block* best = nullptr;
    const auto consider = [&](Block& block) {
      if (std::ranges::equal(block.free_after, begins_after, std::less_equal{}) &&
          (best == nullptr || misfit(block) < misfit(*best)))
        best = &block;
    };
    auto larger = unused_.lower_bound({bytes, 0}), smaller = larger;
    for (std::size_t tried = 0; tried < most_tried; ++tried) {
      if (larger != unused_.end()) consider(all_[(larger++)->second]);
      if (smaller != unused_.begin()) consider(all_[(--smaller)->second]);
    }
    for (const std::size_t number : latest_) consider(all_[number]);
    if (best == nullptr) best = &all_.emplace_back(Block{all_.size()});
    unused_.erase({best->bytes, best->number});
    std::erase(latest_, best->number);
    best->bytes = std::max(best->bytes, bytes);
    return *best;
  }

  void give_back(Block& block, const Frontier& free_after) {
    block.free_after = free_after;
    in_use_.emplace(std::ranges::max(free_after), block.number);
  }

 private:
  // A block whose last use was recorded earlier may still be on a parallel track, and so not free.
  // The search looks at only this many of the nearest sizes, and of the latest to come back.
  static constexpr std::size_t most_tried = 32;

  std::deque<Block> all_;
  /// By the node after their last use.
  std::multimap<std::size_t, std::size_t> in_use_;
  /// By size.
  std::set<std::pair<std::size_t, std::size_t>> unused_;
  std::deque<std::size_t> latest_;
};

}  // namespace

void ArenaPlan::use(const BufferSpec& buffer, const Frontier& behind, int track, std::size_t node) {
  const auto [known, is_new] = numbers_.emplace(buffer.id, lives_.size());
  if (is_new)
    lives_.push_back(
        {buffer.id, (buffer.bytes + alignment - 1) / alignment * alignment, behind, {}, node});
  Life& life = lives_[known->second];
  for (std::size_t i = 0; i < behind.size(); ++i)
    life.begins_after[i] = std::min(life.begins_after[i], behind[i]);
  life.ends_by[track] = std::max(life.ends_by[track], node + 1);
}

void ArenaPlan::keep(BufferId id, std::size_t first, std::size_t end) {
  Life& life = lives_[numbers_.at(id)];
  for (std::size_t& count : life.begins_after) count = std::min(count, first);
  for (std::size_t& count : life.ends_by) count = std::max(count, end);
}

std::size_t ArenaPlan::place(std::unordered_map<BufferId, std::size_t>& offsets) const {
  Blocks blocks;
  for (const Life& life : lives_) {
    Block& block = blocks.take(life.bytes, life.begins_after, life.first_node);
    block.users.push_back(life.id);
    blocks.give_back(block, life.ends_by);
  }

  std::size_t size = 0;
  for (const Block& block : blocks.all()) {
    for (const BufferId id : block.users) offsets[id] = size;
    size += block.bytes;
  }
  return size;
}

}  // namespace troupe::detail
