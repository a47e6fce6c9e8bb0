// Hands out flags from pages of pinned memory.
#include "actors/execution/flags.hpp"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include <fmt/core.h>

namespace troupe::detail {
namespace {

// Several times the default limit of commands in flight, so a steady loop needs only the first
// page.
constexpr std::size_t flags_per_page = 8192;

std::string describe(const Flag& flag, Index limit) {
  if (flag.raised == Flag::bad_length)
    return fmt::format("a length is {}; use 0 up to its tensor's number of tokens", flag.value);
  if (flag.raised == Flag::bad_start)
    return fmt::format("a start is {}; they must begin at 0, never fall, and not pass {}",
                       flag.value, limit - 1);
  return fmt::format("index {} is outside [0, {})", flag.value, limit);
}

}  // namespace

Flags::~Flags() {
  try {
    for (const Block& page : pages_) device_.free(page, timeline_.stream(timeline_.lane_of(0)));
  } catch (...) {  // NOLINT(bugprone-empty-catch): after a fatal device error, all calls fail.
  }
}

Flag* Flags::take_free(std::size_t count) {
  const std::lock_guard lock(free_->mutex);
  std::vector<Flag*>& free = free_->by_count[count];
  if (free.empty()) return nullptr;
  std::ranges::pop_heap(free, std::greater{});
  Flag* flags = free.back();
  free.pop_back();
  return flags;
}

FlagRef Flags::take(std::size_t count) {
  count = std::bit_ceil(count);
  Flag* flags = take_free(count);
  if (flags == nullptr) {
    if (unused_.size() < count) {
      const std::size_t size = std::max(count, flags_per_page);
      const Block page = device_.allocate(size * sizeof(Flag), Memory::pinned,
                                          timeline_.stream(timeline_.lane_of(0)));
      if (page.data == nullptr) throw std::bad_alloc();
      pages_.push_back(page);
      unused_ = {reinterpret_cast<Flag*>(page.data), size};
    }
    flags = std::exchange(unused_, unused_.subspan(count)).data();
  }
  std::uninitialized_fill_n(flags, count, Flag{});
  return in_use_.emplace_back(flags, [free = free_, count](Flag* returned) {
    const std::lock_guard lock(free->mutex);
    std::vector<Flag*>& heap = free->by_count[count];
    heap.push_back(returned);
    std::ranges::push_heap(heap, std::greater{});
  });
}

Verdict::Check Flags::check_of(FlagRef flag, const char* name, Index limit, bool is_private) const {
  return [flag = std::move(flag), &shared = shared_, name, worker = device_.owner().worker, limit,
          is_private]() -> FailurePtr {
    if (flag->raised == 0) return nullptr;
    return shared.make_failure({ErrorCode::bad_index, fmt::format("{} on worker {}: {}", name,
                                                                  worker, describe(*flag, limit))},
                               is_private);
  };
}

op::LatchFailure Flags::latch_op(BufferId latch, const VerdictPtr& verdict, FlagRefs flags) {
  if (verdict && !verdict->collect_flags(latch, flags)) flags.emplace_back(take())->raised = 1;
  if (flags.empty()) return {};
  static_assert(sizeof(Flag) == 2 * sizeof(void*));
  const FlagRef room = take((flags.size() + 1) / 2);
  auto** list = reinterpret_cast<const Flag**>(room.get());
  std::ranges::transform(flags, list, &FlagRef::get);
  in_use_.insert(in_use_.end(), flags.begin(), flags.end());
  return {list, std::ssize(flags)};
}

}  // namespace troupe::detail
