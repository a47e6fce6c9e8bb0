// The table's entries only compute. What ATen promises of their results is kept here: the type, the
// shape, and memory of their own.
#include "import/runner.hpp"

#include <algorithm>
#include <set>

#include "import/input_check.hpp"
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

bool fits_sizes(const Tensor& x, const std::vector<ExportedSize>& sizes) {
  return std::ranges::equal(x.shape(), sizes, [](std::int64_t size, const ExportedSize& wanted) {
    return !wanted.is_fixed() || wanted.example == size;
  });
}

// PyTorch 2.11 describes an LSTM's last states, and so all that is made of them, with an axis of
// size 1 that they do not have when it runs them.
bool misdescribes_states(const ExportedProgram& program) {
  return std::ranges::any_of(program.steps, [&](const ExportedStep& step) {
    return step.op == "lstm" && std::ranges::any_of(step.results, [&](const auto& value) {
             return value && program.values[*value].rank() == 4;
           });
  });
}

bool fits_but_for_an_axis_of_1(const Tensor& x, const std::vector<ExportedSize>& sizes) {
  for (std::ptrdiff_t axis = 0; axis < std::ssize(sizes); ++axis) {
    std::vector rest = sizes;
    rest.erase(rest.begin() + axis);
    if (sizes[axis].is(1) && fits_sizes(x, rest)) return true;
  }
  return false;
}

Tensor checked_weight(const Weights& weights, const std::string& name,
                      const ExportedValue& exported) {
  const Tensor& weight = weights[name];
  if (!fits_sizes(weight, exported.sizes) ||
      (is_floating(exported.type) ? !is_floating(weight.dtype()) : weight.dtype() != exported.type))
    refuse_exported("ImportedModel: {} is {}{}, which is not what it was exported with", name,
                    to_string(weight.dtype()), to_string(weight.shape()));
  return weight;
}

Tensor refusing_gradients(const Tensor& x, const std::string& why) {
  const auto rule = [why](const Tensors&, const Tensors&, const Tensors&) -> Tensors {
    refuse_exported("ImportedModel: it has no gradients, since {}", why);
  };
  return with_gradient([](const Tensors& own) { return own; }, rule, {x})[0];
}

}  // namespace

Runner::Runner(const ExportedProgram& program, std::vector<std::size_t> steps,
               std::vector<ValueId> results)
    : program_(program),
      misdescribes_states_(misdescribes_states(program)),
      steps_(std::move(steps)),
      results_(std::move(results)),
      last_reads_(steps_.size()) {
  std::set<ValueId> needed(results_.begin(), results_.end());
  for (std::size_t at = steps_.size(); at-- > 0;) {
    program.steps[steps_[at]].for_each_operand([&](ValueId value) {
      if (needed.insert(value).second) last_reads_[at].push_back(value);
    });
  }
  for (std::size_t number = 0; number < program.weights.size(); ++number) {
    if (needed.contains(program.weights[number].value)) weights_.push_back(number);
  }
}

std::vector<Computed> Runner::take_inputs(const Tensors& inputs) const {
  try {
    check_inputs(program_, inputs);
  } catch (const Error& error) {
    throw Error(error.code(), std::string("ImportedModel: ") + error.what());
  }
  std::vector<Computed> values(program_.values.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const ExportedValue& exported = program_.values[program_.inputs[i].value];
    // NumPy's usual f64 is no reason to compute in that.
    const bool converts =
        !is_floating(exported.type) || size_of(inputs[i].dtype()) > size_of(exported.type);
    const Tensor own = converts ? OpCall::converted(inputs[i], exported.type) : inputs[i];
    values[program_.inputs[i].value] = exported.is_written ? clone(own) : own;
  }
  return values;
}

Tensor Runner::finished(const ExportedStep& step, const OpCall& call, Tensor result,
                        const ExportedValue& exported) const {
  if (!fits_sizes(result, exported.sizes) &&
      !(misdescribes_states_ && fits_but_for_an_axis_of_1(result, exported.sizes)))
    refuse_exported("its result has the shape {}, which the export did not foresee",
                    to_string(result.shape()));
  if (step.is_in_place) return copy_(call.tensor(step.arguments[0].first), result);
  const bool keeps_type =
      is_floating(exported.type) && is_floating(result.dtype()) &&
      (result.dtype() != DType::f64 || step.is_view || call.type() == DType::f64);
  if (!keeps_type)
    result = OpCall::converted(result, is_floating(exported.type) ? call.type() : exported.type);
  bool meets_a_write = exported.is_written;
  step.for_each_operand(
      [&](ValueId value) { meets_a_write = meets_a_write || program_.values[value].is_written; });
  return meets_a_write && !step.is_view && step.op != "batch_norm" ? clone(result) : result;
}

void Runner::run_step(const ExportedStep& step, std::vector<Computed>& values,
                      const Group& group) const {
  const OpCall call(step, program_.values, values, group);
  OpResults results = step.kind->run(call);
  for (std::size_t i = 0; i < step.results.size(); ++i) {
    const std::optional<ValueId> value = step.results[i];
    if (!value) continue;
    if (i >= results.size()) refuse_exported("troupe does not give its result {}", i);
    if (Tensor* tensor = std::get_if<Tensor>(&results[i]))
      *tensor = finished(step, call, std::move(*tensor), program_.values[*value]);
    values[*value] = std::move(results[i]);
  }
}

std::vector<Computed> Runner::run(std::vector<Computed> values, const Weights& weights,
                                  const Tensors& beside) const {
  Tensor first = beside.empty() ? Tensor() : beside[0];
  for (const std::size_t number : weights_) {
    const ExportedWeight& own = program_.weights[number];
    first = checked_weight(weights, own.names[0], program_.values[own.value]);
    values[own.value] = own.is_frozen ? stop_gradient(first) : first;
  }
  if (!first.defined())
    refuse_exported("ImportedModel: with no input and no weight, it has no worker");
  const Group group = first.group();
  for (std::size_t at = 0; at < steps_.size(); ++at) {
    const ExportedStep& step = program_.steps[steps_[at]];
    try {
      run_step(step, values, group);
    } catch (const std::exception& error) {
      const auto* own = dynamic_cast<const Error*>(&error);
      throw Error(own != nullptr ? own->code() : ErrorCode::invalid_argument,
                  fmt::format("ImportedModel: in {} of {}: {}", step.op, step.innermost_module(),
                              error.what()));
    }
    for (const ValueId value : last_reads_[at]) values[value] = {};
  }
  std::vector<Computed> results;
  results.reserve(results_.size());
  for (const ValueId value : results_) {
    Tensor* result = std::get_if<Tensor>(&results.emplace_back(values[value]));
    if (result != nullptr && !program_.why_no_gradient.empty() && is_floating(result->dtype()))
      *result = refusing_gradients(*result, program_.why_no_gradient);
  }
  return results;
}

Tensors as_outputs(const std::vector<Computed>& results) {
  Tensors outputs;
  for (const Computed& each : results) {
    const Tensor* output = std::get_if<Tensor>(&each);
    if (output == nullptr) refuse_exported("ImportedModel: an output is no tensor");
    outputs.push_back(output->is_read_only() ? clone(*output) : *output);
  }
  return outputs;
}

}  // namespace troupe::detail
