// Allocating, caching and freeing blocks.
#include "actors/execution/buffers.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace troupe::detail {
namespace {

// The cache saves a microsecond for each op, which matters for small tensors only. Larger blocks go
// back to a stream-ordered pool, which can split and join them and share them between streams.
constexpr std::size_t largest_cached = std::size_t{16} << 20;
constexpr std::size_t device_budget = std::size_t{256} << 20;
constexpr std::size_t max_cached_blocks = 1024;

std::size_t slot(Memory memory) { return memory == Memory::device ? 0 : 1; }

// Pinning takes milliseconds, so nearby sizes share blocks. Device blocks keep their exact size,
// which lets memory checkers see overruns.
std::size_t block_size(std::size_t bytes, Memory memory) {
  if (memory == Memory::device) return bytes;
  const std::size_t step = std::clamp(std::bit_ceil(bytes), std::size_t{4096}, largest_cached);
  return (bytes + step - 1) / step * step;
}

}  // namespace

Buffers::Buffers(Device& device, Timeline& timeline, const Options& options)
    : device_(device),
      timeline_(timeline),
      limit_(options.limits.memory_bytes),
      flight_bytes_(options.limits.flight_bytes),
      // Freeing pinned memory synchronises the device, so all that a steady loop uses must fit.
      budget_{options.cache_buffers ? std::min(device_budget, flight_bytes_) : 0,
              2 * std::clamp(flight_bytes_, largest_cached, std::size_t{1} << 40)} {}

Buffers::~Buffers() {
  const auto free = [&](const Block& block) noexcept {
    try {
      if (block.data != nullptr) device_.free(block, timeline_.stream(timeline_.lane_of(0)));
    } catch (...) {  // NOLINT(bugprone-empty-catch): after a fatal device error, all calls fail.
    }
  };
  for (const auto& [id, buffer] : live_) {
    if (!buffer.keeper) free(buffer.block);
  }
  for (const CachedBlock& cached : cached_) free(cached.block);
  for (const Block& block : staging_) free(block);
}

std::optional<Buffers::CachedBlock> Buffers::take(std::size_t bytes, Memory memory,
                                                  std::optional<Lane> lane) {
  const auto usable = [&](Point user) { return user.lane == lane || timeline_.finished(user); };
  const auto found = std::find_if(cached_.rbegin(), cached_.rend(), [&](const CachedBlock& cached) {
    return cached.block.bytes == bytes && cached.block.memory == memory &&
           std::ranges::all_of(cached.users, usable);
  });
  if (found == cached_.rend()) return std::nullopt;
  CachedBlock cached = std::move(*found);
  cached_.erase(std::next(found).base());
  cached_bytes_[slot(memory)] -= bytes;
  device_.note_recycled(cached.block);
  return cached;
}

bool Buffers::allocate(Buffer& buffer, const BufferSpec& spec, Lane lane) {
  const std::size_t bytes = block_size(spec.bytes, spec.memory);
  // What came before counts as a write, so that other lanes wait for it.
  if (const std::optional<CachedBlock> cached = take(bytes, spec.memory, lane)) {
    buffer.block = cached->block;
    for (const Point user : cached->users) {
      if (!timeline_.finished(user)) buffer.accesses.add({0, bytes}, true, user);
    }
  } else {
    const auto fits = [&] {
      return spec.memory != Memory::device || live_bytes_[0] + cached_bytes_[0] + bytes <= limit_;
    };
    if (!fits()) free_cached([&](Memory memory) { return memory == Memory::device && !fits(); });
    if (!fits()) return false;
    const Block block = device_.allocate(bytes, spec.memory, timeline_.stream(lane));
    if (block.data == nullptr) return false;
    buffer.block = block;
    if (spec.memory == Memory::device && timeline_.stream(lane).native() != nullptr) {
      buffer.accesses.add({0, bytes}, true, timeline_.advance(lane));
    }
  }
  buffer.home = lane;
  live_bytes_[slot(spec.memory)] += bytes;
  peak_ = std::max(peak_, in_use());
  return true;
}

std::optional<Buffer> Buffers::drop(BufferId id) {
  const auto found = live_.find(id);
  if (found == live_.end()) return std::nullopt;
  if (found->second.keeper) return std::move(live_.extract(found).mapped());
  CachedBlock cached{found->second.block, {}, found->second.home};
  found->second.accesses.conflicts({0, cached.block.bytes}, true, cached.users);
  live_.erase(found);
  if (cached.block.data == nullptr) return std::nullopt;
  live_bytes_[slot(cached.block.memory)] -= cached.block.bytes;
  const bool for_the_pool =
      cached.block.bytes > largest_cached && device_.frees_in_order(cached.block.memory);
  if (!for_the_pool || !try_free(cached)) keep(std::move(cached));
  return std::nullopt;
}

void Buffers::keep(CachedBlock cached) {
  cached_bytes_[slot(cached.block.memory)] += cached.block.bytes;
  cached_.push_back(std::move(cached));
  evict();
}

std::vector<std::byte*> Buffers::release_pinned() {
  std::vector<std::byte*> blocks;
  for (auto& [id, buffer] : live_) {
    if (buffer.block.memory == Memory::pinned && buffer.block.data != nullptr && !buffer.keeper)
      blocks.push_back(std::exchange(buffer.block.data, nullptr));
  }
  return blocks;
}

Block Buffers::borrow_staging(std::size_t bytes) {
  bytes = block_size(bytes, Memory::pinned);
  const std::optional<CachedBlock> cached = take(bytes, Memory::pinned, std::nullopt);
  const Block block =
      cached ? cached->block
             : device_.allocate(bytes, Memory::pinned, timeline_.stream(timeline_.lane_of(0)));
  if (block.data == nullptr) return block;
  staging_.push_back(block);
  staging_bytes_ += bytes;
  return block;
}

void Buffers::return_staging(const Block& block) {
  staging_.erase(std::ranges::find(staging_, block.data, &Block::data));
  staging_bytes_ -= block.bytes;
  keep({block, {}});
}

bool Buffers::try_free(CachedBlock& cached) {
  std::erase_if(cached.users, [&](Point user) { return timeline_.finished(user); });
  // Freed behind unfinished work on another lane, it would be of no use to the lane that keeps
  // allocating, and no longer count towards the limit either.
  const bool in_order = device_.frees_in_order(cached.block.memory) && cached.users.size() == 1 &&
                        cached.users.front().lane == cached.home;
  if (!cached.users.empty() && !in_order) return false;
  device_.free(cached.block, timeline_.stream(cached.home));
  return true;
}

template <class Unwanted>
void Buffers::free_cached(const Unwanted& unwanted) {
  for (auto cached = cached_.begin(); cached != cached_.end();) {
    if (unwanted(cached->block.memory) && try_free(*cached)) {
      cached_bytes_[slot(cached->block.memory)] -= cached->block.bytes;
      cached = cached_.erase(cached);
    } else {
      ++cached;
    }
  }
}

void Buffers::evict() {
  if (!over_budget() && cached_.size() <= max_cached_blocks) return;
  // A long list is cut well below its limit, so that it is not searched again at once.
  const std::size_t wanted =
      cached_.size() > max_cached_blocks ? max_cached_blocks * 3 / 4 : max_cached_blocks;
  free_cached([&](Memory memory) {
    return cached_bytes_[slot(memory)] > budget_[slot(memory)] || cached_.size() > wanted;
  });
}

void Buffers::release_cached() {
  free_cached([](Memory /*memory*/) { return true; });
  if (timeline_.idle()) device_.trim(timeline_.streams());
}

std::size_t Buffers::excess() const {
  return std::max(cached_bytes_[0], budget_[0]) - budget_[0] +
         (std::max(cached_bytes_[1], budget_[1]) - budget_[1]);
}

void Buffers::reset_peak() {
  peak_ = in_use();
  device_.reset_peak_scratch();
}

MemoryInfo Buffers::info() const {
  MemoryInfo info = device_.memory_info();
  info.free = std::min(info.free, limit_ - std::min(limit_, in_use() + cached_bytes_[0]));
  info.in_use = in_use();
  info.peak = peak_;
  info.cached += cached_bytes_[0];
  info.pinned = live_bytes_[1] + cached_bytes_[1] + staging_bytes_;
  return info;
}

}  // namespace troupe::detail
