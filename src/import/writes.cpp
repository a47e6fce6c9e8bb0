// Values that share memory in PyTorch form a *family*. Only a write makes that matter, so only the
// families that are written have to share it here too.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "import/op_table.hpp"
#include "import/passes.hpp"

namespace troupe::detail {
namespace {

bool was_contiguous(const ExportedValue& value) {
  double next = 1;
  for (int axis = value.rank() - 1; axis >= 0; --axis) {
    const std::int64_t size = value.sizes[axis].example;
    if (size != 1 && static_cast<double>(value.strides[axis]) != next) return false;
    next *= static_cast<double>(size);
  }
  return true;
}

bool is_view_in_pytorch(const ExportedStep& step, const std::vector<ExportedValue>& values) {
  using enum AtenOp::Views;
  if (step.is_in_place || !step.subject() || step.results.empty() || step.kind->views == never)
    return false;
  const ExportedValue &in = values[step.subject().value_or(0)],
                      &out = values[step.results[0].value_or(0)];
  // A reshape that copies makes a contiguous tensor, which no view of another kind is.
  if (step.kind->views == if_it_can) return was_contiguous(in) || !was_contiguous(out);
  const bool drops = step.number("train").value_or(0) != 0 && step.number("p") != 0.0;
  return step.kind->views == always || (in.type == out.type && in.strides == out.strides &&
                                        !drops && step.number("copy").value_or(0) == 0);
}

bool updates_statistics(const ExportedStep& step) {
  return step.op == "batch_norm" && step.number("training").value_or(0) != 0 &&
         step.value("running_mean");
}

}  // namespace

void settle_writes(ExportedProgram& program) {
  std::vector<ExportedStep>& steps = program.steps;
  const std::size_t end = steps.size();
  std::vector<std::size_t> last_use(program.values.size());
  for (std::size_t at = 0; at < end; ++at)
    steps[at].for_each_operand([&](ValueId value) { last_use[value] = at; });
  for (const ValueId output : program.outputs) last_use[output] = end;
  for (const ExportedWeight& weight : program.weights) last_use[weight.value] = end;

  // A family goes by its first value. Its last use counts only the members so far.
  std::vector<ValueId> family(program.values.size());
  std::iota(family.begin(), family.end(), 0);
  std::vector<bool> written(family.size());
  for (std::size_t at = 0; at < end; ++at) {
    ExportedStep& step = steps[at];
    step.is_view = is_view_in_pytorch(step, program.values);
    const ValueId first = family.empty() ? 0 : family[step.subject().value_or(0)];
    if (step.is_in_place && last_use[first] <= at) step.is_in_place = false;
    if (step.is_in_place) written[first] = true;
    for (const char* name : {"running_mean", "running_var"}) {
      if (updates_statistics(step)) written[family[step.value(name).value_or(0)]] = true;
    }
    for (const std::optional<ValueId>& result : step.results) {
      if (!result || (!step.is_view && !step.is_in_place)) continue;
      family[*result] = first;
      last_use[first] = std::max(last_use[first], last_use[*result]);
    }
  }
  for (ValueId value = 0; value < family.size(); ++value)
    program.values[value].is_written = written[family[value]];
  for (const ExportedWeight& weight : program.weights) {
    if (!weight.is_buffer && program.values[weight.value].is_written)
      refuse_exported("the model writes its {} {}; make that a buffer",
                      weight.is_parameter ? "parameter" : "attribute", weight.names[0]);
  }
}

void drop_unused_steps(ExportedProgram& program) {
  std::vector<bool> used(program.values.size());
  for (const ValueId output : program.outputs) used[output] = true;
  std::vector<ExportedStep> kept;
  for (ExportedStep& step : program.steps | std::views::reverse) {
    const auto is_used = [&](const std::optional<ValueId>& result) {
      return result && used[*result];
    };
    if (!step.is_in_place && !updates_statistics(step) && !step.results.empty() &&
        std::ranges::none_of(step.results, is_used))
      continue;
    for (std::optional<ValueId>& result : step.results | std::views::drop(1)) {
      if (!is_used(result)) result.reset();
    }
    step.for_each_operand([&](ValueId value) { used[value] = true; });
    kept.push_back(std::move(step));
  }
  program.steps.assign(std::make_move_iterator(kept.rbegin()),
                       std::make_move_iterator(kept.rend()));
}

}  // namespace troupe::detail
