// What one worker holds of a model: a replica of all of it, or a part.
#pragma once

#include <span>

#include "train/flat_layout.hpp"

namespace troupe::detail {

/// Every parameter and buffer is a view of a few flat tensors.
struct ModelState {
  /// The model writes `live`. A step that counts makes that the one that is `kept`.
  struct Buffers {
    Tensor live, kept;
  };

  /// It starts as zeros.
  ModelState(const Worker& worker, std::shared_ptr<const FlatLayout> layout);

  /// Copies in the values that its layout was made of. `refresh` must follow.
  void initialise(const std::vector<Parameter>& parameters,
                  const std::vector<Parameter>& initial_buffers) const;
  /// What lasts from step to step.
  Tensors persistent() const;
  /// Makes what the model sees follow that: the compute weights, and the live buffers.
  void refresh() const;
  void put_buffers_back() const;
  Tensors master_views() const;
  Future<OptimizerStats> stats() const;

  Worker worker;
  std::shared_ptr<const FlatLayout> layout;
  /// `compute` is `master` itself in f32. The gradient and the moments end with the trained
  /// parameters.
  Tensor master, compute, gradient;
  Tensors moments;
  std::map<DType, Buffers> buffers;
  /// For each chunk of the trained parameters. Undefined if all are treated as usual.
  Tensor weight_decays, rate_factors;

  /// These are scalars.
  Tensor rate, steps, skipped_steps, gradient_norm;
  /// f64 [2]: the loss and the items of the steps that have counted.
  Tensor loss_sums;
  /// It is 1 from a step that has failed on the device until its error is cleared. No update counts
  /// then.
  Tensor latch;

  /// By parameter. A frozen one's gradient has no memory until it is written.
  Tensors weight_views, gradient_views;
  Tensors buffer_views;
};

/// Clears the failures of the steps so far, and lets later ones count. `others` become zeros if
/// they have failed.
ClearedError clear_step_errors(std::span<const ModelState> models, const Tensors& others = {});

}  // namespace troupe::detail
