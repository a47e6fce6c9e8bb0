// A result that a worker has yet to deliver.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>

namespace troupe {

template <class T>
class Future;

namespace detail {

class Signal;

/// `value` is read once the signal has succeeded.
template <class T = void>
Future<T> make_future(std::shared_ptr<Signal> signal, std::shared_ptr<T> value = nullptr) {
  return {std::move(signal), std::move(value)};
}

/// The part of a future that does not depend on its type.
class FutureBase {
 public:
  /// Whether `get` would return or throw at once.
  bool ready() const;
  /// Blocks until it is ready, or for at most `timeout`. Returns `ready()`, and throws no failure.
  bool wait_for(std::chrono::duration<double> timeout) const;

 protected:
  FutureBase() = default;
  explicit FutureBase(std::shared_ptr<Signal> signal) : signal_(std::move(signal)) {}
  void await() const;
  void when_ready(std::function<void()> callback) const;

 private:
  Signal& signal() const;
  std::shared_ptr<Signal> signal_;
};

}  // namespace detail

/// A cheap, thread-safe handle. The future of a worker's or a server's work becomes ready at the
/// latest when its runtime ends. That of your own `Promise` does when the promise is set or
/// destroyed, which may be later. Both stay usable after the runtime.
template <class T>
class Future : public detail::FutureBase {
 public:
  /// An empty future, whose methods throw.
  Future() = default;

  /// Blocks, then returns the value or throws the first failure upstream of it, as often as it is
  /// called. On a worker's thread it throws instead of waiting.
  T get() const& {
    await();
    if constexpr (!std::is_void_v<T>) return *value_;
  }
  /// Moves the value out if no other copy of the future exists.
  T get() && {
    const Future last = std::move(*this);
    last.await();
    if constexpr (!std::is_void_v<T>) {
      // Taking a reference orders this thread after the readers that have dropped theirs.
      const std::shared_ptr<T> value = last.value_;
      if (value.use_count() == 2) return std::move(*value);
      return *value;
    }
  }

  /// Calls `callback` with this future once it is ready. A runtime's callbacks run one at a time,
  /// on a thread of their own, and may send and wait. What they throw is an unobserved error.
  /// It blocks while `Limits::flight_commands` callbacks are waiting to run.
  void then(std::function<void(const Future&)> callback) const {
    when_ready([self = *this, callback = std::move(callback)] { callback(self); });
  }

 private:
  friend Future detail::make_future<T>(std::shared_ptr<detail::Signal>, std::shared_ptr<T>);
  Future(std::shared_ptr<detail::Signal> signal, std::shared_ptr<T> value)
      : FutureBase(std::move(signal)), value_(std::move(value)) {}

  std::shared_ptr<T> value_;
};

}  // namespace troupe
