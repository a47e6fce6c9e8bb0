// The tasks that the API can put in a command. Each comment names the operands that the command
// carries. The other tasks are in requests.hpp, launch.hpp, run.hpp and collectives/collective.hpp.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "actors/shared/task.hpp"
#include "core/streams.hpp"
#include "device/resource.hpp"

namespace troupe::detail {

/// One contiguous output. `owner` keeps `source` alive.
TaskPtr make_upload(const std::byte* source, std::shared_ptr<const void> owner);
/// One contiguous input. `owner`, if any, keeps `destination` alive.
TaskPtr make_download(std::byte* destination, std::shared_ptr<void> owner, SignalPtr signal);

/// No operands. Completes when the work so far on one stream, or on all, has finished, with the
/// first failure among it.
TaskPtr make_fence(std::optional<int> stream, SignalPtr signal);
/// One operand. Calls `function`, if any, with its address once the work on it has finished. Fails
/// if that work has failed.
TaskPtr make_host_access(std::function<void(std::byte*)> function, SignalPtr signal);
/// One operand. Holds up the worker until it is known whether the work on it has failed.
TaskPtr make_verdict_wait();
/// Marks its operands as failed, and allocates none. Only a command that reads them reports that.
TaskPtr make_marking(const Error& error);
/// One operand. Removes its failure marks, and calls `function` with what they said.
TaskPtr make_clear_error(std::function<void(const Error*, bool intact)> function, SignalPtr signal);

/// One operand, whose storage becomes this memory. `keeper` is dropped after the last work on it.
TaskPtr make_wrap(std::byte* data, std::shared_ptr<void> keeper);

/// What `lend` hands to other code: an address, and the events that its stream must wait for.
struct Lending {
  std::byte* data = nullptr;
  std::vector<EventRef> ready;
};
/// One operand. Completes once the work on it has been launched, and is known not to fail.
TaskPtr make_lending(std::shared_ptr<Lending> lending, SignalPtr signal);
/// One operand, on which later work follows the event.
TaskPtr make_reclaim(EventRef event);

/// What stands behind a user's `Event`.
struct EventState {
  int worker = 0;
  SignalPtr passed;
  /// Only the owner's thread touches this.
  EventRef event;
};
/// No operands.
TaskPtr make_record(std::shared_ptr<EventState> state);

// These involve several workers. Send the same command to all of `workers`, in rising order.

/// `runner` executes the command's op. The others lend it their operands.
TaskPtr make_cross_worker_op(std::vector<int> workers, int runner);

/// No operands. Later work on `waiter` follows the work so far on all of `sources`, and `event` if
/// it is set.
TaskPtr make_stream_wait(std::vector<int> workers, StreamId waiter, std::vector<StreamId> sources,
                         std::shared_ptr<EventState> event);
/// No operands. Later work on each of `streams` follows the work so far on all. A worker's
/// collectives' stream may be among them only after one of its others.
TaskPtr make_barrier(std::vector<int> workers, std::vector<StreamId> streams);

}  // namespace troupe::detail
