// Whatever is missing or of another kind makes the JSON library throw, which the caller reports.
#include "import/graph_reader.hpp"

#include <cmath>
#include <span>

#include <troupe/core/shape.hpp>

#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

std::optional<DType> type_numbered(std::int64_t number) {
  static const std::map<std::int64_t, DType> types{
      {1, DType::u8},  {2, DType::i8},  {3, DType::i16}, {4, DType::i32},      {5, DType::i64},
      {6, DType::f16}, {7, DType::f32}, {8, DType::f64}, {12, DType::boolean}, {13, DType::bf16}};
  const auto found = types.find(number);
  return found != types.end() ? std::optional(found->second) : std::nullopt;
}

ExportedSize read_size(const Json& size) {
  const auto [kind, value] = only_member(size);
  if (kind == "as_int") return {read_integer(value)};
  // A size that depends on a tensor's values has no example.
  const Json& hint = value.value("hint", Json());
  return {hint.is_null() ? 0 : read_integer(hint.at("as_int")),
          value.at("expr_str").get<std::string>()};
}

// JSON has no infinity, so it comes as text.
double read_real(const Json& number) {
  if (!number.is_string()) return number.get<double>();
  return number == "Infinity" ? INFINITY : number == "-Infinity" ? -INFINITY : NAN;
}

// The text has "key,name,class" for each, with semicolons between them.
std::vector<std::string> modules_of(const Json& node) {
  std::vector<std::string> names;
  for (const std::string& each :
       split_text(node.at("metadata").value("nn_module_stack", std::string()), ';')) {
    const std::vector<std::string> parts = split_text(each, ',');
    if (parts.size() > 1 && !parts[1].empty())
      names.push_back(parts[1].substr(0, parts[1].find('@')));
  }
  return names;
}

// "torch.ops.aten.add_.Tensor" is add, in place. Python's own arithmetic on sizes has other names.
void name_op(std::string_view target, ExportedStep& step) {
  constexpr std::string_view aten = "torch.ops.aten.";
  if (!target.starts_with(aten)) {
    step.op = target;
    return;
  }
  target.remove_prefix(aten.size());
  step.op = target.substr(0, target.find('.'));
  step.is_in_place = step.op.ends_with('_') && !step.op.ends_with("__");
  if (step.is_in_place) step.op.pop_back();
  if (step.op == "__iand__" || step.op == "__ior__" || step.op == "__ixor__") {
    step.op.erase(2, 1);
    step.is_in_place = true;
  }
  // It changes no element.
  if (step.op == "detach") step.is_in_place = false;
}

}  // namespace

std::pair<std::string, const Json&> only_member(const Json& choice) {
  if (!choice.is_object() || choice.size() != 1) refuse_exported("a choice has not one member");
  return {choice.begin().key(), choice.front()};
}

std::int64_t read_integer(const Json& number) {
  if (!number.is_number_integer())
    refuse_exported("a {} stands for an integer", number.type_name());
  return number.get<std::int64_t>();
}

ExportedValue GraphReader::read_tensor(const Json& description, const std::string& user) const {
  const std::optional<DType> type = type_numbered(read_integer(description.at("dtype")));
  if (!type) unsupported_["complex, 8-bit or wide unsigned numbers"].insert(user);
  constexpr int strided = 7;
  if (description.at("layout") != strided) unsupported_["sparse tensors"].insert(user);
  ExportedValue value{.is_tensor = true, .type = type.value_or(DType::f32)};
  for (const Json& size : description.at("sizes")) value.sizes.push_back(read_size(size));
  for (const Json& stride : description.at("strides"))
    value.strides.push_back(read_size(stride).example);
  if (value.sizes.size() > Shape::max_rank) unsupported_["more than 8 axes"].insert(user);
  if (value.strides.size() != value.sizes.size())
    refuse_exported("a tensor's strides do not match its sizes");
  return value;
}

ValueId GraphReader::define(const std::string& name, const std::string& user) {
  const Json& tensors = graph_.at("tensor_values");
  program_.values.push_back(tensors.contains(name) ? read_tensor(tensors.at(name), user)
                                                   : ExportedValue{});
  give_name(name, program_.values.size() - 1);
  return program_.values.size() - 1;
}

Argument GraphReader::read_item(std::string_view kind, const Json& item) const {
  if (kind == "as_tensor" || kind == "as_name") {
    const auto name = (kind == "as_name" ? item : item.at("name")).get<std::string>();
    const auto found = names_.find(name);
    if (found == names_.end()) refuse_exported("{} is used before it is made", name);
    return found->second;
  }
  if (kind.starts_with("as_sym_") || kind == "as_optional_tensor") return read_argument(item);
  if (kind == "as_int" || kind == "as_memory_format" || kind == "as_layout")
    return {Scalar(read_integer(item))};
  if (kind == "as_float") return {Scalar(read_real(item))};
  if (kind == "as_bool") return {Scalar(item.get<bool>())};
  if (kind == "as_string") return {item.get<std::string>()};
  if (kind == "as_none" || kind == "as_device") return {};
  const std::optional<DType> type =
      kind == "as_scalar_type" ? type_numbered(read_integer(item)) : std::nullopt;
  // No op takes text in the place of one of the other kinds.
  return type ? Argument{*type} : Argument{std::string(kind)};
}

Argument GraphReader::read_argument(const Json& argument) const {
  const auto [kind, value] = only_member(argument);
  if (!value.is_array()) return read_item(kind, value);
  Argument::List items;
  for (const Json& item : value)
    items.push_back(read_item(std::string_view(kind).substr(0, kind.size() - 1), item));
  return {std::move(items)};
}

void GraphReader::read_results(const Json& argument, ExportedStep& step, const std::string& user) {
  const auto add = [&](const Json& item) {
    const char* key = item.contains("name") ? "name" : "as_name";
    step.results.push_back(item.contains(key) ? std::optional(define(item.at(key), user))
                                              : std::nullopt);
  };
  const Json& value = only_member(argument).second;
  if (!value.is_array()) return add(value);
  for (const Json& item : value) add(item);
}

void GraphReader::read_region(const Json& node, std::size_t graph_at, bool stops_gradients) {
  const Json& given = node.at("inputs");
  const Json& graph = given.at(graph_at).at("arg").at("as_graph").at("graph");
  const auto name_in = [](const Json& argument) {
    const Json& item = only_member(argument).second;
    return item.at(item.contains("name") ? "name" : "as_name").get<std::string>();
  };
  GraphReader inner(graph, program_, unsupported_);
  // A write to an outer tensor leaves that tensor's gradient as it was. So what follows reads the
  // tensor itself, and not the detached one.
  std::map<ValueId, ValueId> outer_of;
  for (std::size_t at = graph_at + 1; const Json& input : graph.at("inputs")) {
    Argument outer = read_argument(given.at(at++).at("arg"));
    if (const auto* tensor = outer.as<Argument::Reference>();
        stops_gradients && tensor != nullptr && program_.values[tensor->value].is_tensor) {
      program_.values.push_back(program_.values[tensor->value]);
      const ValueId detached = program_.values.size() - 1;
      program_.steps.push_back(
          {"detach", {{"self", outer}}, {detached}, modules_of(node), find_op("detach")});
      outer_of[detached] = tensor->value;
      outer = reference_to(detached);
    }
    inner.names_[name_in(input)] = std::move(outer);
  }
  const std::size_t first_step = program_.steps.size();
  inner.read_nodes();
  for (const ExportedStep& step : std::span(program_.steps).subspan(first_step)) {
    const auto written = outer_of.find(step.subject().value_or(0));
    if (step.is_in_place && written != outer_of.end() && !step.results.empty() && step.results[0])
      outer_of[step.results[0].value_or(0)] = written->second;
  }
  Json results = node.at("outputs");
  if (results.size() == 1 && results[0].contains("as_tensors")) {
    const Json listed = results[0].at("as_tensors");
    results = Json::array();
    for (const Json& each : listed) results.push_back({{"as_tensor", each}});
  }
  for (std::size_t at = 0; const Json& output : graph.at("outputs")) {
    const Json& own = results.at(at++);
    if (own.contains("as_none")) continue;
    const Argument result = inner.read_argument(output);
    const auto* tensor = result.as<Argument::Reference>();
    const auto outer = tensor != nullptr ? outer_of.find(tensor->value) : outer_of.end();
    names_[name_in(own)] = outer != outer_of.end() ? reference_to(outer->second) : result;
  }
}

void GraphReader::read_node(const Json& node) {
  const auto target = node.at("target").get<std::string>();
  if (target == "torch.ops.higher_order.wrap_with_set_grad_enabled")
    return read_region(node, 1, !node.at("inputs").at(0).at("arg").at("as_bool").get<bool>());
  // Each op's result has the type that autocast gave it.
  if (target == "torch.ops.higher_order.wrap_with_autocast") return read_region(node, 4, false);

  ExportedStep step{.op = {}, .modules = modules_of(node)};
  const std::string user = step.innermost_module();
  name_op(target, step);
  for (const Json& input : node.at("inputs"))
    step.arguments.emplace_back(input.at("name"), read_argument(input.at("arg")));
  for (const Json& output : node.at("outputs")) read_results(output, step, user);
  step.kind = find_op(step.op);
  if (const std::optional<std::string> lack = what_is_lacking(step, program_.values)) {
    constexpr std::string_view common = "torch.ops.";
    unsupported_[target.substr(target.starts_with(common) ? common.size() : 0) + *lack].insert(
        user);
  }
  if (step.op != "_assert_tensor_metadata") program_.steps.push_back(std::move(step));
}

void GraphReader::read_nodes() {
  for (const Json& node : graph_.at("nodes")) read_node(node);
}

}  // namespace troupe::detail
