// The other end of a future, for results that your own code delivers.
#pragma once

#include <troupe/future.hpp>
#include <troupe/worker.hpp>

namespace troupe {

namespace detail {

/// The part of a promise that does not depend on its type.
class PromiseBase {
 public:
  PromiseBase(PromiseBase&&) noexcept = default;
  PromiseBase& operator=(PromiseBase&& other) noexcept;
  /// If it has not been kept, its future fails with `ErrorCode::cancelled`.
  ~PromiseBase();

  /// The error is not reported if nobody looks at the future.
  void set_error(const Error& error);

 protected:
  explicit PromiseBase(const Worker& worker);
  /// Throws if it has been kept or moved from.
  const std::shared_ptr<Signal>& open_signal() const;
  void succeed();

 private:
  std::shared_ptr<Signal> signal_;
};

}  // namespace detail

/// Take its future first, and then set it once. T must have a default constructor, or be void.
template <class T>
class Promise : public detail::PromiseBase {
 public:
  /// The future's callbacks run with those of this worker's runtime.
  explicit Promise(const Worker& worker) : PromiseBase(worker) {}

  Future<T> future() const { return detail::make_future(open_signal(), value_); }

  void set_value(T value) {
    open_signal();
    *std::exchange(value_, nullptr) = std::move(value);
    succeed();
  }

 private:
  std::shared_ptr<T> value_ = std::make_shared<T>();
};

template <>
class Promise<void> : public detail::PromiseBase {
 public:
  explicit Promise(const Worker& worker) : PromiseBase(worker) {}

  Future<void> future() const { return detail::make_future(open_signal()); }

  void set_value() {
    open_signal();
    succeed();
  }
};

}  // namespace troupe
