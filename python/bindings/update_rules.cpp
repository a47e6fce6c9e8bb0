// Update rules, groups of parameters, and schedules of the rate.
#include <nanobind/stl/array.h>

#include "trainers.hpp"

namespace troupe::python {
namespace {

void bind_own_rules(nb::module_& module) {
  nb::class_<Sgd>(module, "Sgd", "As PyTorch's, with weight decay added to the gradient.")
      .def(nb::init<double, double>(), nb::kw_only(), "momentum"_a = Sgd{}.momentum,
           "weight_decay"_a = Sgd{}.weight_decay);
  const AdamW adam;
  nb::class_<AdamW>(module, "AdamW", "As PyTorch's.")
      .def(nb::init<double, double, double, double>(), nb::kw_only(), "beta1"_a = adam.beta1,
           "beta2"_a = adam.beta2, "epsilon"_a = adam.epsilon,
           "weight_decay"_a = adam.weight_decay);
  const Muon muon;
  nb::class_<Muon>(module, "Muon", "As PyTorch's. It is only for matrices.")
      .def(nb::init<double, double, bool, int, std::array<double, 3>, double, bool>(),
           nb::kw_only(), "momentum"_a = muon.momentum, "weight_decay"_a = muon.weight_decay,
           "nesterov"_a = muon.nesterov, "iterations"_a = muon.iterations,
           "coefficients"_a = muon.coefficients, "epsilon"_a = muon.epsilon,
           "matches_adamw"_a = muon.matches_adamw);
}

void make_rule(nb::pointer_and_handle<UpdateRule> self, std::string name,
               std::vector<std::string> state, const Callable& update,
               std::optional<double> weight_decay, bool is_elementwise, bool is_fixed,
               const std::optional<std::map<std::string, double>>& settings) {
  Callbacks callbacks;
  new (self.p) UpdateRule{std::move(name),
                          std::move(state),
                          to_function<Updated, const UpdateInputs&>(callbacks.add(update)),
                          weight_decay,
                          is_elementwise,
                          is_fixed};
  if (settings) self.p->settings.assign(settings->begin(), settings->end());
  callbacks.give_to(self.h);
}

void make_group(nb::pointer_and_handle<ParameterGroup> self, std::vector<std::string> names,
                std::optional<double> weight_decay, double rate_factor, bool frozen,
                const std::optional<GivenRule>& rule) {
  Callbacks callbacks;
  new (self.p) ParameterGroup{std::move(names), weight_decay, rate_factor, frozen,
                              kept_rule(rule, callbacks)};
  callbacks.give_to(self.h);
}

}  // namespace

std::optional<OptimizerRule> kept_rule(const std::optional<GivenRule>& given,
                                       Callbacks& callbacks) {
  if (!given) return std::nullopt;
  return std::visit(
      [&]<class Kind>(const Kind& rule) -> OptimizerRule {
        if constexpr (std::is_pointer_v<Kind>) {
          return callbacks.keep_all(std::vector{rule})[0];
        } else {
          return rule;
        }
      },
      *given);
}

void bind_update_rules(nb::module_& module) {
  bind_own_rules(module);
  nb::class_<UpdateInputs>(module, "UpdateInputs",
                           "What a rule is given. The tensors are f32, and read-only.")
      .def_ro("weights", &UpdateInputs::weights, copied)
      .def_ro("gradient", &UpdateInputs::gradient, copied)
      // Assigning to an element of a list would be lost.
      .def_prop_ro(
          "state",
          [](const UpdateInputs& self) {
            return nb::typed<nb::tuple, Tensor, nb::ellipsis>(nb::tuple(nb::cast(self.state)));
          })
      .def_ro("rate", &UpdateInputs::rate, copied)
      .def_prop_ro(
          "weight_decay",
          [](const UpdateInputs& self) -> std::variant<Tensor, double> {
            if (const Tensor* tensor = self.weight_decay.tensor()) return *tensor;
            return self.weight_decay.scalar().real();
          },
          copied)
      .def_ro("step", &UpdateInputs::step, copied);
  callback_class<UpdateRule>(
      module, "UpdateRule",
      "`update(inputs)` returns the new weights, and a list of the new state.")
      .def("__init__", make_rule, "name"_a, "state"_a, "update"_a, nb::kw_only(),
           optional_argument("weight_decay"), "is_elementwise"_a = false, "is_fixed"_a = false,
           optional_argument("settings"));
  callback_class<ParameterGroup>(
      module, "ParameterGroup",
      "Options for the parameters with these names. `*` stands for any text.")
      .def("__init__", make_group, "names"_a, nb::kw_only(), optional_argument("weight_decay"),
           "rate_factor"_a = 1.0, "frozen"_a = false, optional_argument("optimizer"));
  nb::enum_<RateDecay>(module, "RateDecay", "How the rate falls.")
      .value("none", RateDecay::none)
      .value("linear", RateDecay::linear)
      .value("cosine", RateDecay::cosine)
      .value("inverse_sqrt", RateDecay::inverse_sqrt);
  nb::class_<RateSchedule>(module, "RateSchedule",
                           "The rate rises from 0 to `peak`, stays there, and then falls.")
      .def(nb::init<double, std::int64_t, std::int64_t, std::int64_t, RateDecay, double>(),
           "peak"_a, "steps"_a = 0, nb::kw_only(), "warmup"_a = 0, "hold"_a = 0,
           enum_argument("decay") = RateDecay::cosine, "final"_a = 0.0)
      .def("__call__", &RateSchedule::operator(), "step"_a, "Steps count from 0.");
}

}  // namespace troupe::python
