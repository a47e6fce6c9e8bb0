// What `Optimizer` and `DataParallel` have in common.
#pragma once

#include "callbacks.hpp"
#include "future.hpp"

namespace troupe::python {

using GivenRule = std::variant<Sgd, AdamW, Muon, const UpdateRule*>;
using GivenGroups = std::vector<const ParameterGroup*>;
/// `callbacks` keep a Python function's rule alive.
std::optional<OptimizerRule> kept_rule(const std::optional<GivenRule>& given, Callbacks& callbacks);

template <class Trainer>
void bind_state(nb::class_<Trainer>& trainer) {
  trainer
      .def("buffer", &Trainer::buffer, "name"_a, nb::rv_policy::copy, unlocked,
           "A view, which later steps change. You may write it between steps.")
      .def("set_weight", &Trainer::set_weight, "name"_a, "values"_a, unlocked,
           "Gives every copy of a weight these values, from any worker.")
      .def("averaged_weights", &Trainer::averaged_weights, unlocked,
           "What the model sees, with a copy of each weight's moving average in its place.")
      .def("stats", &Trainer::stats, unlocked, "It raises if a step has failed.")
      .def("clear_error", &Trainer::clear_error, unlocked,
           "After a failed step, lets training go on.")
      .def("state", &Trainer::state, unlocked,
           "The weights, buffers, rules' state and counts, as arrays.")
      .def(
          "restore",
          [](Trainer& self, const std::map<std::string, ArrayLike>& state) {
            const NamedArrays arrays = to_named_arrays(state);
            const Unlocked while_sending;
            self.restore(arrays);
          },
          "state"_a,
          "Takes what `state` gave. If that does not fit, it raises and changes nothing.");
}

}  // namespace troupe::python
