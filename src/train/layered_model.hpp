// A model that is only a forward pass, and how a batch goes through it.
#pragma once

#include "train/layouts/stage_plan.hpp"

namespace troupe::detail {

struct LayeredModel {
  using Last = std::function<Losses(const Weights&, const Tensors&)>;

  /// One layer, which sees all weights.
  explicit LayeredModel(Last forward);
  explicit LayeredModel(std::vector<DataParallel::Layer> given);

  /// One stage's layers. `values` has the weights that it uses, and then its inputs. The last stage
  /// returns the losses, and sets their `count` if the model gives one.
  Tensors call(const StagePlan::Stage& stage, const Tensors& values,
               std::optional<Value>& count) const;

  /// By layer.
  std::vector<std::vector<std::string>> seen;
  /// All but the last.
  std::vector<decltype(DataParallel::Layer::forward)> layers;
  Last last;
};

struct MicroBatching {
  /// Throws unless the options are sound.
  explicit MicroBatching(const DataParallelOptions& options);

  int pieces;
  PipelineSchedule schedule;
};

}  // namespace troupe::detail
