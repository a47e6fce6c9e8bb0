// The steps that turn one worker's commands into device work, one command at a time.
#pragma once

#include <string>

#include "actors/execution/resources.hpp"
#include "actors/shared/task.hpp"

namespace troupe::detail {

/// The current command's operands, allocated and ready to use.
struct Claim {
  std::vector<Operand> operands;
  /// Null for another worker's operand.
  std::vector<Buffer*> buffers;
  /// Blank for another worker's operand, and for all if the command is to be skipped.
  std::vector<View> views;
  /// The earlier work that it conflicts with.
  std::vector<Point> after;
  /// Whether the data that it reads is good.
  Upstream upstream;
};

/// What became of a command's device work.
struct Launched {
  /// If set, an input had failed, and nothing was enqueued.
  FailurePtr skipped{};
  Point end{};
  /// Null if its results are known to be good.
  VerdictPtr verdict{};
};

/// Every command takes the same steps. It *claims* its operands. If an input has failed, it is
/// *skipped*. Otherwise it *enqueues* its work behind the work that conflicts with it, and
/// *commits*, so that later commands are ordered after it. `launch` takes all of these steps. The
/// single steps are for tasks that do something in between.
///
/// `work` is always a function that enqueues on the `DeviceStream` that it is given, and returns
/// its results' verdict. If it throws, those results fail.
class Executor {
 public:
  explicit Executor(WorkerResources& resources) : resources_(resources) {}

  /// Call it with the same command until it is done.
  Step execute(const Command& command);

  int worker() const { return resources_.device().owner().worker; }
  WorkerResources& resources() const { return resources_; }
  SharedState& shared() const { return resources_.shared(); }
  Timeline& timeline() const { return resources_.timeline(); }

  template <class Work>
  Step launch(const Command& command, const Work& work) {
    const Lane lane = timeline().lane_of(command.stream);
    if (!claim(command, lane)) return Step::needs_device;
    launch_claimed(command, lane, work);
    return Step::done;
  }
  /// The steps after the claim.
  template <class Work>
  Launched launch_claimed(const Command& command, Lane lane, const Work& work) {
    if (claim_.upstream.failure) return skip(command, claim_.upstream.failure);
    Launched launched = enqueue(command, lane, work);
    commit(command, launched.end, launched.verdict);
    return launched;
  }
  /// The `work` of a command's built-in op.
  VerdictPtr run_op(const Command& command, DeviceStream& stream);

  /// Whether `lane` may take more work under the runtime's `Limits`.
  bool has_room(Lane lane) const;
  /// Allocates this worker's operands, and finds their hazards and marks. False if that must wait
  /// for the device. Once it has succeeded, it does nothing for the rest of the command.
  /// `despite_failure` is for a command that needs its operands even if an input has failed.
  bool claim(const Command& command, Lane lane, bool despite_failure = false);
  Claim& claimed() { return claim_; }
  /// Marks the outputs as failed, and leaves their data alone.
  Launched skip(const Command& command, const FailurePtr& failure);
  template <class Work>
  Launched enqueue(const Command& command, Lane lane, const Work& work);
  /// Notes that work which ends at `end` has used the claimed operands.
  void commit(const Command& command, Point end, const VerdictPtr& verdict);
  /// The same with a verdict for each operand.
  void commit_each(const Command& command, Point end, std::span<const VerdictPtr> verdicts);
  /// Releases the claim. `execute` does this itself.
  void end_command();

  /// That of the command that it is executing.
  bool is_private() const { return is_private_; }
  Position position(const Command& command) const {
    return {sequence_, command.stream, command.is_private};
  }
  /// The exception being handled, as a failure of "name on worker N". `otherwise` is the code for
  /// an exception that is not an `Error`.
  FailurePtr current_failure(const Command& command, ErrorCode otherwise) const;

 private:
  void commit_operand(std::size_t index, Point end, const VerdictPtr& verdict);
  /// Keeps the flags that the command uses until its work has finished. Its verdict is not
  /// enough: if it fails part-way that is dropped, while its first kernels still use them.
  void keep_flags_until(Point end);
  /// Sees to it that a failure reaches `synchronize`, now or when the work has finished.
  void track(const Command& command, Point end, const VerdictPtr& verdict);

  WorkerResources& resources_;
  Claim claim_;
  bool has_claim_ = false, is_private_ = false;

  /// An allocation failed, and is tried again once all work has finished.
  bool awaits_memory_ = false;
  std::uint64_t sequence_ = 0;
};

template <class Work>
Launched Executor::enqueue(const Command& command, Lane lane, const Work& work) {
  Tracer& tracer = resources_.tracer();
  for (const Point hazard : claim_.after) timeline().order(lane, hazard);
  const EventRef start = tracer.begin_op(lane);
  resources_.device().set_label(command.name);
  Launched launched;
  bool failed = false;
  try {
    const Tracer::Range range(tracer, command.name, claim_.operands);
    launched.verdict = work(timeline().stream(lane));
  } catch (...) {
    launched.verdict =
        std::make_shared<Verdict>(current_failure(command, ErrorCode::user_function));
    failed = true;
  }
  if (start) tracer.end_op(lane, start, command.name, claim_.operands);
  launched.end = timeline().advance(lane, command.name);
  keep_flags_until(launched.end);
  // If the device itself is lost, this throws, and the worker fails now.
  if (failed) timeline().watch(launched.end);
  return launched;
}

}  // namespace troupe::detail
