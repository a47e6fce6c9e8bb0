// Runs callbacks in the order they were posted, and keeps their exceptions from spreading.
#include "actors/shared/callback_queue.hpp"

#include <cstdio>

#include "core/threads.hpp"

namespace troupe::detail {

void CallbackQueue::wait_for_room() {
  if (current_role() != Role::client) return;
  std::unique_lock lock(mutex_);
  room_.wait(lock, [&] { return callbacks_.size() < backlog_limit_; });
}

void CallbackQueue::post(Callback callback) {
  // The parent has the same to report.
  if (fork_mark.in_child()) return;
  {
    const std::lock_guard lock(mutex_);
    if (wake_) {
      callbacks_.push_back(std::move(callback));
      if (callbacks_.size() == 1) wake_();
      return;
    }
  }
  run(callback);
}

void CallbackQueue::report(const Error& error) {
  post([this, error] { handle(error); });
}

void CallbackQueue::attach(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
}

void CallbackQueue::deliver() {
  std::deque<Callback> callbacks;
  {
    const std::lock_guard lock(mutex_);
    callbacks.swap(callbacks_);
  }
  room_.notify_all();
  for (; !callbacks.empty(); callbacks.pop_front()) run(callbacks.front());
}

void CallbackQueue::detach() {
  attach(nullptr);
  deliver();
}

void CallbackQueue::run(const Callback& callback) noexcept {
  try {
    callback();
  } catch (...) {
    handle(current_error("callback", ErrorCode::user_function));
  }
}

void CallbackQueue::handle(const Error& error) const noexcept {
  try {
    if (handler_) return handler_(error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): stderr gets the error instead.
  }
  static_cast<void>(std::fprintf(stderr, "troupe: unobserved error: %s\n", error.what()));
}

}  // namespace troupe::detail
