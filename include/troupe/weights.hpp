// What a model that is only a forward pass takes, and what it returns.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/ops/elementwise.hpp>
#include <troupe/worker.hpp>

namespace troupe {

using NamedTensors = std::map<std::string, Tensor>;

/// A model's weights and buffers, by name. A cheap, thread-safe handle.
class Weights {
 public:
  Weights(NamedTensors tensors);

  /// Throws if there is none of that name.
  const Tensor& operator[](std::string_view name) const;
  bool contains(std::string_view name) const;
  /// The same tensors, with this put before every name: `weights.within("layer1.")["bias"]`.
  Weights within(std::string_view prefix) const;
  /// The same, all on one worker. Those that are elsewhere are copied.
  Weights to(const Worker& worker) const;
  /// Each of them, under the name that finds it here. `save_safetensors` takes this.
  NamedTensors all() const;

 private:
  std::shared_ptr<const NamedTensors> tensors_;
  std::string prefix_;
};

/// A further number to follow, such as an accuracy: the sum of `values` over all shards, divided by
/// that of `count`, or by their number.
struct Metric {
  /// One for each item, of any type.
  Metric(Tensor values) : values(std::move(values)) {}
  explicit Metric(Tensor values, Value count)
      : values(std::move(values)), count(std::move(count)) {}

  Tensor values;
  std::optional<Value> count;
};
using Metrics = std::map<std::string, Metric>;
/// The means of the metrics, by name.
using MetricMeans = std::map<std::string, double>;

/// Whether this thread is in `DataParallel::evaluate`, where dropout is off, and batch norm uses
/// its running statistics. It is for whatever else a model should do only in training.
bool is_evaluating();

/// A trainer follows the mean: the sum of `values` over all shards, divided by that of `count`.
struct Losses {
  /// One for each item, such as a sample or a token. If they are those of a `cross_entropy` that
  /// ignores a label, the items are the other labels.
  Losses(Tensor values) : values(std::move(values)) {}
  /// `count` is a number, or a tensor of one element, such as that of the labels that are not
  /// ignored. Then `values` may be a sum already.
  explicit Losses(Tensor values, Value count)
      : values(std::move(values)), count(std::move(count)) {}
  /// The same, with this metric too. There may be 60.
  Losses with(const std::string& name, Metric metric) const;

  Tensor values;
  std::optional<Value> count;
  Metrics metrics{};
};

/// What a layer of a model returns: tensors, or from the last layer, `Losses`.
struct LayerOutputs : Tensors {
  LayerOutputs(Tensors tensors) : Tensors(std::move(tensors)) {}
  LayerOutputs(Losses losses)
      : Tensors{std::move(losses.values)},
        count(std::move(losses.count)),
        metrics(std::move(losses.metrics)) {}

  std::optional<Value> count;
  Metrics metrics{};
};

}  // namespace troupe
