// Starts a thread, and says so in troupe's way if the system has none left.
#pragma once

#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include <troupe/core/error.hpp>

namespace troupe::detail {

/// `name` is that of the call which needs it.
template <class Thread = std::jthread, class Function>
Thread start_thread(const std::string& name, Function function) {
  try {
    return Thread(std::move(function));
  } catch (const std::system_error& error) {
    throw Error(ErrorCode::unavailable,
                name + ": cannot start a thread (" + error.what() +
                    "); use fewer, or raise the limit on threads or on memory");
  }
}

}  // namespace troupe::detail
