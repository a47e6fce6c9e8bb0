// What stands behind `DataParallel`. One call of `run` does this, on the caller's thread:
//
//   monitor   throws an earlier step's failure, or waits if the device is far behind
//   buffers   what the user has written goes to all replicas
//   passes    the ops are held back, and the model is called for the first replica
//               the same ops as in a recorded step: that program runs, and that is all
//               otherwise: the other passes follow, with each bucket's all-reduce as it gets ready
//   update    the buffers are merged, and the device decides whether the step counts
//   run       the held ops are compiled and run, or sent op by op
#pragma once

#include "train/batch_rooms.hpp"
#include "train/layered_model.hpp"
#include "train/layouts/placed_batch.hpp"
#include "train/model_calls.hpp"
#include "train/optimizer/optimizer_core.hpp"

namespace troupe::detail {

class Trainer {
 public:
  using Model = std::variant<DataParallel::Model, LayeredModel>;

  Trainer(Group group, const std::vector<Parameter>& parameters, Model model,
          const DataParallelOptions& options);

  /// Waits for other threads' calls. It throws if the model is calling its own trainer.
  std::unique_lock<std::recursive_mutex> take_turn();

  // The caller of all the rest has the turn.

  /// With no rate, it only accumulates.
  void run(const Batch& batch, std::optional<double> rate);

  // For a `Replica`. Its model has one part.
  void note_ready(std::size_t member, std::size_t parameter);
  void note_gradient(std::size_t member, std::size_t parameter);
  void set_count(std::size_t member, const Value& items);
  void add_metric(std::size_t member, const std::string& name, const Metric& metric);
  void check_parameter(std::size_t parameter) const;

  // These are in evaluation.cpp. `next` gives nothing after the last batch.
  Future<MetricMeans> evaluate(const std::function<std::optional<Batch>()>& next);
  ScheduleDrawing draw_schedule(const Batch& batch);

  const std::set<ProductChoice>& products() const { return watch_.products; }

  ClearedError clear_error();
  StateReader state(const CheckpointOptions& options);
  void restore(const NamedArrays& outline, const ArraySource& source);

  const ModelGrid grid;
  OptimizerCore optimizer{grid.parts, grid.everyone,
                          grid.spans_processes ? grid.everyone : grid.heads(),
                          grid.spans_processes};
  Recordings recordings{{.name = "step"}};
  MetricNames metrics;

 private:
  /// What a hand-written model has done in the call that it is in.
  struct HandWrittenCall {
    const ModelCalls* calls = nullptr;
    std::size_t number = 0;
    RowCounts rows{};
    /// By parameter.
    std::vector<bool> asked_for{};
    bool has_count = false;
    /// A program leaves out a gradient's fill where the model overwrites that. Op by op, one fill
    /// does all.
    bool fills_each = false;
  };

  /// What lasts from one evaluation to the next.
  struct Evaluations {
    Recordings recordings{{.name = "evaluate"}};
    BatchRooms rooms{};
    MetricNames metrics{};
    /// For each worker, the f64 sum of its headers.
    Tensors sums{};
  };

  /// By member, the gradient that has its header.
  Tensors headers() const;
  /// Alike in every process, even before they have agreed on the metrics. It does not shrink then,
  /// so the first step's program still serves.
  std::int64_t header_size() const;
  void send_step(const Batch& batch, std::optional<double> rate, Lockstep* lockstep);
  /// False if the first call of the model has vouched for the whole step. `joined_rows` is empty
  /// without `whole_batch`.
  bool send_passes(const PlacedBatch& batch, const std::vector<std::int64_t>& joined_rows,
                   const ModelCalls& calls);
  /// Those of a model that is only a forward pass.
  bool send_model(const PlacedBatch& batch, const std::vector<std::int64_t>& joined_rows,
                  const ModelCalls& calls);
  void send_by_hand(std::size_t member, const Tensors& shard);
  /// The buffers, and which weights were used. It returns the latter for each of the grid's states.
  Tensors share_among_replicas() const;
  void send_update();
  /// Calls `send`, which sends an update op by op.
  void sealed(const std::function<void()>& send) const;
  /// Sends the rest of a step's collectives, on gradients that have failed with `cause`.
  void fail_in_other_processes(const std::exception_ptr& cause);
  /// While an exception from `send_step` is being handled.
  void let_others_know(bool steps, Lockstep* lockstep);
  void end_step();
  /// Calls `send` outside any step, with each process's exception thrown in all. Afterwards the
  /// buffers and the generators are as they were.
  void send_aside(const char* who, ModelWatch& watch, const std::function<void(Lockstep*)>& send);
  void evaluate_batch(const Batch& batch, ModelWatch& watch, Lockstep* lockstep);

  Model model_;
  MicroBatching batching_;
  bool records_, joins_batch_;
  Reducer reducer_;
  /// By replica, in this step's passes so far.
  std::vector<std::int64_t> rows_;
  ModelWatch watch_;
  BatchRooms rooms_;
  Evaluations evaluations_;

  /// How far the call has come.
  enum class Phase : std::uint8_t { checks, passes, update };
  Phase phase_ = Phase::checks;
  bool in_pass_ = false;
  HandWrittenCall by_hand_;
};

}  // namespace troupe::detail
