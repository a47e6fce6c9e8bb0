// A busy replica is given its next batches early, so that their copies overlap its work. Such a
// batch has not started while an earlier one runs, so its requests can still expire or be
// cancelled.
#include "serve/batcher.hpp"

namespace troupe::detail {

void Batcher::note_batches_ahead(BatchThread& thread) {
  for (const auto& other : threads_) {
    if (other->is_running && other->placement.replica == thread.placement.replica)
      thread.ahead.push_back(other->placement.slot);
  }
  if (thread.ahead.empty()) return;
  ++waiting_slots_;
  for (const RequestPtr& request : thread.batch) {
    if (request->is_abortable()) thread.waiting.push_back(request.get());
  }
}

void Batcher::note_finished(BatchThread& finished) {
  finished.is_running = false;
  for (std::size_t slot = 0; slot < threads_.size() && waiting_slots_ != 0; ++slot) {
    BatchThread& thread = *threads_[slot];
    if (thread.ahead.empty()) continue;
    std::erase_if(thread.ahead, [&](int other) {
      return &thread == &finished || other == finished.placement.slot;
    });
    if (!thread.ahead.empty()) continue;
    thread.waiting.clear();
    --waiting_slots_;
  }
}

std::vector<std::pair<Promise<HostArrays>, Error>> Batcher::end_aborted_in_slots(
    ServerClock::time_point now) {
  std::vector<std::pair<Promise<HostArrays>, Error>> ended;
  for (const auto& thread : threads_) {
    std::erase_if(thread->waiting, [&](Request* request) {
      if (!request->is_aborted(now)) return false;
      request->has_ended = true;
      const Error& error =
          ended.emplace_back(std::move(request->promise), abort_error(*request)).second;
      ++(error.code() == ErrorCode::timeout ? stats_.expired : stats_.cancelled);
      return true;
    });
  }
  return ended;
}

}  // namespace troupe::detail
