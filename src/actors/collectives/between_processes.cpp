// Reporting before a launch, and relaying the failures that come later.
#include "actors/collectives/between_processes.hpp"

namespace troupe::detail {
namespace {

class RunReport final : public Task {
 public:
  explicit RunReport(LocalAgreementPtr agreement) : agreement_(std::move(agreement)) {}

  Step advance(Executor& executor, const Command& command) override {
    if (!executor.claim(command, executor.timeline().lane_of(command.stream)))
      return Step::needs_device;
    // Any op before any of the collectives may still fail.
    agreement_->report(executor, command, {.has_open_verdicts = true});
    return Step::done;
  }
  void abandon(Executor& executor, const FailurePtr& failure) override {
    agreement_->report_failure(executor, failure);
  }

 private:
  LocalAgreementPtr agreement_;
};

}  // namespace

TaskPtr make_run_report(LocalAgreementPtr agreement) {
  return std::make_shared<RunReport>(std::move(agreement));
}

Step ProcessCollective::advance(Executor& executor, const Command& command) {
  // After a run's agreement, the others launch whatever has failed here since.
  if (!executor.claim(command, executor.timeline().lane_of(collective_stream),
                      /*despite_failure=*/agreement().is_for_run()))
    return Step::needs_device;
  return GpuCollective::advance(executor, command);
}

void ProcessCollective::before_offer(Executor& executor, const Command& command, int /*rank*/) {
  if (!agreement().is_for_run()) agreement().report(executor, command);
}

VerdictPtr ProcessCollective::enqueue(const Leader& own, Route& route) {
  if (agreement().outcome().has_open_verdicts && !route.exchanges.empty())
    return enqueue_with_relay(own, route);
  exchange(own, route);
  if (FailurePtr failure = launch().failure()) return std::make_shared<Verdict>(std::move(failure));
  run_kernels(own.executor.resources().device(), own.stream, route.after);
  // The inputs' open verdicts are left out: if one of them fails, so does this.
  return launch().verdict(own.executor);
}

VerdictPtr ProcessCollective::enqueue_with_relay(const Leader& own, Route& route) {
  Upstream inputs;
  std::vector<View> outputs;
  for (const Collective::Member& member : plan().members) {
    if (member.leader != own.rank) continue;
    inputs.add(member_of(member.address.worker).upstream);
    if (member.out >= 0 && plan().keeps_outputs) outputs.push_back(own.views[member.out]);
  }
  VerdictPtr heard;
  const auto relay = [&] {
    return FailureRelay(own.executor, plan().members[own.rank].leader_rank, heard);
  };
  bool keeps_outputs = false;
  launch().attempt(own.executor, own.command, [&] {
    heard = own_launch().heard(own.executor);
    relay().note(own.stream, std::move(inputs));
    keeps_outputs = relay().add_to(route, own.stream, outputs) && plan().keeps_outputs;
  });
  exchange(own, route);
  launch().attempt(own.executor, own.command, [&] {
    run_kernels(own.executor.resources().device(), own.stream, route.after);
    relay().finish(own.stream);
  });
  if (FailurePtr failure = launch().failure()) return std::make_shared<Verdict>(std::move(failure));
  const VerdictPtr with_job = launch().verdict(own.executor);
  return keeps_outputs ? std::make_shared<Verdict>(Verdict::Undoing{heard, with_job})
                       : Upstream{nullptr, {with_job, heard}}.verdict();
}

void ProcessCollective::abandon(Executor& executor, const FailurePtr& failure) {
  const int rank = rank_of(executor);
  // Its leader can go on with what a member has offered.
  if (plan().members[rank].leader == rank || !member_of(executor.worker()).offered)
    agreement().report_failure(executor, failure);
  GpuCollective::abandon(executor, failure);
}

}  // namespace troupe::detail
