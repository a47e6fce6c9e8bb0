// Decides when a worker dispatches, polls, spins and sleeps.
#include "actors/worker_loop.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

namespace troupe::detail {
namespace {

using namespace std::chrono_literals;

constexpr int commands_between_polls = 16;
// A busy worker returns to its actor this often, so that other messages are handled.
constexpr Clock::duration time_slice = 50ms;
constexpr Clock::duration busy_poll_period = 20us;
// The same, while nothing waits for the device.
constexpr Clock::duration unawaited_poll_period = 500us;

}  // namespace

WorkerLoop::WorkerLoop(SharedState& shared, int worker)
    : shared_(shared),
      worker_(worker),
      inbox_(shared.inbox(worker)),
      health_(shared.health(worker)),
      gate_user_(shared.gate(), worker, [this](bool waits) { health_.set_waiting(waits); }),
      window_(inbox_),
      resources_(shared, worker,
                 [this] { window_.collect_drops([this](BufferId id) { resources_.drop(id); }); }),
      executor_(resources_),
      fuser_(executor_, window_) {}

WorkerLoop::Pause WorkerLoop::run() {
  inbox_.wake_up();
  const Clock::time_point start = Clock::now();
  while (true) {
    const bool progress = work(false);
    now_ = Clock::now();
    if (progress) {
      inbox_.stay_awake();
      last_progress_ = now_;
      if (now_ - start > time_slice) return {.timer = Clock::duration::zero()};
      continue;
    }
    const bool waiting = awaits_device() || !wants_commands();
    const Clock::duration waited = now_ - last_progress_;
    if (holding_ ||
        waited < (waiting ? shared_.spin().when_waiting() : shared_.spin().when_idle())) {
      health_.note_core();
      shared_.spin().pause();
      continue;
    }

    if (inbox_.announce_sleep() || !inbox_.fall_asleep(wants_commands())) continue;
    closing_ = wants_commands() && inbox_.exhausted();
    if (closing_ && resources_.idle()) return finish();
    const bool only_watching = !awaits_device();
    if (only_watching && (!is_watched() || resources_.timeline().idle())) return {};
    if (work(true)) {
      inbox_.wake_up();
      last_progress_ = now_ = Clock::now();
      continue;
    }
    // Nobody waits for this work, so only the watchdog looks at it.
    if (only_watching) return resources_.timeline().idle() ? Pause{} : Pause{.timer = 2ms};
    // Polling ever more rarely adds a bounded share to a long wait, at little cost.
    const int share = shared_.spin().cores_to_spare ? 128 : 16;
    return {.timer = std::clamp<Clock::duration>(waited / share, 20us, 2ms)};
  }
}

bool WorkerLoop::awaits_device() const {
  return closing_ || step_ == Step::needs_device || resources_.awaits_device();
}

// Asking the driver about an event takes a lock that launches need too, also those of other workers
// on this GPU. So a worker that has commands to launch, or waits for a peer's, asks only now and
// then.
bool WorkerLoop::should_poll(bool has_dispatched) const {
  if (!has_dispatched && step_ != Step::needs_peer) return awaits_device();
  if (awaits_device()) return now_ - last_poll_ >= busy_poll_period;
  return has_dispatched && now_ - last_poll_ >= unawaited_poll_period;
}

bool WorkerLoop::work(bool about_to_sleep) {
  health_.heartbeat();

  bool progress = true;
  try {
    if (about_to_sleep) resources_.watch_all();
    progress = dispatch();
    if (about_to_sleep || should_poll(progress)) {
      last_poll_ = now_;
      progress = resources_.poll() || progress;
    }
    check_health(about_to_sleep);
  } catch (...) {
    resources_.fail(current_error(fmt::format("worker {} failed", worker_), ErrorCode::device));
  }
  health_.heartbeat();

  return progress;
}

void WorkerLoop::check_health(bool about_to_sleep) {
  if (health_.asked()) health_.answer(status());
  if (resources_.fatal()) return;
  throw_if_given_up();
  Timeline& timeline = resources_.timeline();
  if (health_.take_probe_request()) {
    resources_.completions().after(timeline.advance(timeline.lane_of(0)),
                                   [](const FailurePtr& /*fatal*/) {});
    resources_.connections().abort_failed();
  }
  if (!about_to_sleep && ++rounds_ % 1024 != 0) return;
  timeline.watch_collectives();
  resources_.connections().check_errors(shared_.job());
  if (!is_watched()) return;
  const WorkerHealth::Seconds limit = health_.stream_limit();
  if (const std::optional<Lane> lane = timeline.stalled_for(limit, watchdog_clock_.now(limit))) {
    throw Error(ErrorCode::timeout, fmt::format("no progress for {} s, with {}", limit.count(),
                                                timeline.describe(*lane)));
  }
}

std::string WorkerLoop::status() {
  std::string text = "has no command";
  if (!wants_commands() && window_[0].name != nullptr) {
    text = fmt::format("{} {}",
                       step_ == Step::needs_peer     ? "waits for another worker or process in"
                       : step_ == Step::needs_device ? "waits for its device before"
                                                     : "is about to start",
                       window_[0].name);
  }
  if (!resources_.fatal()) resources_.watch_all();
  for (const Point tail : resources_.timeline().tails())
    text += "; unfinished: " + resources_.timeline().describe(tail.lane);
  return fmt::format("{}; {} bytes in use", text, resources_.buffers().in_use());
}

WorkerLoop::Pause WorkerLoop::finish() {
  if (resources_.fatal() && !std::exchange(finished_, true)) {
    const std::chrono::duration<double> limit = shared_.options().watchdog;
    if (!resources_.await_streams(limit.count() > 0 ? after(limit + 1s) : never))
      return {.drained = true, .has_endless_stream = true};
  }
  return {.drained = true};
}

bool WorkerLoop::dispatch() {
  int done = 0;
  while (done < commands_between_polls && window_.reaches(0) && (step_ = advance()) == Step::done)
    ++done;
  return done != 0;
}

void WorkerLoop::throw_if_given_up() {
  if (!resources_.fatal()) health_.throw_if_failed();
}

Step WorkerLoop::advance() {
  throw_if_given_up();
  Command& command = window_[0];
  resources_.drop(command.drops);
  if (!executing_) {
    const Fuser::Result result = fuser_.advance();
    holding_ = result == Fuser::Result::holding;
    if (result == Fuser::Result::launched) return Step::done;
    if (result == Fuser::Result::needs_device) resources_.watch_all();
    if (result != Fuser::Result::declined) return Step::needs_device;
  }
  executing_ = true;
  const Step step = command.name != nullptr ? executor_.execute(command) : Step::done;
  if (step == Step::done) {
    executing_ = false;
    window_.pop();
  }
  return step;
}

}  // namespace troupe::detail
