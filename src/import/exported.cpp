// Looking up a step's arguments.
#include "import/exported.hpp"

namespace troupe::detail {

const Argument* ExportedStep::find(std::string_view name) const {
  for (const auto& [own, argument] : arguments) {
    if (own == name) return argument.as<std::monostate>() != nullptr ? nullptr : &argument;
  }
  return nullptr;
}

std::optional<ValueId> ExportedStep::value(std::string_view name) const {
  const Argument* argument = find(name);
  const auto* reference = argument != nullptr ? argument->as<Argument::Reference>() : nullptr;
  return reference != nullptr ? std::optional(reference->value) : std::nullopt;
}

std::optional<double> ExportedStep::number(std::string_view name) const {
  const Argument* argument = find(name);
  const Scalar* scalar = argument != nullptr ? argument->as<Scalar>() : nullptr;
  return scalar != nullptr ? std::optional(scalar->real()) : std::nullopt;
}

}  // namespace troupe::detail
