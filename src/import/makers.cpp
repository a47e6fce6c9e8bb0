// Looking back from a value, past the steps that change nothing.
#include <algorithm>

#include "import/passes.hpp"

namespace troupe::detail {

Makers::Makers(const ExportedProgram& program) : program_(program), steps_(program.values.size()) {
  for (const ExportedStep& step : program.steps) {
    if (step.results.size() == 1 && is_steady(step)) steps_[step.results[0].value_or(0)] = &step;
  }
}

bool Makers::is_steady(const ExportedStep& step) const {
  bool steady = std::ranges::all_of(step.results, [&](const std::optional<ValueId>& result) {
    return result && !program_.values[*result].is_written;
  });
  step.for_each_operand(
      [&](ValueId value) { steady = steady && !program_.values[value].is_written; });
  return steady;
}

const ExportedStep* Makers::of(std::optional<ValueId> value, std::string_view op) const {
  const ExportedStep* step = value ? steps_[*value] : nullptr;
  return step != nullptr && step->op == op ? step : nullptr;
}

bool Makers::changes_nothing(const ExportedStep& step, bool any_type) const {
  if (!step.value("self")) return false;
  const ExportedValue &in = (*this)[step.value("self")], &out = (*this)[step.results[0]];
  if (in.sizes != out.sizes ||
      (in.type != out.type && !(any_type && is_floating(in.type) && is_floating(out.type))))
    return false;
  constexpr std::array alike{"to",    "type_as", "_to_copy", "contiguous", "clone",
                             "alias", "view",    "reshape",  "expand"};
  return std::ranges::count(alike, step.op) != 0 ||
         (step.op == "mul" && step.number("other") == 1.0) ||
         (step.op == "slice" && step.number("start").value_or(0) == 0 && !step.value("start"));
}

std::optional<ValueId> Makers::origin(std::optional<ValueId> value, bool any_type) const {
  while (value && steps_[*value] != nullptr && changes_nothing(*steps_[*value], any_type))
    value = steps_[*value]->value("self");
  return value;
}

const ExportedStep* Makers::behind(const ExportedStep* step, std::string_view argument,
                                   std::string_view op, bool any_type) const {
  return step != nullptr ? of(origin(step->value(argument), any_type), op) : nullptr;
}

}  // namespace troupe::detail
