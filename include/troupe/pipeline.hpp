// A model cut into stages, which work on different micro-batches at the same time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <troupe/collectives.hpp>
#include <troupe/schedule.hpp>

namespace troupe {

/// What one stage knows of one micro-batch, from its forward pass to its backward pass.
struct MicroBatch {
  /// In `train`, its position in that call. In `submit`, the number of calls before.
  std::int64_t index = 0;
  /// What the stage before has returned, now on this stage's first worker. If they were there
  /// already, these are not copies.
  Tensors inputs{};
  /// For the last stage, in `train`.
  Tensors targets{};
  /// Whatever the forward pass wants to keep.
  Tensors saved{};
};

struct Stage {
  /// A worker or a group, of this process. Tensors arrive on its first worker, and the functions
  /// may spread the work over the others.
  Group place;
  /// Returns one or more tensors. It is called on the caller's thread, and only sends ops.
  std::function<Tensors(MicroBatch&)> forward;
  /// Gets what the next stage's has returned, or nothing in the last stage. Returns the gradients
  /// of its inputs, and adds those of its weights to tensors of its own. Only `train` needs it.
  std::function<Tensors(MicroBatch&, const Tensors& gradients)> backward{};
};

struct PipelineOptions {
  /// In `submit`, how many micro-batches may wait in front of each stage.
  int queue_capacity = 2;
};

struct PipelineReport {
  /// On the device, from the start of the first micro-batch to the end of the last.
  double seconds = 0;
  /// By stage, on its first worker.
  std::vector<double> busy_seconds{};
  /// The share of the time in which the stages were not busy.
  double bubble = 0;
};

/// Any thread may call it. Copies between stages run on side stream 0, beside the stages' work.
///
/// If a stage throws, that micro-batch goes no further, and its future throws that message.
class Pipeline {
 public:
  explicit Pipeline(std::vector<Stage> stages, const PipelineOptions& options = {});
  Pipeline(Pipeline&& other) noexcept;
  Pipeline& operator=(Pipeline&& other) noexcept;
  ~Pipeline();

  /// Sends one micro-batch through the forward passes. It blocks while the first queue is full. The
  /// future gives the last stage's outputs, once they are computed.
  Future<Tensors> submit(const Tensors& inputs);

  /// Sends the forward and backward passes of all the micro-batches, and returns a future for each,
  /// as `submit` does. `targets` has one entry for each, or none. The update may be sent at once.
  /// Each chunk of a schedule is a `Stage` here, whose `backward` does both halves in the first's
  /// place.
  std::vector<Future<Tensors>> train(
      const std::vector<Tensors>& inputs, const std::vector<Tensors>& targets,
      const AnySchedule& schedule = PipelineSchedule::one_forward_one_backward);

  /// Blocks until the work so far has finished. It covers what was sent since the last call.
  PipelineReport take_report();

 private:
  class State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace troupe
