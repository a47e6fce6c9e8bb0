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
#include "train/optimizer/buffers.hpp"
#include "train/layered_model.hpp"
#include "train/model_calls.hpp"
#include "train/layouts/reducer.hpp"
#include "train/optimizer/step_monitor.hpp"
#include "train/turns.hpp"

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
  void check_parameter(std::size_t parameter) const;

  // These are in recovery.cpp.
  ClearedError clear_error();
  StateReader state();
  void restore(const NamedArrays& outline, const ArraySource& source);

  const ModelGrid grid;
  const std::shared_ptr<StepMonitor> monitor = StepMonitor::make(grid.states, grid.heads());
  Recordings recordings{{.name = "step"}};
  Turns turns;

 private:
  /// What a hand-written model has done in the call that it is in.
  struct HandWrittenCall {
    const ModelCalls* calls = nullptr;
    std::size_t number = 0;
    /// By parameter.
    std::vector<bool> asked_for{};
    bool has_count = false;
    /// A program leaves out a gradient's fill where the model overwrites that. Op by op, one fill
    /// does all.
    bool fills_each = false;
  };

  void check_batch(const Batch& batch) const;
  void send_step(const Batch& batch, std::optional<double> rate);
  /// False if the first call of the model has vouched for the whole step. `joined_rows` is empty
  /// without `whole_batch`.
  bool send_passes(const Batch& batch, const std::vector<std::int64_t>& joined_rows,
                   const ModelCalls& calls);
  void send_by_hand(std::size_t member, const Tensors& shard);
  /// The buffers, and which weights were used. It returns the latter for each of the grid's states.
  Tensors share_among_replicas() const;
  void send_update();
  /// Calls `send`, which sends an update op by op.
  void sealed(const std::function<void()>& send) const;
  /// Sends the rest of a step's collectives, on gradients that have failed with `cause`.
  void fail_in_other_processes(const std::exception_ptr& cause);
  void end_step();
  void refuse_if_torn(const char* who) const;

  Model model_;
  MicroBatching batching_;
  bool records_, joins_batch_;
  /// A state is *torn* if an update has changed it in part.
  bool is_torn_ = false;
  Reducer reducer_;
  ReplicatedBuffers buffers_{grid.parts};
  WeightUse use_{grid.parts};
  /// By member, in this step's passes so far.
  std::vector<std::int64_t> rows_;
  ModelWatch watch_;
  BatchRooms rooms_;

  /// How far the call has come.
  enum class Phase : std::uint8_t { checks, passes, update };
  Phase phase_ = Phase::checks;
  bool in_pass_ = false;
  HandWrittenCall by_hand_;
};

}  // namespace troupe::detail
