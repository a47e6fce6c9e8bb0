// A collective between the GPUs of several processes, outside graphs.
#pragma once

#include "actors/collectives/between_gpus.hpp"
#include "actors/collectives/process_launch.hpp"

namespace troupe::detail {

/// It adds two things to a collective between GPUs. The processes agree that all launch or all
/// skip. And a failure that is not known by then goes with the data, through a `FailureRelay`.
class ProcessCollective final : public GpuCollective {
 public:
  /// `collective` is its index in the agreement, and `process` is this one.
  ProcessCollective(const CollectivePtr& plan, const LocalAgreementPtr& agreement, int collective,
                    int process)
      : GpuCollective(plan,
                      std::make_unique<ProcessLaunch>(*plan, agreement, collective, process)) {}

  Step advance(Executor& executor, const Command& command) override;
  void abandon(Executor& executor, const FailurePtr& failure) override;

 private:
  ProcessLaunch& own_launch() const { return static_cast<ProcessLaunch&>(launch()); }
  LocalAgreement& agreement() const { return own_launch().agreement(); }

  void before_offer(Executor& executor, const Command& command, int rank) override;
  bool may_launch() const override { return own_launch().may_start(); }
  Upstream judgement(const Command& command) override { return {agreement().refusal(command), {}}; }
  VerdictPtr enqueue(const Leader& own, Route& route) override;
  VerdictPtr enqueue_with_relay(const Leader& own, Route& route);
  void on_led(Executor& executor, const Launched& launched) override {
    own_launch().end(executor, launched);
  }
};

/// What each worker of a run's agreement does before its first piece, with all that it uses in the
/// run as its operands. So it has allocated them when it reports, and knows which have failed.
TaskPtr make_run_report(LocalAgreementPtr agreement);

}  // namespace troupe::detail
