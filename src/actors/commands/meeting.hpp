// A meeting is a command that several workers carry out together. This is what all have in common.
#pragma once

#include <atomic>
#include <vector>

#include "actors/commands/tasks.hpp"
#include "actors/execution/executor.hpp"

namespace troupe::detail {

/// Each member first *offers* its buffers, with the recorded events that work on them must wait
/// for. The member that runs the work, the *runner*, then publishes an *outcome*: where that work
/// ends, and whether it is good. The others order their own later work after it. A member writes
/// only its own `Member`, once for each of the two steps, and the others read it afterwards.
///
/// Every inbox has these commands in the same order, so the earliest meeting can always finish.
class Meeting : public Task {
 public:
  void abandon(Executor& executor, const FailurePtr& failure) override;

 protected:
  struct Outcome {
    /// If set, nothing ran.
    FailurePtr skipped{};
    RemotePoint end{};
    VerdictPtr verdict{};
    /// The runner failed with its work perhaps begun, so nobody can tell when that ends.
    bool lost = false;
  };
  struct alignas(64) Member {
    std::atomic<bool> offered{false};
    /// By operand. Those of other workers are blank.
    std::vector<View> views;
    std::vector<EventRef> ready;
    Upstream upstream;
    /// For a trace: what wrote the operands that are read, if that has finished.
    std::vector<TracePoint> sources;

    /// Set before it enqueues anything on others' buffers.
    bool began = false;
    std::atomic<bool> concluded{false};
    Outcome outcome;
  };

  explicit Meeting(std::vector<int> workers)
      : workers_(std::move(workers)), members_(workers_.size()) {}

  const std::vector<int>& workers() const { return workers_; }
  /// Among `workers`.
  std::size_t place_of(int worker) const;
  Member& member_of(int worker) { return members_[place_of(worker)]; }
  /// Offers the claimed operands, unless it has already.
  void offer_claim(Executor& executor);
  /// The same for the member that runs the work, whose buffers nobody else uses.
  void offer_as_runner(Executor& executor);
  void offer(Executor& executor);
  bool everyone_offered() const;
  /// The step to return while not everyone has offered. If a missing member is marked as stuck,
  /// nobody will run anything, and this worker skips the command.
  Step await_offers(Executor& executor, const Command& command);
  /// The step to return until `runner` has published its outcome. Throws if it is marked as stuck,
  /// since it may yet use this worker's buffers at any time.
  Step await_outcome(Executor& executor, int runner);
  /// False if all members have offered inputs that are known to be good.
  bool has_doubts() const { return has_doubts_; }
  /// Whether the inputs of all members are good.
  Upstream joint_upstream() const;

  /// Publishes what became of this worker's work as its outcome.
  void conclude(Executor& executor, const Launched& launched);
  /// For a member that has lent its operands: commits what `runner` did with them.
  Step follow(Executor& executor, const Command& command, int runner);

  /// Throws if the outcome is lost, since this worker's buffers can then never be used again.
  const Outcome& outcome_of(int runner);
  void publish(Executor& executor, Outcome outcome);

 private:
  void notify_others(Executor& executor) const;

  std::vector<int> workers_;
  std::vector<Member> members_;
  /// How many have offered. It is set past the number of members to cancel the meeting.
  std::atomic<std::size_t> offers_{0};
  std::atomic<bool> has_doubts_{false};
};

}  // namespace troupe::detail
