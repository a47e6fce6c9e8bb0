// The loop of a slot's thread: wait for a batch, run it, deliver it, and perhaps linger.
#include <algorithm>
#include <functional>
#include <utility>

#include "api/internal.hpp"
#include "serve/batcher.hpp"

namespace troupe::detail {

void Batcher::run_batches(BatchThread& thread) {
  Requests batch;
  // Freeing a request holds up its client's next allocation. Delivered requests are therefore kept
  // until this thread has nothing urgent to do, such as while the next batch is on the device.
  Requests delivered;
  const auto retire_delivered = [&] { retire(delivered); };
  while (wait_for_batch(thread)) {
    batch.swap(thread.batch);
    const std::int64_t rows = thread.rows;
    const ServerClock::time_point start = ServerClock::now();
    bool on_device = true;
    std::optional<ServerClock::time_point> linger_end;
    const auto on_device_done = [&] {
      if (!std::exchange(on_device, false)) return;
      linger_end = finish_batch({thread.placement, batch.size(), rows,
                                 thread.slot.output_bytes(rows, std::ssize(batch)), start});
    };
    const auto live = std::ranges::partition(
        batch, [start](const RequestPtr& request) { return request->is_aborted(start); });
    if (!live.empty())
      thread.slot.run_batch(live, std::ref(retire_delivered), std::ref(on_device_done));
    // The slot has not made this call if the batch failed, or if all its requests were aborted.
    on_device_done();
    deliver(batch);
    // A spinning worker would hold this thread up in every batch. The two wake each other, so Linux
    // leaves them together for as long as clients keep the other cores busy.
    leave_workers_cores(replicas_[thread.placement.replica].group.workers()[0]);
    retire_delivered();
    delivered.swap(batch);
    if (linger_end) {
      thread.slot.prefetch_inputs(rows);
      linger(thread.placement.replica, *linger_end);
      if (!thread.has_batch) retire_delivered();
    } else {
      retire_delivered();
      const std::unique_lock lock = take_lock();
      update_and_dispatch([&] { policy_.release_slot(thread.placement); });
    }
  }
}

bool Batcher::wait_for_batch(BatchThread& thread) {
  for (const auto end = ServerClock::now() + std::chrono::microseconds(200);
       spins_ && !thread.has_batch && ServerClock::now() < end;)
    std::this_thread::yield();
  if (!thread.has_batch) {
    std::unique_lock lock(mutex_);
    thread.wake.wait(lock, [&] { return thread.has_batch || shutting_down_; });
  }
  return thread.has_batch.exchange(false);
}

std::optional<ServerClock::time_point> Batcher::finish_batch(
    const BatchPolicy::FinishedBatch& batch) {
  const auto now = [] { return ServerClock::now(); };
  std::optional<ServerClock::time_point> linger_end;
  const std::unique_lock lock = take_lock();
  update_and_dispatch([&] {
    note_finished(*threads_[batch.placement.slot]);
    linger_end = policy_.finish_batch(batch, queue_state(), now);
  });
  return linger_end;
}

void Batcher::linger(int replica, ServerClock::time_point end) {
  while (policy_.is_lingering(replica) && ServerClock::now() < end) std::this_thread::yield();
  if (!policy_.is_lingering(replica)) return;
  const std::unique_lock lock = take_lock();
  update_and_dispatch([&] { policy_.linger_timed_out(replica, end, stats_.accepted); });
}

}  // namespace troupe::detail
