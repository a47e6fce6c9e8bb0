// An exported program in memory: its values, and the steps that make them.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <fmt/core.h>

#include <troupe/core/dtype.hpp>
#include <troupe/core/error.hpp>
#include <troupe/core/scalar.hpp>

namespace troupe::detail {

template <class... Arguments>
[[noreturn]] void refuse_exported(fmt::format_string<Arguments...> why, Arguments&&... arguments) {
  throw Error(ErrorCode::invalid_argument, fmt::format(why, std::forward<Arguments>(arguments)...));
}

using ValueId = std::size_t;

inline constexpr const char* top_module = "the top module";

struct ExportedSize {
  bool is_fixed() const { return expression.empty(); }
  bool is(std::int64_t size) const { return is_fixed() && example == size; }
  friend bool operator==(const ExportedSize&, const ExportedSize&) = default;

  std::int64_t example = 0;
  /// In the inputs' symbols, as SymPy writes it.
  std::string expression{};
};

/// A tensor as it was at the export, or a number that depends on sizes.
struct ExportedValue {
  int rank() const { return static_cast<int>(sizes.size()); }

  bool is_tensor = false;
  DType type = DType::f32;
  std::vector<ExportedSize> sizes{};
  std::vector<std::int64_t> strides{};
  /// Some step writes its memory after it is made, perhaps through another view.
  bool is_written = false;
};

struct Argument {
  struct Reference {
    ValueId value;
  };
  using List = std::vector<Argument>;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&given);
  }
  template <class Visit>
  void for_each_value(const Visit& visit) const {
    if (const auto* reference = as<Reference>()) visit(reference->value);
    for (std::size_t i = 0; as<List>() != nullptr && i < as<List>()->size(); ++i)
      (*as<List>())[i].for_each_value(visit);
  }

  /// The first stands for None.
  std::variant<std::monostate, Reference, Scalar, std::string, DType, List> given{};
};

inline Argument reference_to(ValueId value) { return {Argument::Reference{value}}; }

struct AtenOp;

struct ExportedStep {
  /// Null if it is left out, or None.
  const Argument* find(std::string_view name) const;
  /// Only if that argument is a value.
  std::optional<ValueId> value(std::string_view name) const;
  /// Only if it is a number that never changes.
  std::optional<double> number(std::string_view name) const;
  template <class Visit>
  void for_each_operand(const Visit& visit) const {
    for (const auto& [name, argument] : arguments) argument.for_each_value(visit);
  }
  /// An op's first argument is what it views, or writes.
  std::optional<ValueId> subject() const {
    return arguments.empty() ? std::nullopt : value(arguments[0].first);
  }
  /// For messages.
  std::string innermost_module() const { return modules.empty() ? top_module : modules.back(); }

  /// ATen's name, without the overload, and without the `_` of an op in place.
  std::string op;
  std::vector<std::pair<std::string, Argument>> arguments{};
  /// Empty for one that nothing uses.
  std::vector<std::optional<ValueId>> results{};
  /// The names of those that it is in, from the outermost on.
  std::vector<std::string> modules{};
  const AtenOp* kind = nullptr;
  bool is_in_place = false;
  /// In PyTorch, its results share the memory of its subject.
  bool is_view = false;
};

/// A parameter, a buffer or a constant.
struct ExportedWeight {
  ValueId value;
  /// Several, if it is tied.
  std::vector<std::string> names;
  bool is_parameter = false, is_in_state_dict = false, is_frozen = false;
  /// In the archive. The offset and the strides count elements.
  std::string entry{};
  std::int64_t offset = 0;
  std::vector<std::int64_t> strides{};
  bool is_buffer = false;
};

struct ExportedInput {
  ValueId value;
  std::string name;
};

struct SymbolRange {
  std::string symbol;
  std::optional<std::int64_t> least, most;
};

struct ExportedProgram {
  std::vector<ExportedValue> values;
  std::vector<ExportedStep> steps;
  std::vector<ExportedWeight> weights;
  std::vector<ExportedInput> inputs;
  std::vector<ValueId> outputs;
  std::vector<SymbolRange> ranges;
  /// What the export has assumed of the inputs, as Python expressions.
  std::vector<std::string> guards;
  /// The symbols for whose value 1 the module would have taken another branch.
  std::vector<std::string> not_one;
  /// Empty if the graph has the module's gradients.
  std::string why_no_gradient;
};

}  // namespace troupe::detail
