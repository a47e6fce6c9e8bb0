// A model that is only a forward pass, and how a batch goes through it.
#pragma once

#include "pipeline/order.hpp"
#include "train/layouts/stage_plan.hpp"

namespace troupe::detail {

struct LayeredModel {
  using Last = std::function<Losses(const Weights&, const Tensors&)>;

  /// One layer, which sees all weights.
  explicit LayeredModel(Last forward);
  explicit LayeredModel(std::vector<DataParallel::Layer> given);

  /// One stage's layers. `values` has the weights that it uses, and then its inputs. The last stage
  /// returns the losses, and gives all that came with them to `outcome`.
  Tensors call(const StagePlan::Stage& stage, const Tensors& values, Losses& outcome) const;

  /// By layer.
  std::vector<std::vector<std::string>> seen;
  /// All but the last.
  std::vector<decltype(DataParallel::Layer::forward)> layers;
  Last last;
};

class MicroBatching {
 public:
  /// Throws unless the options are sound.
  explicit MicroBatching(const DataParallelOptions& options);

  /// For shards of at most so many rows. It may have more micro-batches than that.
  const PassOrder& order_for(std::int64_t rows);
  /// What processes compare.
  std::string description() const;

  int pieces;

 private:
  int places_;
  AnySchedule schedule_;
  /// By their micro-batches.
  std::map<int, PassOrder> orders_;
};

}  // namespace troupe::detail
