// The steps that all meetings share, and the simplest: an op on another worker's tensors.
#include "actors/commands/meeting.hpp"

#include <algorithm>

#include "actors/shared/worker_failure.hpp"
#include "actors/shared/worker_health.hpp"

namespace troupe::detail {

std::size_t Meeting::place_of(int worker) const {
  return std::ranges::lower_bound(workers_, worker) - workers_.begin();
}

void Meeting::offer_claim(Executor& executor) {
  Member& member = member_of(executor.worker());
  if (member.offered) return;
  const Claim& claim = executor.claimed();
  member.views = claim.views;
  for (View& view : member.views) view.lent = true;
  member.upstream = claim.upstream;
  for (std::size_t i = 0; executor.shared().trace() != nullptr && i < claim.operands.size(); ++i) {
    const Point written = claim.buffers[i] != nullptr ? claim.buffers[i]->last_write : Point{};
    if (claim.operands[i].access == Access::read && written.tick != 0 &&
        executor.timeline().finished(written) && executor.timeline().is_own(written.lane))
      member.sources.push_back({executor.worker(), written.lane, written.tick});
  }
  for (const Point hazard : claim.after) {
    if (EventRef event = executor.timeline().watch(hazard))
      member.ready.push_back(std::move(event));
  }
  offer(executor);
}

void Meeting::offer_as_runner(Executor& executor) {
  Member& member = member_of(executor.worker());
  if (member.offered) return;
  member.upstream = executor.claimed().upstream;
  offer(executor);
}

void Meeting::offer(Executor& executor) {
  Member& member = member_of(executor.worker());
  if (member.upstream.failure || !member.upstream.open.empty()) has_doubts_ = true;
  member.offered = true;
  // Once a member has failed, the count may never be complete.
  const auto has_failed = [&](int worker) { return executor.shared().health(worker).failed(); };
  if (++offers_ == members_.size() || std::ranges::any_of(workers_, has_failed))
    notify_others(executor);
}

bool Meeting::everyone_offered() const { return offers_ == members_.size(); }

Step Meeting::await_offers(Executor& executor, const Command& command) {
  for (const int worker : workers_) {
    const FailurePtr failure = stuck_failure(executor.shared(), worker);
    if (!failure) continue;
    // The stuck thread may come back and offer at any moment. The count decides for all members
    // alike whether that was in time.
    std::size_t offers = offers_;
    while (offers < members_.size() &&
           !offers_.compare_exchange_weak(offers, members_.size() + 1)) {
    }
    if (offers == members_.size()) break;
    executor.skip(command, failure);
    return Step::done;
  }
  return Step::needs_peer;
}

Step Meeting::await_outcome(Executor& executor, int runner) {
  const FailurePtr failure = stuck_failure(executor.shared(), runner);
  if (failure && !member_of(runner).concluded) throw Error(failure->peek());
  return Step::needs_peer;
}

Upstream Meeting::joint_upstream() const {
  Upstream upstream;
  if (!has_doubts_) return upstream;
  for (const Member& member : members_) upstream.add(member.upstream);
  return upstream;
}

void Meeting::publish(Executor& executor, Outcome outcome) {
  Member& member = member_of(executor.worker());
  member.outcome = std::move(outcome);
  member.concluded = true;
  notify_others(executor);
}

void Meeting::conclude(Executor& executor, const Launched& launched) {
  if (launched.skipped) return publish(executor, {.skipped = launched.skipped});
  publish(executor,
          {.end = executor.timeline().remote_point(launched.end), .verdict = launched.verdict});
}

const Meeting::Outcome& Meeting::outcome_of(int runner) {
  const Outcome& outcome = member_of(runner).outcome;
  if (outcome.lost) throw Error(outcome.skipped->peek());
  return outcome;
}

Step Meeting::follow(Executor& executor, const Command& command, int runner) {
  const Member& member = member_of(runner);
  if (!member.concluded)
    return everyone_offered() ? await_outcome(executor, runner) : await_offers(executor, command);
  const Outcome& outcome = outcome_of(runner);
  if (outcome.skipped) {
    executor.skip(command, outcome.skipped);
  } else {
    executor.commit(command, executor.timeline().adopt(outcome.end), outcome.verdict);
  }
  return Step::done;
}

void Meeting::abandon(Executor& executor, const FailurePtr& failure) {
  Member& member = member_of(executor.worker());
  // This comes first, or a lender could see a stuck runner that has every offer and no outcome.
  if (!member.concluded) publish(executor, {.skipped = failure, .lost = member.began});
  if (member.offered) return;
  member.ready.clear();
  member.upstream.failure = failure;
  offer(executor);
}

void Meeting::notify_others(Executor& executor) const {
  for (const int worker : workers_) {
    if (worker != executor.worker()) executor.shared().inbox(worker).notify();
  }
}

namespace {

class CrossWorkerOp final : public Meeting {
 public:
  CrossWorkerOp(std::vector<int> workers, int runner)
      : Meeting(std::move(workers)), runner_(runner) {}

  Step advance(Executor& executor, const Command& command) override {
    const Lane lane = executor.timeline().lane_of(command.stream);
    if (!executor.claim(command, lane)) return Step::needs_device;
    if (executor.worker() != runner_) {
      offer_claim(executor);

      return follow(executor, command, runner_);
    }
    Claim& claim = executor.claimed();
    offer_as_runner(executor);
    if (!everyone_offered()) return await_offers(executor, command);

    claim.upstream = joint_upstream();
    if (!claim.upstream.failure) borrow_operands(executor, lane);
    conclude(executor, executor.launch_claimed(command, lane, [&](DeviceStream& stream) {
      return executor.run_op(command, stream);
    }));
    return Step::done;
  }

 private:
  void borrow_operands(Executor& executor, Lane lane) {
    Claim& claim = executor.claimed();
    for (std::size_t i = 0; i < claim.operands.size(); ++i) {
      const int owner = claim.operands[i].buffer.worker;
      if (owner != runner_) claim.views[i] = member_of(owner).views[i];
    }
    for (const int lender : workers()) {
      for (const EventRef& event : member_of(lender).ready) executor.timeline().order(lane, event);
      for (const TracePoint& source : member_of(lender).sources)
        executor.resources().tracer().add_source(lane, source);
    }
    member_of(runner_).began = true;
  }

  int runner_;
};

}  // namespace

TaskPtr make_cross_worker_op(std::vector<int> workers, int runner) {
  return std::make_shared<CrossWorkerOp>(std::move(workers), runner);
}

}  // namespace troupe::detail
