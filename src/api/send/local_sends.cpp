// Matching sends and receives within a process.
#include "api/send/local_sends.hpp"

#include <fmt/core.h>

#include "core/running_clock.hpp"

namespace troupe::detail {

void LocalSends::put(const std::string& key, const Tensor& tensor) {
  std::unique_lock lock(mutex_);
  const std::size_t most = options_.limits.flight_commands;
  if (!TimeOut(options_.peer_timeout).wait(changed_, lock, [&] {
        return closed_ || tensors_.count(key) < most;
      })) {
    throw Error(ErrorCode::timeout,
                fmt::format("send: none of the {} before it was received within {} s", most,
                            options_.peer_timeout.count()));
  }
  if (closed_) throw Error(ErrorCode::stopped, "send: the runtime has been destroyed");
  tensors_.emplace(key, tensor);
  changed_.notify_all();
}

Tensor LocalSends::take(const std::string& key, int from,
                        const std::function<void(const Tensor&)>& check) {
  std::unique_lock lock(mutex_);
  if (!TimeOut(options_.peer_timeout).wait(changed_, lock, [&] {
        return closed_ || tensors_.contains(key);
      })) {
    throw Error(ErrorCode::timeout, fmt::format("receive: rank {} did not send within {} s", from,
                                                options_.peer_timeout.count()));
  }
  if (closed_) throw Error(ErrorCode::stopped, "receive: the runtime has been destroyed");
  const auto oldest = tensors_.lower_bound(key);
  check(oldest->second);
  changed_.notify_all();
  return std::move(tensors_.extract(oldest).mapped());
}

void LocalSends::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  tensors_.clear();
  changed_.notify_all();
}

}  // namespace troupe::detail
