// An allocator that has little memory, and keeps count.
#pragma once

#include <set>

#include <troupe/troupe.hpp>

namespace troupe::test {

/// Asking for this many bytes throws "cursed".
inline constexpr std::int64_t cursed_size = 1313;

struct Ledger {
  std::size_t held = 0;
  int allocations = 0;
  std::set<void*> streams;
  bool shut_down = false;
};

/// For a runtime with one worker.
Options with_capacity(Ledger& ledger, std::size_t capacity);

}  // namespace troupe::test
