// A collective between GPUs. As it is, all of them belong to this process.
#pragma once

#include "actors/collectives/collective_meeting.hpp"
#include "actors/collectives/joint_launch.hpp"

namespace troupe::detail {

class GpuCollective : public CollectiveMeeting {
 public:
  explicit GpuCollective(const CollectivePtr& plan)
      : GpuCollective(plan, std::make_unique<JointLaunch>(*plan, plan->leaders.size())) {}

  Step advance(Executor& executor, const Command& command) override;
  void abandon(Executor& executor, const FailurePtr& failure) override;

 protected:
  /// One leader, while it launches.
  struct Leader {
    Executor& executor;
    const Command& command;
    DeviceStream& stream;
    /// In the group.
    int rank;
    /// The operands of all members on its GPU.
    std::span<const View> views;
  };

  GpuCollective(CollectivePtr plan, std::unique_ptr<JointLaunch> launch)
      : CollectiveMeeting(std::move(plan)), launch_(std::move(launch)) {}

  JointLaunch& launch() const { return *launch_; }
  /// The route up to its exchanges, which all leaders make together.
  void exchange(const Leader& own, const Route& route);

  virtual void before_offer(Executor& executor, const Command& command, int rank);
  /// False while the leaders must wait, although all members here have offered.
  virtual bool may_launch() const { return true; }
  /// Returns the results' verdict.
  virtual VerdictPtr enqueue(const Leader& own, Route& route);
  virtual void on_led(Executor& /*executor*/, const Launched& /*launched*/) {}

 private:
  Launched lead(Executor& executor, const Command& command, Lane lane, int rank);

  std::unique_ptr<JointLaunch> launch_;
};

}  // namespace troupe::detail
