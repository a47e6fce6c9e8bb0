// Checking a schedule, and the one order in which its passes are sent.
#pragma once

#include <vector>

#include <troupe/schedule.hpp>

namespace troupe::detail {

/// Here each chunk is a stage of its own, numbered in the model's order. A schedule's own stages
/// are the *places* that those lie on.
struct Pass {
  bool is_forward() const { return kind == PassKind::forward; }
  bool gives_inputs() const { return !is_forward() && kind != PassKind::weight_gradients; }
  bool gives_weights() const { return !is_forward() && kind != PassKind::input_gradients; }

  int stage;
  int micro_batch;
  PassKind kind = PassKind::forward;
  /// As in `ScheduleDrawing::length`.
  double start = 0, end = 0;
};

struct PassOrder {
  /// Throws, and names the pass, if the schedule would skip one or deadlock.
  PassOrder(const char* who, const Schedule& schedule);

  int stages() const { return places * chunks; }

  int places, chunks, micro_batches = 0;
  /// Some backward pass is cut in two.
  bool has_halves = false;
  /// By the time at which they end as planned. So each comes after those that it needs.
  std::vector<Pass> passes;
};

int chunks_in(const AnySchedule& schedule);
/// The numbers matter only if it is not one already.
Schedule schedule_for(const AnySchedule& schedule, int places, int micro_batches);

}  // namespace troupe::detail
