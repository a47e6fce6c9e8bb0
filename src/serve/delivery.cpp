// How a server's requests end: their outcomes are counted, their promises are fulfilled, and they
// are freed.
#include <utility>

#include "serve/batcher.hpp"

namespace troupe::detail {

Error Batcher::abort_error(const Request& request) const {
  if (request.options.cancel.stop_requested())
    return {ErrorCode::cancelled, options_.name + ": the request was cancelled"};
  return {ErrorCode::timeout,
          options_.name + ": the request's deadline passed before it could start"};
}

void Batcher::deliver(const Requests& requests) {
  const ServerClock::time_point now = ServerClock::now();
  for (const RequestPtr& request : requests) {
    if (!request->answered && !request->error) request->error = abort_error(*request);
  }
  // The requests are counted first, so that a client that has its answer finds it in the
  // statistics.
  std::unique_lock lock = take_lock();
  for (const RequestPtr& request : requests) {
    if (request->has_ended) continue;
    if (const std::optional<Error>& error = request->error) {
      const ErrorCode code = error->code();
      const bool aborted =
          request->is_aborted(now) && (code == ErrorCode::timeout || code == ErrorCode::cancelled);
      ++(!aborted ? stats_.failed : code == ErrorCode::timeout ? stats_.expired : stats_.cancelled);
      continue;
    }
    const double seconds = std::chrono::duration<double>(now - request->submitted).count();
    ++stats_.succeeded;
    stats_.total_seconds += seconds;
    latencies_.add(seconds);
  }
  lock.unlock();
  for (const RequestPtr& request : requests) {
    if (request->has_ended) continue;
    if (const std::optional<Error>& error = request->error) {
      request->promise.set_error(*error);
    } else {
      request->promise.set_value(std::move(request->outputs));
    }
  }
}

void Batcher::retire(Requests& requests) {
  const std::size_t count = requests.size();
  if (count == 0) return;
  requests.clear();
  const std::unique_lock lock = take_lock();
  outstanding_ -= count;
  if (closed_) requests_retired_.notify_all();
}

}  // namespace troupe::detail
