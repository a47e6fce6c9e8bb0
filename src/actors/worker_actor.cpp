// What the worker actor does with each control message.
#include "actors/worker_actor.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include "actors/worker_loop.hpp"

namespace troupe::detail {

WorkerActor::WorkerActor(SharedState& shared, int index) : shared_(shared), index_(index) {}
WorkerActor::~WorkerActor() = default;

caf::behavior WorkerActor::behavior(caf::event_based_actor* self, const caf::actor& supervisor) {
  return {
      [this, self, supervisor](messages::Start) {
        start();
        self->send(supervisor, messages::Ready::value);
      },
      [this, self, supervisor](messages::Wake) { run(self, supervisor); },
      [this, self, supervisor](messages::Tick) {
        tick_pending_ = false;
        run(self, supervisor);
      },
      [this, self](messages::Stop) {
        stop();
        self->quit();
      },
  };
}

void WorkerActor::start() {
  pthread_setname_np(pthread_self(), fmt::format("troupe.w{}", index_).c_str());
  const RoleScope role(Role::worker, &shared_);
  try {
    loop_ = std::make_unique<WorkerLoop>(shared_, index_);
  } catch (...) {
    error_ = std::make_exception_ptr(
        current_error(fmt::format("Runtime: worker {} cannot start", index_), ErrorCode::device));
  }
}

void WorkerActor::run(caf::event_based_actor* self, const caf::actor& supervisor) {
  if (drained_) return;
  const RoleScope role(Role::worker, &shared_);
  const WorkerLoop::Pause pause = loop_ ? loop_->run() : WorkerLoop::Pause{.drained = true};
  if (pause.has_endless_stream) has_endless_stream_ = true;
  // The actor system cannot end while a timer is pending, so the last tick reports instead.
  if (pause.drained && !tick_pending_) {
    drained_ = true;
    self->send(supervisor, messages::Drained::value);
  } else if (pause.timer == Clock::duration::zero()) {
    self->send(self, messages::Wake::value);
  } else if (pause.timer && !std::exchange(tick_pending_, true)) {
    self->delayed_send(self, std::chrono::duration_cast<std::chrono::microseconds>(*pause.timer),
                       messages::Tick::value);
  }
}

void WorkerActor::stop() {
  const RoleScope role(Role::worker, &shared_);
  if (leaks_) std::ignore = loop_.release();
  loop_.reset();
}

}  // namespace troupe::detail
