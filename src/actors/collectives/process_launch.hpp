// How a process's leaders launch what it has agreed on with others.
#pragma once

#include "actors/collectives/failure_relay.hpp"
#include "actors/collectives/joint_launch.hpp"
#include "actors/collectives/local_agreement.hpp"

namespace troupe::detail {

/// If it fails, so does the whole job, since the other processes may have launched.
class ProcessLaunch final : public JointLaunch {
 public:
  /// `collective` is its index in the agreement.
  ProcessLaunch(const Collective& plan, LocalAgreementPtr agreement, int collective, int process);

  LocalAgreement& agreement() const { return *agreement_; }
  bool may_start() const { return agreement_->is_turn_of(collective_); }
  /// Each leader calls this once it has launched or skipped.
  void end(Executor& executor, const Launched& launched);

  VerdictPtr verdict(Executor& executor) const override;

  /// One verdict for all leaders, which fails if their relays bring an error.
  const VerdictPtr& heard(Executor& executor);

 private:
  CommunicatorId id() const override;
  FailurePtr describe_failure(Executor& executor, const Command& command) const override;
  bool is_lost(SharedState& shared) const override { return shared.job().failed(); }
  void on_time_out(SharedState& shared, const std::string& what) override;
  void on_connected(Executor& executor, Connection& connection) override;
  // The job's handler aborts the communicator, once the other processes have heard.
  void on_broken(Executor& /*executor*/) override {}

  LocalAgreementPtr agreement_;
  int collective_;
  std::mutex heard_mutex_;
  VerdictPtr heard_;
};

}  // namespace troupe::detail
