// A model's weights, their gradients, and their update.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/update_rules.hpp>
#include <troupe/weights.hpp>
#include <troupe/worker.hpp>

namespace troupe {

namespace detail {
struct Checkpoints;
}

/// A tensor, or for a `DataParallel`, also values in host memory. It then is an undefined tensor.
class InitialValues : public Tensor {
 public:
  InitialValues() = default;
  InitialValues(Tensor tensor) : Tensor(std::move(tensor)) {}
  InitialValues(HostArray array) : array_(std::make_shared<const HostArray>(std::move(array))) {}

  /// Null for a tensor.
  const HostArray* on_host() const { return array_.get(); }

 private:
  std::shared_ptr<const HostArray> array_;
};

struct Parameter {
  std::string name;
  /// Of any floating type, on any worker, or for a `DataParallel`, on any group. The values of rank
  /// 0's process count. To tie weights, list the tensor once, and use that name for each.
  InitialValues initial;
};

/// Options for some of the parameters. Each parameter takes those of the first group that names it.
/// It is an error if that leaves a frozen group in doubt: if the first group also names others.
struct ParameterGroup {
  /// `*` stands for any text, as in "*.bias". Each must match a parameter.
  std::vector<std::string> names{};
  /// By default, that of their rule.
  std::optional<double> weight_decay{};
  /// Multiplies the rate of each step.
  double rate_factor = 1;
  /// They never change, and have no state. Their gradients are ignored, and need not be written.
  /// Those in bf16 have no master weights if that is the compute type too.
  bool frozen = false;
  /// By default, that of the other parameters.
  std::optional<OptimizerRule> optimizer{};
};

struct OptimizerOptions {
  OptimizerRule optimizer{};
  /// f32 or bf16: the type of the weights that the model sees. The master weights stay f32.
  DType compute = DType::f32;
  /// Scales the gradient down to this Euclidean norm, if it is longer.
  std::optional<double> clip_norm{};
  std::vector<ParameterGroup> groups{};
  /// Tensors of any type that are saved with the weights, but not trained, such as running means.
  /// The model may write them. A step that does not count puts them back.
  std::vector<Parameter> buffers{};
  /// Keeps a moving average of the weights, of which each step leaves this share, such as 0.999.
  std::optional<double> average_decay{};
};

struct OptimizerStats {
  /// Those that have counted.
  std::int64_t steps = 0;
  /// Those that were skipped because their gradient, its square or a buffer was not finite.
  std::int64_t skipped_steps = 0;
  /// Of the latest of either kind, before clipping.
  double gradient_norm = 0;
};

/// Each parameter and buffer stays on the worker of its initial value. Calls from several threads
/// take turns.
///
/// A step counts, or it changes nothing, and the device decides which. One whose gradient is not
/// finite is skipped, with a warning on stderr. After one whose gradient has failed, as with a bad
/// label, none counts until `clear_error`. `step` throws once the host knows of that, and after 100
/// skipped steps in a row. Its gradient is then dropped.
///
/// A step leaves a weight alone if no `backward` has reached it, unless you have asked for its
/// `gradient` and have written a gradient since the last step.
class Optimizer {
 public:
  explicit Optimizer(const std::vector<Parameter>& parameters,
                     const OptimizerOptions& options = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  /// In the compute type. With bf16 it is read-only, as `weights` are.
  const Tensor& weight(std::string_view name) const;
  /// Takes values from any worker.
  void set_weight(std::string_view name, const Tensor& values);
  /// In f32, and zeros at first and after each step. Write the gradient there, or add to it.
  const Tensor& gradient(std::string_view name) const;
  const Tensor& buffer(std::string_view name) const;
  /// The master weights, in the parameters' order. They are views, which later steps change.
  Tensors weights() const;
  /// All that `weight` and `buffer` give.
  Weights named_weights() const;
  /// The same, with a copy of each weight's moving average in its place. See `average_decay`.
  Weights averaged_weights() const;

  /// Calls `forward`, and adds the gradients of the sum of what it returns to those here. Returns
  /// that sum. If a rule throws midway, the gradients fail, until `clear_error`.
  Tensor backward(const std::function<Tensor(const Weights&)>& forward);

  /// It can be recorded. `rate` is a number, or an f32 scalar, which may be a program's parameter.
  void step(const Value& rate);
  /// It throws if a step has failed.
  Future<OptimizerStats> stats() const;
  /// After a failed step, drops the gradients and lets training go on. See `Tensor::clear_error`.
  ClearedError clear_error();

  /// The weights, buffers and rules' state, the counts of steps, and its workers' generators. It
  /// blocks, and throws while a gradient awaits its step.
  NamedArrays state() const;
  /// Takes what `state` gave, here or in a `DataParallel`, on any workers. If that does not fit, it
  /// throws and changes nothing. If it was saved with other options, it warns.
  void restore(const NamedArrays& state);

 private:
  friend struct detail::Checkpoints;
  struct State;
  State& own() const;

  std::unique_ptr<State> state_;
};

}  // namespace troupe
