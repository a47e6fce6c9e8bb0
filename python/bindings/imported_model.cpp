// The class `ImportedModel`. `from_torch` is in troupe/_torch.py.
#include "servers.hpp"

namespace troupe::python {
namespace {

using Arrays = nb::typed<nb::dict, std::string, HostArray>;

// In their order.
template <std::vector<Parameter> (ImportedModel::*List)() const>
Arrays stored_arrays(const ImportedModel& self) {
  const std::vector<Parameter> listed = [&] {
    const Unlocked while_reading;
    return (self.*List)();
  }();
  Arrays named = nb::dict();
  for (const auto& [name, initial] : listed) named[name.c_str()] = to_numpy(*initial.on_host());
  return named;
}

nb::typed<nb::list, DataParallel::Layer> layers_of(const ImportedModel& self,
                                                   const OneOrSeveral<std::string>& cuts,
                                                   const Callable& loss) {
  Callbacks callbacks;
  auto layers = nb::cast<nb::list>(nb::cast(self.layers(
      listed(cuts), to_function<Losses, const Tensors&, const Tensors&>(callbacks.add(loss)))));
  callbacks.give_to(layers[layers.size() - 1]);
  return layers;
}

nb::typed<nb::dict, std::string, nb::any> torch_state(
    const ImportedModel& self,
    const std::variant<const DataParallel*, const Optimizer*, Weights, NamedTensors>& source) {
  const NamedArrays arrays = std::visit(
      [&]<class Source>(const Source& own) {
        const Unlocked while_waiting;
        if constexpr (std::is_pointer_v<Source>) {
          return self.state_dict(*own);
        } else {
          return self.state_dict(Weights(own));
        }
      },
      source);
  return nb::cast<nb::dict>(nb::module_::import_("troupe._torch").attr("as_torch")(arrays));
}

/// Gives `serve` the form of a constructor.
struct ImportedServer : Server {
  ImportedServer(const Replicas& replicas, const ImportedModel& model, const Weights& weights,
                 const ServerOptions& options, const std::vector<ServerInput>& inputs)
      : Server(model.serve(replicas, weights, options, inputs)) {}
};

std::shared_ptr<Server> server_for(const ImportedModel& self,
                                   const std::vector<GroupOrWorker>& places,
                                   const WeightsOrDict& weights,
                                   const std::vector<ServerInput>& inputs, std::string name,
                                   std::int64_t max_batch, double delay, std::int64_t queue_rows,
                                   WhenFull when_full) {
  const ServerOptions options{std::move(name), max_batch, std::chrono::duration<double>(delay),
                              queue_rows, when_full};
  return start_server<ImportedServer>(places, self, weights_of(weights), options, inputs);
}

}  // namespace

void bind_imported_model(nb::module_& module) {
  using Self = const ImportedModel&;
  nb::class_<ImportedModel> model(module, "ImportedModel",
                                  "A forward function, from `torch.export`.");
  using Input = ImportedModel::Input;
  record_class<Input>(model, "Input", "One of the model's arguments, with its example's shape.")
      .def_ro("name", &Input::name)
      .def_ro("dtype", &Input::dtype)
      .def_ro("shape", &Input::shape)
      .def_ro("is_dynamic", &Input::is_dynamic);
  const ServerOptions usual;
  model.def_prop_ro("inputs", &ImportedModel::inputs, nb::rv_policy::copy, "In their order.")
      .def(
          "weights",
          [](Self self, const GroupOrWorker& place, std::optional<DType> type) {
            return self.weights(group_of(place), type);
          },
          "group"_a, enum_argument("dtype") = nb::none(), unlocked,
          "The parameters, buffers and constants, on a worker or replicated on a group.")
      .def(
          "__call__",
          [](Self self, const WeightsOrDict& weights, const Tensors& inputs) {
            return self(weights_of(weights), inputs);
          },
          "weights"_a, "inputs"_a, unlocked, "Returns a list of the outputs.")
      .def("parameters", stored_arrays<&ImportedModel::parameters>,
           "For a trainer, mapped from the file.")
      .def("buffers", stored_arrays<&ImportedModel::buffers>, "The same, with the constants.")
      .def(
          "layers", layers_of, "cuts"_a, "loss"_a,
          "For a trainer. A layer starts at each module that `cuts` names. `loss(outputs, others)` "
          "gets the shard's tensors after the model's inputs.")
      .def("state_dict", torch_state, "source"_a,
           "PyTorch's tensors, for `load_state_dict`, from a trainer or from weights.")
      .def("serve", server_for, "replicas"_a, "weights"_a, nb::kw_only(), "inputs"_a = nb::tuple(),
           "name"_a = usual.name, "max_batch"_a = usual.max_batch, "delay"_a = usual.delay.count(),
           "queue_rows"_a = usual.queue_rows, enum_argument("when_full") = usual.when_full,
           "A Server. By default, a request's rows have the example's shapes.");
  module.def(
      "import_model", [](const std::filesystem::path& path) { return import_model(path); },
      "path"_a, unlocked,
      "Reads what `torch.export.save` has written. Nothing in it is run or unpickled.");
}

}  // namespace troupe::python
