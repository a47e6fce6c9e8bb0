// One worker's copy of a model: every parameter is a view of a few flat buffers.
#pragma once

#include "train/flat_layout.hpp"

namespace troupe::detail {

struct ModelState {
  ModelState(const Worker& worker, const FlatLayout& layout, const DataParallelOptions& options);

  /// The buffers that last from step to step, by name.
  std::vector<std::pair<std::string, Tensor>> persistent() const;

  Worker worker;
  /// `compute` is `master` itself in f32.
  Tensor master, compute, gradient;
  /// It is 1 from a step that has failed on the device until `clear_error`. No update counts then.
  Tensor latch;
  /// The velocity, or AdamW's two.
  Tensors moments;
  /// Undefined until it is needed.
  Tensor accumulated;
  Tensors weight_views, gradient_views;
  /// For `step_scalars`.
  Tensors scalars;
};

}  // namespace troupe::detail
