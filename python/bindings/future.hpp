// Futures of every type are one class in Python.
#pragma once

#include "bindings.hpp"

namespace troupe::python {

/// With the GIL. It heeds Ctrl-C.
template <class T>
T await(const Future<T>& future) {
  if (!future.ready()) poll([&](Seconds moment) { return future.wait_for(moment); });
  return future.get();
}

/// With the GIL. Calls `send` without it, and awaits the future that this gives.
template <class Send>
auto send_and_await(const Send& send) {
  return await([&] {
    const Unlocked while_sending;
    return send();
  }());
}

class AnyFuture {
 public:
  virtual ~AnyFuture() = default;
  virtual const detail::FutureBase& state() const = 0;
  virtual nb::object get() const = 0;
  virtual void then(std::function<void()> callback) const = 0;
};

template <class T>
class FutureOf : public AnyFuture {
 public:
  explicit FutureOf(Future<T> future) : future_(std::move(future)) {}

  const detail::FutureBase& state() const override { return future_; }
  nb::object get() const override {
    if constexpr (std::is_void_v<T>) {
      await(future_);
      return nb::none();
    } else {
      return nb::cast(await(future_));
    }
  }
  void then(std::function<void()> callback) const override {
    future_.then([callback = std::move(callback)](const Future<T>& /*same*/) { callback(); });
  }

 private:
  Future<T> future_;
};

}  // namespace troupe::python

template <class T>
struct nanobind::detail::type_caster<troupe::Future<T>> : troupe_caster<troupe::Future<T>> {
  // NOLINTNEXTLINE(readability-identifier-naming): nanobind has chosen it.
  static constexpr auto Name =
      const_name("Future[") +
      make_caster<std::conditional_t<std::is_void_v<T>, void_type, T>>::Name + const_name("]");
  static object dump(const troupe::Future<T>& future) {
    return cast(std::shared_ptr<troupe::python::AnyFuture>(
        std::make_shared<troupe::python::FutureOf<T>>(future)));
  }
};
