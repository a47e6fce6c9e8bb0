// The order of a pipeline's passes, as data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace troupe {

enum class PassKind : std::uint8_t {
  forward,
  backward,
  /// A backward pass in two halves: what the stage before is waiting for, and the rest.
  input_gradients,
  weight_gradients,
};

struct StagePass {
  PassKind kind = PassKind::forward;
  int micro_batch = 0;
  /// A stage may have several *chunks* of the layers. A micro-batch goes through chunk 0 of every
  /// stage, then through chunk 1 of every stage, and so on.
  int chunk = 0;

  bool operator==(const StagePass&) const = default;
};

/// For each stage, its passes in turn. It is refused if it would skip one, or deadlock.
using Schedule = std::vector<std::vector<StagePass>>;

/// All forward passes, and then all backward passes.
Schedule gpipe_schedule(int stages, int micro_batches);
/// Backward passes start as soon as they can, so stage i of s holds at most s - i micro-batches.
Schedule one_forward_one_backward_schedule(int stages, int micro_batches);
/// The same on shorter pieces of the model, so the pipeline fills sooner.
Schedule interleaved_schedule(int stages, int micro_batches, int chunks = 2);
/// Later stages put off the weights' gradients until they would be idle. None holds more than s
/// micro-batches.
Schedule zero_bubble_schedule(int stages, int micro_batches);

/// These stand for those of one chunk, with whatever stages and micro-batches there are.
enum class PipelineSchedule : std::uint8_t { gpipe, one_forward_one_backward, zero_bubble };
using AnySchedule = std::variant<PipelineSchedule, Schedule>;

struct ScheduleDrawing {
  /// A line for each stage, and the figures below.
  std::string text;
  /// From the first pass to the end of the last. Seconds, or as planned, a stage's forward passes.
  double length = 0;
  /// The share of that in which a stage waits, on average.
  double idle_share = 0;
  /// By stage, the most micro-batches whose activations it holds at a time.
  std::vector<double> peak_micro_batches{};
  /// By stage, on its first worker. Empty as planned.
  std::vector<std::size_t> peak_bytes{};
};

/// As planned: the stages are equal, copies take no time, and each half of a backward pass takes as
/// long as a forward pass. `DataParallel::draw_schedule` measures.
ScheduleDrawing draw_schedule(const Schedule& schedule);

}  // namespace troupe
