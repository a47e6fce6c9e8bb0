// The queue through which users' callbacks reach a thread of their own, away from the workers.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

#include "core/failure.hpp"
#include "core/threads.hpp"

namespace troupe::detail {

class CallbackQueue {
 public:
  using Callback = std::function<void()>;

  CallbackQueue(std::function<void(const Error&)> handler, std::size_t backlog_limit)
      : handler_(std::move(handler)), backlog_limit_(backlog_limit) {}

  /// For all that shares this queue: a runtime, its handles and its futures.
  const ForkMark fork_mark;

  /// Blocks a client while too many callbacks are waiting. The runtime's own threads never wait.
  void wait_for_room();

  /// Runs `callback` on the callback thread, or here and now if the runtime has stopped.
  void post(Callback callback);
  /// Posts a call of the handler for unobserved errors.
  void report(const Error& error);

  /// `wake` must make the callback thread call `deliver`.
  void attach(std::function<void()> wake);
  void deliver();
  /// Delivers what is left.
  void detach();

 private:
  void run(const Callback& callback) noexcept;
  void handle(const Error& error) const noexcept;

  std::function<void(const Error&)> handler_;
  std::size_t backlog_limit_;
  std::mutex mutex_;
  std::condition_variable room_;
  std::deque<Callback> callbacks_;
  std::function<void()> wake_;
};

/// For a `Failure`: reports it through `callbacks` if nobody has seen it.
inline Failure::Sink unobserved_sink(std::shared_ptr<CallbackQueue> callbacks) {
  return [callbacks = std::move(callbacks)](const Error& error) { callbacks->report(error); };
}

}  // namespace troupe::detail
