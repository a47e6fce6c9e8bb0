// A dynamic size is a symbol, or a multiple of one with something added. The symbols have ranges,
// and the guards say whatever else the module's code relied on.
#include "import/input_check.hpp"

#include <algorithm>
#include <map>

#include <fmt/ranges.h>

#include "import/arithmetic.hpp"

namespace troupe::detail {
namespace {

/// An axis of an input.
struct InputAxis {
  std::string text() const { return fmt::format("axis {} of {}", axis, *name); }

  const std::string* name;
  int axis;
  std::int64_t size;
};

struct BoundSymbol {
  std::int64_t value;
  InputAxis from;
};
using Symbols = std::map<std::string, BoundSymbol, std::less<>>;

void check_form(const std::string& name, const ExportedValue& wanted, const Tensor& given) {
  if (!given.defined()) refuse_exported("the input {} is undefined", name);
  if (is_floating(given.dtype()) ? !is_floating(wanted.type)
                                 : given.dtype() != wanted.type &&
                                       (given.dtype() != DType::i32 || wanted.type != DType::i64))
    refuse_exported("the input {} is {}, but was {} at the export; convert it with cast", name,
                    to_string(given.dtype()), to_string(wanted.type));
  if (given.rank() != wanted.rank())
    refuse_exported("the input {} has the shape {}, but had {} axes at the export", name,
                    to_string(given.shape()), wanted.rank());
}

void bind_size(const ExportedSize& wanted, const InputAxis& given, Symbols& symbols) {
  if (wanted.is_fixed()) {
    if (given.size == wanted.example) return;
    refuse_exported(
        "{} has the size {}, but the export has fixed it at {}; export with that axis in "
        "dynamic_shapes, and with an example that has 2 or more there",
        given.text(), given.size, wanted.example);
  }
  std::string_view symbol;
  const auto with_unknown_as = [&](std::int64_t guess) {
    return evaluate(wanted.expression,
                    [&](std::string_view name) {
                      const auto known = symbols.find(symbol = name);
                      return known != symbols.end() ? known->second.value : guess;
                    })
        .integer();
  };
  const std::int64_t offset = with_unknown_as(0),
                     slope = python_arithmetic("sub", with_unknown_as(1), offset).integer();
  const std::int64_t value =
      slope == 0
          ? 0
          : python_arithmetic("floordiv", python_arithmetic("sub", given.size, offset), slope)
                .integer();
  if (with_unknown_as(value) == given.size) {
    symbols.emplace(symbol, BoundSymbol{value, given});
  } else if (const auto other = symbols.find(symbol); other != symbols.end()) {
    refuse_exported("{} has the size {}, but must have {}, to match {}", given.text(), given.size,
                    offset, other->second.from.text());
  } else {
    refuse_exported("{} has the size {}, but was exported for sizes of {} n + {}", given.text(),
                    given.size, slope, offset);
  }
}

// As in PyTorch, a least size of 2 only says that the export did not single out 0 and 1.
void check_ranges(const std::vector<SymbolRange>& ranges, const Symbols& symbols) {
  for (const auto& [symbol, least, most] : ranges) {
    const auto found = symbols.find(symbol);
    if (found == symbols.end()) continue;
    const auto& [value, from] = found->second;
    const bool is_small = least > 2 && value < least;
    if (is_small || value > most.value_or(value))
      refuse_exported("{} has the size {}, but the export holds only {} {}{}", from.text(),
                      from.size, is_small ? "from" : "up to", (is_small ? least : most).value_or(0),
                      value == from.size ? "" : " for the number that it is derived from");
  }
}

// A guard says L['pair'][0] or L['kwargs']['mask'], where the graph says pair_0 or mask. A name
// that Python has too, such as `input`, may have gained a 1.
std::vector<std::string> names_meant_by(std::string_view lookup) {
  std::vector<std::string> keys(1);
  for (const unsigned char letter : lookup.substr(1, lookup.rfind('.') - 1)) {
    if (letter == '[' || letter == '.') keys.emplace_back();
    if (letter != '\'' && letter != '[' && letter != ']' && letter != '.')
      keys.back() += std::isalnum(letter) != 0 ? static_cast<char>(std::tolower(letter)) : '_';
  }
  std::erase(keys, "");
  const std::string whole = fmt::to_string(fmt::join(keys, "_"));
  return {whole, whole + "_1",
          whole.substr(keys.empty() ? 0 : std::min(keys[0].size() + 1, whole.size()))};
}

Scalar size_looked_up(const ExportedProgram& program, const Tensors& inputs,
                      std::string_view lookup) {
  const std::size_t method = lookup.rfind(".size()[");
  for (const std::string& name :
       method != std::string_view::npos ? names_meant_by(lookup) : std::vector<std::string>()) {
    const auto found = std::ranges::find(program.inputs, name, &ExportedInput::name);
    if (found == program.inputs.end()) continue;
    const std::string_view number = lookup.substr(method + 8, lookup.size() - method - 9);
    if (number.size() == 1) return inputs[found - program.inputs.begin()].size(number[0] - '0');
  }
  refuse_exported("{} is no size of an input", lookup);
}

void check_guard(const ExportedProgram& program, const Tensors& inputs, const std::string& guard) {
  // The others are about strides, which change no result here, and about arguments that are fixed.
  if (guard.find(".size()") == std::string::npos || guard.find(".stride()") != std::string::npos)
    return;
  std::string doubt;
  try {
    if (evaluate(guard, [&](std::string_view lookup) {
          return size_looked_up(program, inputs, lookup);
        }).real() != 0)
      return;
  } catch (const Error& error) {
    doubt = fmt::format(", which troupe cannot check for other shapes than the example's ({})",
                        error.what());
  }
  std::vector<std::string> shapes;
  shapes.reserve(inputs.size());
  for (const ExportedInput& each : program.inputs)
    shapes.push_back(each.name + " is " + to_string(inputs[shapes.size()].shape()));
  refuse_exported("the export has assumed that {}{}, and {}; export with an example of such shapes",
                  guard, doubt, fmt::join(shapes, ", "));
}

}  // namespace

void check_inputs(const ExportedProgram& program, const Tensors& inputs) {
  if (inputs.size() != program.inputs.size()) {
    std::vector<std::string> names(program.inputs.size());
    std::ranges::transform(program.inputs, names.begin(), &ExportedInput::name);
    refuse_exported("it takes {} inputs ({}), but is given {}", names.size(),
                    fmt::join(names, ", "), inputs.size());
  }
  Symbols symbols;
  bool is_as_example = true;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto& [value, name] = program.inputs[i];
    const ExportedValue& wanted = program.values[value];
    check_form(name, wanted, inputs[i]);
    for (int axis = 0; axis < wanted.rank(); ++axis) {
      is_as_example = is_as_example && inputs[i].size(axis) == wanted.sizes[axis].example;
      bind_size(wanted.sizes[axis], {&name, axis, inputs[i].size(axis)}, symbols);
    }
  }
  if (is_as_example) return;
  check_ranges(program.ranges, symbols);
  for (const std::string& symbol : program.not_one) {
    if (const auto found = symbols.find(symbol); found != symbols.end() && found->second.value == 1)
      refuse_exported(
          "{} has the size {}, for which the module takes another branch than the export has; "
          "export with an example of that size",
          found->second.from.text(), found->second.from.size);
  }
  for (const std::string& guard : program.guards) check_guard(program, inputs, guard);
}

}  // namespace troupe::detail
