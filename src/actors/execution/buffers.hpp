// A worker's memory: the buffers behind live storages, and dropped blocks that await reuse.
#pragma once

#include <array>
#include <optional>
#include <unordered_map>
#include <vector>

#include "actors/execution/timeline.hpp"
#include "core/operand.hpp"
#include "schedule/marks.hpp"

namespace troupe::detail {

struct Buffer {
  /// Empty until a command needs it.
  Block block;
  /// The lane that it was allocated for.
  Lane home = 0;
  AccessLog accesses;
  MarkSet marks;
  /// A command has written some of it.
  bool written = false;
  /// The latest command that did, for a trace.
  Point last_write;
  /// Set if the block is wrapped memory. Dropping this gives it back to its owner.
  std::shared_ptr<void> keeper;
};

/// A dropped block is handed out again only if its last users have finished, or are ahead on the
/// same lane. So reuse never adds a wait, and a steady loop never calls the driver.
class Buffers {
 public:
  Buffers(Device& device, Timeline& timeline, const Options& options);
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;
  /// All work, on every worker, must have ended.
  ~Buffers();

  /// The reference lasts until `drop`.
  Buffer& operator[](BufferId id) { return live_[id]; }
  /// Whether its owner can read it even after the drop.
  bool is_foreign(BufferId id) const {
    const auto found = live_.find(id);
    return found != live_.end() && found->second.keeper;
  }
  /// Gives the buffer a block, for use on `lane`. False if there is no room.
  bool allocate(Buffer& buffer, const BufferSpec& spec, Lane lane);
  /// Returns the buffer if it has a keeper, for the caller to let go of.
  std::optional<Buffer> drop(BufferId id);

  /// Gives up the pinned blocks of the live storages, for the caller to free.
  std::vector<std::byte*> release_pinned();

  /// A pinned block that nothing is using, for one transfer. `data` is null if there is no room.
  Block borrow_staging(std::size_t bytes);
  /// A failed worker cannot tell when a transfer ends, so it leaves the block to the destructor.
  void return_staging(const Block& block);

  /// Frees the dropped blocks that are over budget, as far as their users allow.
  void evict();
  /// Frees every dropped block that it can. If the worker is idle, the pool's memory too.
  void release_cached();
  /// Whether `evict` is waiting for the device.
  bool over_budget() const { return excess() != 0; }
  /// Whether unfinished work holds so much that the worker should take on no more.
  bool congested() const { return excess() + staging_bytes_ >= flight_bytes_; }

  std::size_t in_use() const { return live_bytes_[0]; }
  MemoryInfo info() const;
  void reset_peak();

 private:
  struct CachedBlock {
    Block block;
    std::vector<Point> users;
    Lane home = 0;
  };
  /// Indexed by `Memory`.
  using Totals = std::array<std::size_t, 2>;

  std::optional<CachedBlock> take(std::size_t bytes, Memory memory, std::optional<Lane> lane);
  void keep(CachedBlock cached);
  bool try_free(CachedBlock& cached);
  template <class Unwanted>
  void free_cached(const Unwanted& unwanted);
  std::size_t excess() const;

  Device& device_;
  Timeline& timeline_;
  std::size_t limit_;
  std::size_t flight_bytes_;
  Totals budget_;
  std::unordered_map<BufferId, Buffer> live_;
  /// Oldest first.
  std::vector<CachedBlock> cached_;
  Totals live_bytes_{};
  std::size_t peak_ = 0;
  Totals cached_bytes_{};
  /// The staging blocks that transfers are using, oldest first.
  std::vector<Block> staging_;
  std::size_t staging_bytes_ = 0;
};

}  // namespace troupe::detail
