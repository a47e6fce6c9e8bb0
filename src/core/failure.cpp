// Settling verdicts, and reporting failures that nobody saw.
#include "core/failure.hpp"

#include <algorithm>

namespace troupe::detail {

void Failure::report() noexcept {
  try {
    if (!observed_.exchange(true) && sink_) sink_(error_);
  } catch (...) {  // NOLINT(bugprone-empty-catch): there is nowhere left to report to.
  }
}

// Locks go from a command to those upstream of it, never back, so they cannot form a cycle. The
// depth is bounded by the work in flight, since a settled verdict lets go of its upstream.
FailurePtr Verdict::settle() {
  const std::lock_guard lock(mutex_);
  if (open()) {
    FailurePtr failure;
    for (const VerdictPtr& verdict : upstream_) {
      if (!failure) failure = verdict->settle();
    }
    // Bad data upstream explains a bad index here, so only the first cause is reported.
    close(failure || !check_ ? failure : check_());
  }
  return failure_;
}

void Verdict::fail(FailurePtr failure) {
  const std::lock_guard lock(mutex_);
  if (!open()) return;
  if (!check_ && !flags_.empty()) flags_[0]->raised = 1;
  close(std::move(failure));
}

FlagRefs Verdict::flags() {
  const std::lock_guard lock(mutex_);
  return flags_;
}

bool Verdict::collect_flags(std::uint64_t latch, FlagRefs& flags) {
  const std::lock_guard lock(mutex_);
  if (!open()) return !failure_;
  if (std::ranges::count(latches_, latch) != 0) return true;
  latches_.push_back(latch);
  flags.insert(flags.end(), flags_.begin(), flags_.end());
  return std::ranges::all_of(
      upstream_, [&](const VerdictPtr& verdict) { return verdict->collect_flags(latch, flags); });
}

void Verdict::close(FailurePtr failure) {
  failure_ = std::move(failure);
  upstream_.clear();
  check_ = nullptr;
  if (!failure_) flags_.clear();
  closed_.store(true, std::memory_order_release);
}

void Upstream::add(const VerdictPtr& verdict) {
  if (verdict->open()) {
    if (std::ranges::find(open, verdict) == open.end()) open.push_back(verdict);
  } else if (!failure) {
    failure = verdict->failure();
  }
}

void Upstream::add(const Upstream& other) {
  if (!failure) failure = other.failure;
  for (const VerdictPtr& verdict : other.open) add(verdict);
}

bool Upstream::resolve() {
  for (const VerdictPtr& verdict : std::exchange(open, {})) add(verdict);
  return failure || open.empty();
}

bool Upstream::can_fail_only_with(const void* cause) const {
  return std::ranges::all_of(open,
                             [&](const VerdictPtr& each) { return each->only_with() == cause; });
}

VerdictPtr Upstream::verdict(Verdict::Check check, FlagRefs flags) const {
  if (!check && open.size() <= 1) return open.empty() ? nullptr : open.front();
  const void* only_with =
      !check && can_fail_only_with(open[0]->only_with()) ? open[0]->only_with() : nullptr;
  return std::make_shared<Verdict>(open, std::move(check), std::move(flags), only_with);
}

}  // namespace troupe::detail
