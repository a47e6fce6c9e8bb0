// The untyped part of a promise.
#include <troupe/promise.hpp>

#include "api/send/state.hpp"

namespace troupe::detail {

PromiseBase::PromiseBase(const Worker& worker)
    : signal_(Handles::of(worker)->shared.make_signal()) {
  Handles::of(worker)->fork_mark.refuse_in_child("Promise");
}

PromiseBase& PromiseBase::operator=(PromiseBase&& other) noexcept {
  PromiseBase taken(std::move(other));
  std::swap(signal_, taken.signal_);
  return *this;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if the host is out of memory.
PromiseBase::~PromiseBase() {
  if (signal_) set_error({ErrorCode::cancelled, "Promise: it was dropped before it was set"});
}

const SignalPtr& PromiseBase::open_signal() const {
  if (!signal_) throw Error(ErrorCode::invalid_argument, "Promise: it has been set or moved from");
  return signal_;
}

void PromiseBase::succeed() { std::exchange(signal_, nullptr)->complete(nullptr); }

void PromiseBase::set_error(const Error& error) {
  open_signal();
  std::exchange(signal_, nullptr)->complete(std::make_shared<Failure>(error, nullptr));
}

}  // namespace troupe::detail
