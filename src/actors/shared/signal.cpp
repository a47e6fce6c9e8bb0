// Completing a future and waiting for it.
#include "actors/shared/signal.hpp"

#include <algorithm>

namespace troupe::detail {

void Signal::complete(FailurePtr failure) {
  std::vector<CallbackQueue::Callback> waiting;
  {
    const std::lock_guard lock(mutex_);
    if (ready()) return;
    if (!failure_) failure_ = std::move(failure);
    if (--parts_ > 0) return;
    waiting.swap(waiting_);
    ready_.store(true, std::memory_order_release);
  }
  completed_.notify_all();
  for (CallbackQueue::Callback& callback : waiting) callbacks_->post(std::move(callback));
  if (whole_) whole_->complete(failure_);
}

SignalPtr Signal::part_of(SignalPtr whole) {
  auto part = std::make_shared<Signal>(whole->callbacks_, whole->spin_, 1);
  part->whole_ = std::move(whole);
  return part;
}

bool Signal::wait_until(Clock::time_point deadline) {
  refuse_on_worker("wait");
  if (ready()) return true;
  callbacks_->fork_mark.refuse_in_child("wait");
  // There may be more waiting threads than cores, so they make way for those that have work.
  const Clock::time_point spin_until =
      std::min(deadline, Clock::now() + std::max(2 * spin_.when_idle(), spin_.when_waiting()));
  while (!ready() && Clock::now() < spin_until) std::this_thread::yield();
  if (ready()) return true;
  std::unique_lock lock(mutex_);
  return completed_.wait_until(lock, deadline, [&] { return ready(); });
}

void Signal::get() {
  wait_until(never);
  if (failure_) throw Error(failure_->observe());
}

void Signal::then(CallbackQueue::Callback callback) {
  callbacks_->fork_mark.refuse_in_child("then");
  callbacks_->wait_for_room();
  {
    const std::lock_guard lock(mutex_);
    if (!ready()) return waiting_.push_back(std::move(callback));
  }
  callbacks_->post(std::move(callback));
}

}  // namespace troupe::detail
