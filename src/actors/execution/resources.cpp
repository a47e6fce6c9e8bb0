// Opening a worker's device, dropping its storages, and ending well or badly.
#include "actors/execution/resources.hpp"

#include "actors/shared/worker_failure.hpp"
#include "device/pinned.hpp"
#include "device/platform.hpp"

namespace troupe::detail {
namespace {

// A short watchdog must see each op end, or it would take a run of short ops for one long one.
bool needs_event_after_every_op(const Options& options) {
  return options.watchdog.count() > 0 && options.watchdog < std::chrono::minutes(1);
}

}  // namespace

WorkerResources::WorkerResources(SharedState& shared, int worker,
                                 std::function<void()> collect_drops)
    : shared_(shared),
      device_(shared.platform().open(worker, shared.options())),
      timeline_(*device_, worker, needs_event_after_every_op(shared.options())),
      buffers_(*device_, timeline_, shared.options()),
      memory_(shared, worker, buffers_, timeline_, std::move(collect_drops)),
      completions_(timeline_),
      flags_(shared, *device_, timeline_),
      tracer_(shared.trace(), *device_, timeline_, completions_) {
  timeline_.lane_of(0);
}

WorkerResources::~WorkerResources() {
  // A failed worker could not wait for its work, which may still be using what is freed next.
  const SynchronizingCall frees_memory;
  connections_.abort_all();
  device_->end_stalls();
  for (DeviceStream* stream : timeline_.streams()) stream->drain();
  device_->supervise(nullptr, nullptr);
  // The user may hold the address of a pinned tensor for as long as its handle lives.
  for (std::byte* data : buffers_.release_pinned())
    shared_.keep_alive({data, shared_.backend() == Backend::cuda ? free_cuda_pinned : std::free});
  while (!user_states_.empty()) user_states_.pop_back();
}

void* WorkerResources::user_state(std::type_index type,
                                  const std::function<std::shared_ptr<void>()>& make) {
  for (const auto& [known, state] : user_states_) {
    if (known == type) return state.get();
  }
  std::shared_ptr<void> state = make();
  return user_states_.emplace_back(type, std::move(state)).second.get();
}

void WorkerResources::drop(BufferId id) {
  if (fatal_) return;
  if (std::optional<Buffer> foreign = buffers_.drop(id)) {
    std::vector<Point> users;
    foreign->accesses.conflicts({0, foreign->block.bytes}, true, users);
    completions_.after_all(
        users, [this, block = foreign->block, keeper = foreign->keeper](const FailurePtr& fatal) {
          // A failed worker cannot tell when the work ends, so it keeps the memory to the last.
          fatal ? static_cast<void>(user_states_.emplace_back(typeid(void), keeper))
                : device_->note_foreign(block, false);
        });
  }
  if (!programs_.contains(id)) return;
  completions_.after_all(timeline_.tails(), [this, id](const FailurePtr& fatal) {
    if (!fatal) programs_.erase(id);
  });
}

bool WorkerResources::poll() {
  if (fatal_) return false;
  const bool news = timeline_.poll();
  if (news) buffers_.evict();
  return completions_.run_due() || news;
}

void WorkerResources::watch_all() {
  if (!fatal_) timeline_.watch_all();
}

void WorkerResources::fail(const Error& cause) {
  const bool is_first = !fatal_;
  if (is_first) fatal_ = fail_worker(shared_, device_->owner().worker, cause);
  connections_.fail_all(fatal_, cause, shared_.job());
  if (is_first) request_probes(shared_);
  completions_.abort(fatal_);
  connections_.abort_failed();
}

bool WorkerResources::await_streams(Clock::time_point deadline) {
  device_->end_stalls();
  connections_.abort_all();
  try {
    // The failure may have come after some work was enqueued, but before it was counted.
    for (Lane lane = 0; lane < timeline_.finished_ticks().size(); ++lane) {
      if (timeline_.is_own(lane)) timeline_.advance(lane);
    }
    timeline_.watch_all();
    for (; !timeline_.idle() && Clock::now() < deadline; timeline_.poll())
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    if (!timeline_.idle()) fatal_->report();
    return timeline_.idle();
  } catch (const Error&) {
    // A device that is lost has stopped its work, but an injected fault has not.
    for (DeviceStream* stream : timeline_.streams()) stream->drain();
    return true;
  }
}

}  // namespace troupe::detail
