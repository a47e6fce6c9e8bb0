// What stands behind `DataParallel`.
#pragma once

#include "train/layered_model.hpp"
#include "train/reducer.hpp"
#include "train/skip_warnings.hpp"
#include "train/step_programs.hpp"

namespace troupe::detail {

class Trainer {
 public:
  using Model = std::variant<DataParallel::Model, LayeredModel>;

  Trainer(Group group, const std::vector<Parameter>& parameters, Model model,
          const DataParallelOptions& options);

  /// With no rate, it only accumulates.
  void run(const Batch& batch, std::optional<double> rate);
  /// Throws if the model is calling its own trainer.
  void refuse_in_pass() const;

  // For a `Replica`. Its model has one part.
  void note_ready(std::size_t member, std::size_t parameter);
  void note_gradient(std::size_t member, std::size_t parameter);
  void check_parameter(std::size_t parameter) const;

  // These are in recovery.cpp.
  ClearedError clear_error();
  NamedArrays state() const;
  void restore(const NamedArrays& state);

  const ModelGrid grid;
  SkipWarnings warnings;

 private:
  void check_batch(const Batch& batch) const;
  void send_step(const Batch& batch, std::optional<double> rate);
  void send_pass(const Batch& batch, bool updates);
  void send_by_hand(std::size_t member, const Tensors& shard);
  void send_update();
  /// Sends the rest of a step's collectives, on gradients that have failed with `cause`.
  void fail_in_other_processes(const std::exception_ptr& cause);
  void note_buffers();
  void undo_writes_to_buffers() const;
  void learn_order();
  void refuse_if_torn(const char* who) const;

  Model model_;
  MicroBatching batching_;
  bool records_;
  /// Whether it refuses to go on with a state that is *torn*, which an update has changed in part.
  bool is_guarded_;
  bool is_torn_ = false;
  Reducer reducer_;
  StepPrograms programs_;
  /// Each live buffer, and what the latest `accumulate` has left in it.
  std::vector<std::pair<Tensor, Tensor>> accumulated_buffers_;

  bool in_pass_ = false;
  /// By parameter, during a hand-written pass.
  std::vector<bool> asked_for_;
};

}  // namespace troupe::detail
