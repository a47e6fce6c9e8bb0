// The one exception type that troupe throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace troupe {

enum class ErrorCode : std::uint8_t {
  invalid_argument,  ///< Thrown at the call. Nothing was sent.
  unavailable,       ///< The back end, GPU or peer link that was asked for does not exist.
  stopped,           ///< The runtime has been destroyed.
  wrong_thread,      ///< A send or a wait from inside a worker, where it could deadlock.
  out_of_memory,     ///< The op failed. The worker stays usable.
  bad_index,         ///< An index or label in a tensor was out of range.
  user_function,     ///< A function given to `launch`, or a callback, threw.
  device,            ///< CUDA, cuBLAS or NCCL reported an error.
  peer,              ///< Another process died, left or went silent.
  timeout,           ///< A deadline passed, or a worker made no progress for too long.
  overloaded,        ///< A server's queue is full.
  cancelled,         ///< The request was withdrawn, or its promise was dropped.
  file,              ///< A file could not be read or written, or is not what it claims to be.
};

/// `what()` starts with the name of the op that went wrong first.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace troupe
