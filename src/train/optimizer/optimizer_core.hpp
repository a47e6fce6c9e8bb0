// The one optimiser. An `Optimizer` is this with a backward pass, and a trainer owns one too.
#pragma once

#include <chrono>
#include <mutex>
#include <thread>

#include <troupe/files.hpp>

#include "api/programs/held_call.hpp"
#include "train/checkpoints/restoration.hpp"
#include "train/checkpoints/state_reader.hpp"
#include "train/optimizer/buffers.hpp"
#include "train/optimizer/step_monitor.hpp"
#include "train/optimizer/weight_use.hpp"

namespace troupe::detail {

/// What lets threads share an optimiser, and lets one save it while another trains.
struct Turns {
  void note_step() {
    stepping_thread = std::this_thread::get_id();
    last_step = std::chrono::steady_clock::now();
  }

  /// Each call that reads or changes the state holds it, and it guards the rest.
  std::recursive_mutex mutex{};
  std::thread::id stepping_thread{};
  std::chrono::steady_clock::time_point last_step{};
};

/// Every process makes the same calls, and the caller has the turn.
class OptimizerCore {
 public:
  /// The parts must outlive it. `everyone` has all of their workers, and `watchers` some of each
  /// process's. With `spans_processes`, a process may lack some of the parts.
  OptimizerCore(std::span<const ModelPart> parts, Group everyone, Group watchers,
                bool spans_processes = false);

  /// Calls `send`, which calls `update`. If a rule throws there, nothing of that is sent.
  void send_whole(const std::function<void()>& send);
  /// Updates the states at their `rate`, unless the step must not count. `gradients` and `used` go
  /// by state, and are as for an `Update`. Gradients are divided by their items, if that is not 0.
  void update(Tensors gradients, const Tensors& used, std::int64_t header_size);
  /// In its place, takes part in the other processes' update, with gradients that have failed.
  void fail_update(std::int64_t header_size) const;

  Future<OptimizerStats> stats() const;
  /// Copies in the compute type, by part and name, on the worker of the part's first copy if any.
  std::vector<NamedTensors> averages() const;

  // These are in checkpoints/recovery.cpp.
  void refuse_if_torn(const char* who) const;
  /// `others` are gradients that have been put aside.
  ClearedError clear_error(const Tensors& others = {});
  StateReader state(const CheckpointOptions& options = {});
  /// The weights, buffers and rules' state of `outline` need only their types and shapes. It calls
  /// `drop_gradients` once it has found that they fit.
  void restore(const NamedArrays& outline, const ArraySource& source,
               const std::function<void()>& drop_gradients);

  const std::span<const ModelPart> parts;
  const Settings& settings;
  const Group everyone;
  /// Those of this process, by replica, and then by part.
  const ModelStates states;
  const std::shared_ptr<StepMonitor> monitor;
  Turns turns;
  ReplicatedBuffers buffers{parts};
  WeightUse use{parts};
  /// A state is *torn* if an update or a restore has changed it in part.
  bool is_torn = false;

 private:
  /// Some worker lacks a part of the gradient, or cannot know that the others' rule has not thrown.
  bool decides_together() const;

  /// As for a `StateReader`.
  std::optional<Group> spanning_;
  Recordings updates_{{.name = "update"}};
};

/// The way into the private parts that checkpoints need.
struct Checkpoints {
  struct Subject {
    OptimizerCore& core;
    /// The caller holds the mutex, for as long as it reads.
    std::function<StateReader(const CheckpointOptions&)> state;
    std::function<void(const NamedArrays& outline, const ArraySource& source)> restore;
  };
  static Subject of(const DataParallel& trainer);
  static Subject of(const Optimizer& optimizer);
};

}  // namespace troupe::detail
