// Sees all that a thread sends while it differentiates.
#pragma once

#include <span>

#include "api/send/state.hpp"

namespace troupe::detail {

class Call;
struct Use;

/// Each call comes before the command is sent or recorded, and may throw to refuse it.
class Observer {
 public:
  Observer() = default;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() = default;

  virtual void note_made(const Tensor& tensor) = 0;
  virtual void note_op(const Call& call, const Op& op, std::span<const Use> uses,
                       Index index_limit) = 0;
  /// Any other command.
  virtual void note_task(const char* name, std::span<const Use> uses) = 0;
  /// This thread has raised the storage's version.
  virtual void note_version(const Storage& storage) = 0;
};

inline void observe_task(const char* name, std::span<const Use> uses) {
  if (Observer* observer = thread_choices().observer) observer->note_task(name, uses);
}

/// For every write that is sent.
inline void count_write(const Storage& storage) {
  if (storage.watchers.load(std::memory_order_relaxed) == 0) return;
  ++storage.version;
  if (Observer* observer = thread_choices().observer) observer->note_version(storage);
}

/// While it lives, this thread's ops are not traced.
class TracingPause {
 public:
  TracingPause() : was_tracing_(std::exchange(thread_choices().is_tracing, false)) {}
  TracingPause(const TracingPause&) = delete;
  TracingPause& operator=(const TracingPause&) = delete;
  ~TracingPause() { thread_choices().is_tracing = was_tracing_; }

 private:
  bool was_tracing_;
};

}  // namespace troupe::detail
