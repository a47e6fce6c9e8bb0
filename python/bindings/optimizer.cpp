// Weights by name, and the optimiser.
#include "trainers.hpp"

namespace troupe::python {

void bind_optimizer(nb::module_& module) {
  record_class<OptimizerStats>(
      module, "OptimizerStats",
      "The steps that have counted, those skipped, and the latest gradient's norm.")
      .def_ro("steps", &OptimizerStats::steps)
      .def_ro("skipped_steps", &OptimizerStats::skipped_steps)
      .def_ro("gradient_norm", &OptimizerStats::gradient_norm);
  nb::class_<Weights>(module, "Weights", "A model's weights and buffers, by name.")
      .def(nb::init<NamedTensors>(), "tensors"_a)
      .def("__getitem__", &Weights::operator[], "name"_a, nb::rv_policy::copy)
      .def("__iter__",
           [](const Weights& self) {
             return nb::typed<nb::iterator, std::string>(nb::iter(nb::cast(self.all())));
           })
      .def("__contains__", &Weights::contains, "name"_a)
      .def("all", &Weights::all, "As a dict.")
      .def("within", &Weights::within, "prefix"_a, "The same, with this put before every name.")
      .def("to", &Weights::to, "worker"_a, unlocked, "The same, all on one worker.");

  nb::class_<Optimizer> optimizer = callback_class<Optimizer>(
      module, "Optimizer", "Master weights, their gradients and their update.");
  optimizer
      .def(nb::new_([](const std::vector<Parameter>& parameters,
                       const std::optional<GivenRule>& rule, DType compute,
                       std::optional<double> clip_norm, const GivenGroups& groups,
                       const std::optional<std::vector<Parameter>>& buffers,
                       std::optional<double> average_decay) {
             Callbacks callbacks;
             return callbacks.give_to(make_unlocked<Optimizer>(
                 parameters,
                 OptimizerOptions{kept_rule(rule, callbacks).value_or(Sgd{}), compute, clip_norm,
                                  callbacks.keep_all(groups),
                                  buffers.value_or(std::vector<Parameter>{}), average_decay}));
           }),
           "parameters"_a, nb::kw_only(), "optimizer"_a = nb::none(),
           enum_argument("compute") = DType::f32, "clip_norm"_a = nb::none(),
           "groups"_a = nb::tuple(), "buffers"_a = nb::none(), "average_decay"_a = nb::none(),
           "By default it is `Sgd()`. `compute` is the type that the model sees.")
      .def("weight", &Optimizer::weight, "name"_a, nb::rv_policy::copy, unlocked,
           "In the compute type.")
      .def("gradient", &Optimizer::gradient, "name"_a, nb::rv_policy::copy, unlocked,
           "In f32, and zeros after each step.")
      .def("weights", &Optimizer::weights, unlocked,
           "Views of the master weights, in the parameters' order.")
      .def("named_weights", &Optimizer::named_weights, unlocked, "What the model sees.")
      .def("backward", &Optimizer::backward, "forward"_a, unlocked,
           "Adds the gradients of the sum of `forward(weights)`, and returns that sum.")
      .def("step", &Optimizer::step, "rate"_a, unlocked,
           "Updates the weights. It can be recorded.");
  bind_state(optimizer);
}

}  // namespace troupe::python
