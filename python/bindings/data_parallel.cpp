// The class `DataParallel`, and what its models see.
#include "core/scope_exit.hpp"
#include "trainers.hpp"

namespace troupe::python {
namespace {

/// Python may keep it for longer than the call that it is valid for.
struct LentReplica {
  const Replica& get() const {
    if (!*is_valid)
      throw Error(ErrorCode::invalid_argument,
                  "Replica: it can be used only during the model's call");
    return replica;
  }

  Replica replica;
  std::shared_ptr<std::atomic<bool>> is_valid;
};

DataParallel::Model hand_written(Held model) {
  return [function = to_function<Tensor, const LentReplica&, const Tensors&>(std::move(model))](
             const Replica& replica, const Tensors& shard) {
    const auto is_valid = std::make_shared<std::atomic<bool>>(true);
    const detail::ScopeExit at_the_end([&] { *is_valid = false; });
    return function({replica, is_valid}, shard);
  };
}

using GivenMetric = std::variant<Tensor, Metric>;
Metric metric_of(const GivenMetric& given) {
  return std::visit([](const auto& each) { return Metric(each); }, given);
}

void bind_losses(nb::module_& module) {
  nb::class_<Metric>(module, "Metric",
                     "A metric whose mean is over `count` items, and not over all of `values`.")
      .def(nb::init<Tensor, Value>(), "values"_a, nb::kw_only(), "count"_a);
  nb::class_<Losses>(
      module, "Losses",
      "What a model returns if it has metrics, or if the mean is over `count` items.")
      .def(
          "__init__",
          [](Losses* self, const Tensor& values, const std::optional<Value>& count,
             const std::optional<std::map<std::string, GivenMetric>>& metrics) {
            new (self) Losses(values);
            self->count = count;
            if (!metrics) return;
            for (const auto& [name, metric] : *metrics)
              self->metrics.emplace(name, metric_of(metric));
          },
          "values"_a, nb::kw_only(), optional_argument("count"), optional_argument("metrics"));
  module.def("is_evaluating", is_evaluating, "Whether this thread is in a trainer's `evaluate`.");
}

void bind_replica(nb::module_& module) {
  nb::class_<LentReplica>(
      module, "Replica",
      "What a hand-written pass sees of one worker's copy. Parameters go by position.")
      .def_prop_ro("worker", [](const LentReplica& self) { return self.get().worker(); })
      .def(
          "weight", [](const LentReplica& self, std::size_t at) { return self.get().weight(at); },
          "parameter"_a, "In the compute type.")
      .def(
          "gradient",
          [](const LentReplica& self, std::size_t at) { return self.get().gradient(at); },
          "parameter"_a, unlocked, "In f32. Write that of the sum of the shard's losses.")
      .def(
          "ready", [](const LentReplica& self, std::size_t at) { self.get().ready(at); },
          "parameter"_a, unlocked, "Lets that gradient's reduction start.")
      .def(
          "find",
          [](const LentReplica& self, std::string_view name) { return self.get().find(name); },
          "name"_a, "A parameter's position.")
      .def(
          "buffer",
          [](const LentReplica& self, std::string_view name) { return self.get().buffer(name); },
          "name"_a, "The model may write it.")
      .def(
          "set_count",
          [](const LentReplica& self, const Value& items) { self.get().set_count(items); },
          "items"_a, unlocked, "How many items the shard's losses are over. By default, its rows.")
      .def(
          "add_metric",
          [](const LentReplica& self, const std::string& name, const GivenMetric& metric) {
            self.get().add_metric(name, metric_of(metric));
          },
          "name"_a, "metric"_a, unlocked, "As one of the `metrics` of Losses.");
}

using Layer = DataParallel::Layer;
using Layers = std::vector<const Layer*>;

void make_layer(nb::pointer_and_handle<Layer> self, std::vector<std::string> weights,
                const Callable& forward) {
  Callbacks callbacks;
  new (self.p) Layer{std::move(weights), to_function<LayerOutputs, const Weights&, const Tensors&>(
                                             callbacks.add(forward))};
  callbacks.give_to(self.h);
}

// In the dict's order, since the first match counts.
std::vector<std::pair<std::string, Split>> rules_in(const std::optional<Splits>& splits) {
  std::vector<std::pair<std::string, Split>> rules;
  if (!splits) return rules;
  for (const auto [pattern, split] : *splits) {
    if (!nb::isinstance<nb::str>(pattern) ||
        !(nb::isinstance<Split>(split) || nb::isinstance<nb::int_>(split)))
      throw nb::type_error("distribute is a dict from patterns to axes, or to Splits");
    rules.emplace_back(nb::cast<std::string>(pattern), split_of(nb::cast<SplitOrAxis>(split)));
  }
  return rules;
}

nb::typed<nb::object, DataParallel> make_trainer(
    const GroupOrWorker& place, const std::vector<Parameter>& parameters,
    const std::variant<Callable, Layers>& model, bool by_hand, const std::optional<GivenRule>& rule,
    DType compute, std::optional<double> clip_norm, std::size_t bucket_bytes, bool record,
    const GivenGroups& groups, const std::optional<std::vector<Parameter>>& buffers,
    std::optional<double> average_decay, int stages, const std::vector<int>& stage_layers,
    int tensor_workers, const std::optional<Splits>& distribute, std::optional<int> micro_batches,
    const AnySchedule& schedule, bool shard_optimizer, bool shard_weights, bool whole_batch,
    bool fp8, std::int64_t fp8_least_size) {
  Callbacks callbacks;
  const DataParallelOptions options{kept_rule(rule, callbacks).value_or(Sgd{}),
                                    compute,
                                    clip_norm,
                                    bucket_bytes,
                                    record,
                                    callbacks.keep_all(groups),
                                    buffers.value_or(std::vector<Parameter>{}),
                                    average_decay,
                                    stages,
                                    stage_layers,
                                    tensor_workers,
                                    rules_in(distribute),
                                    micro_batches,
                                    schedule,
                                    shard_optimizer,
                                    shard_weights,
                                    whole_batch,
                                    fp8,
                                    fp8_least_size};
  const auto make = [&](const auto& own) {
    return callbacks.give_to(
        make_unlocked<DataParallel>(group_of(place), parameters, own, options));
  };
  if (const auto* function = std::get_if<Callable>(&model))
    return by_hand ? make(hand_written(callbacks.add(*function)))
                   : make(to_function<Losses, const Weights&, const Tensors&>(
                         callbacks.add(*function)));
  if (by_hand)
    throw Error(ErrorCode::invalid_argument, "DataParallel: by_hand needs a function, not layers");
  return make(callbacks.keep_all(std::get<Layers>(model)));
}

}  // namespace

void bind_data_parallel(nb::module_& module) {
  bind_losses(module);
  bind_replica(module);
  record_class<ProductChoice>(module, "ProductChoice",
                              "What a trainer with `fp8` has done with the products of one size.")
      .def_ro("inputs", &ProductChoice::inputs)
      .def_ro("outputs", &ProductChoice::outputs)
      .def_ro("in_8_bits", &ProductChoice::in_8_bits)
      .def_ro("reason", &ProductChoice::reason);
  nb::class_<DataParallel> trainer = callback_class<DataParallel>(
      module, "DataParallel", "Trains one model on replicas and stages.");
  callback_class<Layer>(
      trainer, "Layer",
      "A piece of a model: the weights that it names, and `forward(weights, inputs)`.")
      .def("__init__", make_layer, "weights"_a, "forward"_a);
  const DataParallelOptions usual;
  trainer
      .def(nb::new_(&make_trainer), "group"_a, "parameters"_a, "model"_a, nb::kw_only(),
           "by_hand"_a = false, "optimizer"_a = nb::none(),
           enum_argument("compute") = usual.compute, "clip_norm"_a = nb::none(),
           "bucket_bytes"_a = usual.bucket_bytes, "record"_a = usual.record,
           "groups"_a = nb::tuple(), "buffers"_a = nb::none(), "average_decay"_a = nb::none(),
           "stages"_a = usual.stages, "stage_layers"_a = nb::tuple(),
           "tensor_workers"_a = usual.tensor_workers, "distribute"_a = nb::none(),
           "micro_batches"_a = nb::none(), enum_argument("schedule") = usual.schedule,
           "shard_optimizer"_a = usual.shard_optimizer, "shard_weights"_a = usual.shard_weights,
           "whole_batch"_a = usual.whole_batch, "fp8"_a = usual.fp8,
           "fp8_least_size"_a = usual.fp8_least_size,
           "`model` is a list of layers, or `model(weights, shard)` returns a loss for each item, "
           "or Losses. "
           "With `by_hand`, it takes a Replica in the place of the weights, and writes the "
           "gradients itself.")
      .def_prop_ro("group", &DataParallel::group, nb::rv_policy::copy,
                   "The first worker of each replica. Make the batches for this.")
      .def("accumulate", &DataParallel::accumulate, "batch"_a, unlocked,
           "Keeps this batch's gradients for the next step.")
      .def("step", &DataParallel::step, "batch"_a, "rate"_a, unlocked,
           "Updates the weights by the mean gradient.")
      .def("weights", &DataParallel::weights, "member"_a = 0, unlocked,
           "The master weights of one of this process's replicas: read-only views, or "
           "copies where they are sharded.")
      .def("named_weights", &DataParallel::named_weights, "member"_a = 0, unlocked,
           "What the model sees there.")
      .def("recording_stats", &DataParallel::recording_stats, unlocked, "How its steps have run.")
      .def("fp8_products", &DataParallel::fp8_products, unlocked,
           "With `fp8`, each kind of product so far, and whether it is in 8 bits.")
      .def("dump", &DataParallel::dump, unlocked, "The program that ran last, as text.")
      .def("take_loss", &DataParallel::take_loss, unlocked,
           "The mean loss of an item, over the steps since the last call.")
      .def("take_metrics", &DataParallel::take_metrics, unlocked,
           "The same for each metric, as a dict.")
      .def("evaluate", nb::overload_cast<const Batch&>(&DataParallel::evaluate), "batch"_a,
           unlocked, "The means of the loss and the metrics, with no gradients and dropout off.")
      .def("evaluate",
           nb::overload_cast<Loader&, std::optional<std::int64_t>>(&DataParallel::evaluate),
           "loader"_a, optional_argument("batches"), unlocked,
           "The same over the rest of the loader's epoch, or so many batches.")
      .def("draw_schedule", &DataParallel::draw_schedule, "batch"_a, unlocked,
           "As measured on this batch. It changes no weight.");
  bind_state(trainer);
}

}  // namespace troupe::python
