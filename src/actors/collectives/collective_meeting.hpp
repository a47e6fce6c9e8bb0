// What the three protocols for a collective have in common. In each, the members on one GPU lend
// their buffers to its leader.
#pragma once

#include <atomic>
#include <mutex>

#include "actors/collectives/routes.hpp"
#include "actors/commands/meeting.hpp"

namespace troupe::detail {

class CollectiveMeeting : public Meeting {
 protected:
  explicit CollectiveMeeting(CollectivePtr plan) : Meeting(plan->workers), plan_(std::move(plan)) {}

  const Collective& plan() const { return *plan_; }
  const CollectivePtr& shared_plan() const { return plan_; }
  /// This worker's rank in the group.
  int rank_of(const Executor& executor) const;

  /// Puts into the claim whether all members' inputs are good. Every member gets the same answer,
  /// even if a verdict closes meanwhile.
  const Upstream& judge_inputs(Executor& executor, const Command& command);
  /// That answer. It is asked for once.
  virtual Upstream judgement(const Command& /*command*/) { return joint_upstream(); }

  /// Makes the lane wait for the other members on the GPU of `leader`, and returns the operands of
  /// all that are on it.
  std::vector<View> borrow(Executor& executor, Lane lane, int leader);
  /// For a leader: tells the other members on its GPU what became of their buffers.
  void conclude_for_followers(Executor& executor, int rank, const Launched& launched);

 private:
  CollectivePtr plan_;
  std::mutex judge_;
  std::atomic<bool> judged_{false};
  Upstream upstream_;
};

void run_kernels(Device& device, DeviceStream& stream, const std::vector<Route::Kernel>& kernels);

}  // namespace troupe::detail
