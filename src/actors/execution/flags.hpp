// The pinned words through which kernels report bad indices, and hear of failures.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "actors/execution/timeline.hpp"
#include "actors/shared/shared_state.hpp"
#include "core/failure.hpp"

namespace troupe::detail {

class Flags {
 public:
  Flags(SharedState& shared, Device& device, Timeline& timeline)
      : shared_(shared), device_(device), timeline_(timeline) {}
  Flags(const Flags&) = delete;
  Flags& operator=(const Flags&) = delete;
  ~Flags();

  /// This many adjacent flags, all zeros. Any thread may drop them. Throws if there is no pinned
  /// memory.
  FlagRef take(std::size_t count = 1);
  /// Reads the flag of the op `name`, whose indices must be below `limit`.
  Verdict::Check check_of(FlagRef flag, const char* name, Index limit, bool is_private) const;
  /// The op that sets `latch` if `verdict` fails, or if one of `flags` is raised.
  op::LatchFailure latch_op(BufferId latch, const VerdictPtr& verdict, FlagRefs flags = {});
  /// All that `take` has given, and that latch ops read, since the last call. It keeps them until
  /// then.
  FlagRefs hand_over() { return std::exchange(in_use_, {}); }

 private:
  struct Free {
    std::mutex mutex;
    /// By their number, a power of two. The lowest address goes first, so that a program which is
    /// run again gets the same ones, and its graph needs no update.
    std::map<std::size_t, std::vector<Flag*>> by_count;
  };

  Flag* take_free(std::size_t count);

  SharedState& shared_;
  Device& device_;
  Timeline& timeline_;
  std::vector<Block> pages_;
  /// The part of the last page that has never been handed out.
  std::span<Flag> unused_;
  FlagRefs in_use_;
  std::shared_ptr<Free> free_ = std::make_shared<Free>();
};

}  // namespace troupe::detail
