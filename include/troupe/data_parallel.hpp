// Training one model on many workers: as replicas that share out each batch, and in stages.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <troupe/loader.hpp>
#include <troupe/ops/float8.hpp>
#include <troupe/optimizer.hpp>
#include <troupe/pipeline.hpp>
#include <troupe/program.hpp>

namespace troupe {

namespace detail {
class Trainer;
struct Checkpoints;
}  // namespace detail

struct DataParallelOptions {
  OptimizerRule optimizer{};
  /// f32 or bf16: the type of the weights that the model sees. The master weights stay f32.
  DType compute = DType::f32;
  /// Scales the mean gradient down to this Euclidean norm, if it is longer.
  std::optional<double> clip_norm{};
  /// Gradients are reduced in buckets of at least this size, each of adjacent parameters.
  std::size_t bucket_bytes = std::size_t{8} << 20;
  /// Runs a step as a recorded program whenever the model sends the same ops as in an earlier one.
  bool record = true;
  /// These three are as in `OptimizerOptions`. After each step, each buffer has the mean of what
  /// the replicas wrote, weighted by their rows.
  std::vector<ParameterGroup> groups{};
  std::vector<Parameter> buffers{};
  std::optional<double> average_decay{};

  // The layout. It changes neither the checkpoints nor, beyond rounding, the results.

  /// Cuts a model of layers into this many stages, each on a worker of its own. Adjacent ranks make
  /// up a replica. Its stages may be in several processes.
  int stages = 1;
  /// How many layers each stage has, or each chunk in the model's order. By default they are
  /// shared out evenly.
  std::vector<int> stage_layers{};
  /// Makes each stage a group of so many adjacent ranks. The model then sees tensors on that group:
  /// the batch and the weights are replicated, but for those that `distribute` names.
  int tensor_workers = 1;
  /// A name or a pattern, and how such parameters and buffers are split. The first match counts.
  std::vector<std::pair<std::string, Split>> distribute{};
  /// Each shard's rows pass through the model in this many pieces. By default those of a
  /// `Schedule`, or else one, or with several stages, four for each. Not for a hand-written
  /// backward pass.
  std::optional<int> micro_batches{};
  AnySchedule schedule = PipelineSchedule::one_forward_one_backward;
  /// Each replica keeps and updates only its own share of the master weights and the rules' state.
  bool shard_optimizer = false;
  /// The same for the compute weights and the gradients too. A replica gathers each weight just for
  /// its uses. Not for a hand-written backward pass.
  bool shard_weights = false;

  /// Calls the model once, on the whole batch, as tensors that are split over the replicas along
  /// their first axis. The weights are replicated. So `batch_norm` takes its statistics over all
  /// replicas. It excludes stages, tensor_workers, micro_batches and shard_weights.
  bool whole_batch = false;

  /// Makes a step's large products with a matrix, and their gradients, in 8-bit floats. It needs
  /// bf16 as `compute`, and sm_89 or later. Not for a hand-written backward pass.
  bool fp8 = false;
  /// A product is large if it has at least so many rows, inputs and outputs.
  std::int64_t fp8_least_size = 1024;
};

/// What the model sees of one worker's copy, during the call. Parameters go by their position,
/// which `find` gives for a name.
class Replica {
 public:
  const Worker& worker() const;
  /// In the compute type, and read-only.
  const Tensor& weight(std::size_t parameter) const;
  /// In f32, and zeros at first. Write or add the gradient of the sum of the shard's losses, not of
  /// their mean. The step throws if the model never asks for it, unless it is frozen, or does so
  /// after `ready`.
  const Tensor& gradient(std::size_t parameter) const;
  /// Says that the gradient is written, so it can be reduced while the backward pass goes on. Those
  /// that are left out are reduced at the end.
  void ready(std::size_t parameter) const;

  std::size_t find(std::string_view name) const;
  const Tensor& buffer(std::string_view name) const;
  /// Says how many items the shard's losses are over, such as the labels that are not ignored. The
  /// mean is over those of all shards. It is a number, or a tensor of one element. By default it is
  /// the rows, or as in `Losses`.
  void set_count(const Value& items) const;
  /// As `Losses::with`.
  void add_metric(const std::string& name, const Metric& metric) const;

 private:
  friend class DataParallel;
  friend class detail::Trainer;
  Replica(detail::Trainer& trainer, std::size_t member) : trainer_(&trainer), member_(member) {}

  detail::Trainer* trainer_;
  std::size_t member_;
};

/// Keeps replicas of a model on a group, all bit for bit the same. Each has one worker, unless the
/// options say otherwise. Calls from several threads take turns. Every process of the group makes
/// the same calls, and it is an error if their parameters, options or rates differ.
class DataParallel {
 public:
  /// The forward and a hand-written backward pass, on a shard that is not empty. Returns losses,
  /// which are summed.
  using Model = std::function<Tensor(const Replica& replica, const Tensors& shard)>;

  /// A piece of a model that is only a forward pass. Stages are cut between layers.
  struct Layer {
    /// The parameters and buffers that it sees. `*` stands for any text. Several layers may name
    /// one parameter.
    std::vector<std::string> weights;
    /// The first layer gets rows of the shard, and each other gets what the one before returned. So
    /// they pass the labels along. The last returns `{losses}`, or `Losses`.
    std::function<LayerOutputs(const Weights& weights, const Tensors& inputs)> forward;
  };

  DataParallel(const Group& group, const std::vector<Parameter>& parameters, Model model,
               const DataParallelOptions& options = {});
  /// For a model that is only a forward pass: `Losses(const Weights&, const Tensors& shard)`.
  /// troupe differentiates it. With several workers, the first step finds the order in which the
  /// gradients get ready. Across processes, it blocks until they have agreed on that.
  template <class Forward>
    requires(!std::is_convertible_v<Forward, Model> &&
             std::is_invocable_r_v<Losses, Forward&, const Weights&, const Tensors&>)
  DataParallel(const Group& group, const std::vector<Parameter>& parameters, Forward forward,
               const DataParallelOptions& options = {})
      : DataParallel(ForwardModel(std::move(forward)), group, parameters, options) {}
  /// The same for a model of layers.
  DataParallel(const Group& group, const std::vector<Parameter>& parameters,
               std::vector<Layer> layers, const DataParallelOptions& options = {});
  DataParallel(DataParallel&& other) noexcept;
  DataParallel& operator=(DataParallel&& other) noexcept;
  ~DataParallel();

  /// The first worker of each replica. Make the batches for this group.
  const Group& group() const;

  /// Keeps this batch's gradients for the next step. Only `shard_weights` needs communication for
  /// that.
  void accumulate(const Batch& batch);
  /// Updates the weights by the mean gradient over this batch and the accumulated ones. If the
  /// model throws, so does this, and the weights are unchanged. In other processes the step then
  /// fails. A step counts or changes nothing, as an `Optimizer`'s does, and alike on every rank.
  /// It throws once the host knows that an earlier step has failed, and waits while it is some
  /// steps ahead of the device.
  void step(const Batch& batch, double rate);

  /// The mean of the loss, under "loss", and of each metric. The model runs on the trainer's
  /// layout, with no gradients: see `is_evaluating`. It changes nothing, not even later draws.
  /// Every process calls it. Not for a hand-written backward pass.
  Future<MetricMeans> evaluate(const Batch& batch);
  /// The same over the rest of the loader's epoch, or over so many batches.
  Future<MetricMeans> evaluate(Loader& loader, std::optional<std::int64_t> batches = {});

  /// As measured on the first replica. It sends this batch's passes op by op, waits for them, and
  /// drops their gradients. It resets the workers' peaks of memory. Every process calls it.
  ScheduleDrawing draw_schedule(const Batch& batch);

  /// The master weights of this process's first replica, or of another, each on its stage's worker
  /// or group. They are read-only views, which later steps change. With `shard_weights`, with
  /// `shard_optimizer` and bf16, or with a replica in several processes, they are gathered into new
  /// tensors, in a collective of all processes.
  Tensors weights(std::size_t member = 0) const;
  /// What the model sees there: the weights in the compute type, and the buffers. With
  /// `shard_weights`, or with a replica in several processes, they are gathered likewise.
  Weights named_weights(std::size_t member = 0) const;
  /// The same, with a copy of each weight's moving average in its place. With any sharding, that is
  /// a collective of all processes too.
  Weights averaged_weights() const;
  /// Gives every replica these values, from anywhere. Across processes, those of the process
  /// that has the first replica's weight count.
  void set_weight(std::string_view name, const Tensor& values);
  /// A view, which later steps change. What you write there between steps reaches every replica.
  const Tensor& buffer(std::string_view name) const;
  /// The mean loss of an item, over the steps that have counted since the last call. NaN if there
  /// were none.
  Future<double> take_loss();
  /// The same for each metric that the model has returned so far.
  Future<MetricMeans> take_metrics();
  /// The norm is that of the mean gradient. It throws if a step has failed.
  Future<OptimizerStats> stats() const;
  RecordingStats recording_stats() const;
  /// With `fp8`, each kind of product that this process's steps have had, in the order of the
  /// sizes.
  std::vector<ProductChoice> fp8_products() const;
  /// As `Program::dump`, for the program that ran last. Empty if there is none.
  std::string dump() const;
  /// After a failed step, lets training go on, from rank 0's state. See `Tensor::clear_error`.
  /// If the state is not intact, `step` and `state` throw until a `restore`.
  ClearedError clear_error();

  /// What `Optimizer::state` gives, with each rank's generator. It blocks, and throws between
  /// `accumulate` and `step`.
  NamedArrays state() const;
  /// Takes what `state` gave, perhaps on another layout. If that does not fit the
  /// parameters and the optimiser, in any process, it throws in all and changes nothing.
  void restore(const NamedArrays& state);

 private:
  using ForwardModel = std::function<Losses(const Weights&, const Tensors&)>;
  DataParallel(ForwardModel model, const Group& group, const std::vector<Parameter>& parameters,
               const DataParallelOptions& options);
  friend struct detail::Checkpoints;
  detail::Trainer& trainer() const;

  std::unique_ptr<detail::Trainer> trainer_;
};

}  // namespace troupe
