// The archive's parts, the graph's signature, and where the weights lie.
#include "import/read_program.hpp"

#include <algorithm>
#include <ranges>

#include <fmt/ranges.h>

#include "import/graph_reader.hpp"
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

constexpr int known_schema = 8;

// The name of the one exported program. For another kind of archive, it says what to do.
std::string program_name(const Archive& archive) {
  const auto fail = [&](const char* why) { archive.file().fail(why); };
  if (archive.has("constants.pkl"))
    fail(
        "it is a TorchScript file; export the module with torch.export, and torch.export.save "
        "that");
  if (archive.has("data.pkl"))
    fail(
        "it is from torch.save, and has no graph; load it in PyTorch, export the module with "
        "torch.export, and torch.export.save that");
  std::vector<std::string> found;
  for (const std::string& name : archive.names()) {
    if (name.starts_with("models/") && name.ends_with(".json"))
      found.push_back(name.substr(7, name.size() - 12));
  }
  const bool is_old = found.empty()
                          ? archive.has("serialized_exported_program.json")
                          : !archive.has("data/weights/" + found[0] + "_weights_config.json");
  if (is_old) fail("its weights are pickled; export the module again with PyTorch 2.9 or later");
  if (found.size() != 1)
    archive.file().fail(fmt::format(
        "it has {} exported programs; write one with torch.export.save, and not with AOTInductor",
        found.size()));
  if (archive.has("byteorder") && archive.text("byteorder") != "little")
    fail("it is from a big-endian machine; export it again on another");
  return found[0];
}

Json json_in(const Archive& archive, const std::string& name) {
  Json json = parse_json(archive.file(), archive.text(name));
  if (!json.is_object()) refuse_exported("{} is not JSON", name);
  return json;
}

class SignatureReader {
 public:
  SignatureReader(const Archive& archive, const std::string& name, const Json& graph)
      : archive_(archive), graph_(graph, program, unsupported) {
    for (const char* kind : {"weights", "constants"}) {
      const std::string folder = fmt::format("data/{}/", kind),
                        list = fmt::format("{}{}_{}_config.json", folder, name, kind);
      if (!archive.has(list)) continue;
      const Json all = json_in(archive, list);
      for (const auto& [own, payload] : all.at("config").items()) stored_[own] = {folder, payload};
    }
  }

  void read(const Json& module) {
    const Json &signature = module.at("signature"), &outputs = signature.at("output_specs");
    for (const Json& input : signature.at("input_specs")) read_input(input);
    graph_.read_nodes();
    for (const Json& output : outputs) read_output(output);
    note_used_positions();
  }

  ExportedProgram program;
  Unsupported unsupported;

 private:
  void read_input(const Json& choice) {
    const auto [kind, spec] = only_member(choice);
    if (kind == "user_input" && spec.at("arg").contains("as_tensor")) {
      const auto name = spec.at("arg").at("as_tensor").at("name").get<std::string>();
      program.inputs.push_back({graph_.define(name, "the input " + name), name});
      if (!program.values.back().is_tensor) refuse_exported("the input {} is no tensor", name);
    } else if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
      read_weight(spec.at("arg").at("name"), spec.at(kind + "_name"), kind == "parameter",
                  kind == "parameter" || spec.value("persistent", false), kind == "buffer");
    } else if (kind != "constant_input" && !spec.at("arg").contains("as_none")) {
      archive_.file().fail(
          "an input is a dynamic number or an object; pass a tensor, or fix it at the export");
    }
  }

  void read_weight(const std::string& placeholder, const std::string& name, bool is_parameter,
                   bool is_in_state_dict, bool is_buffer) {
    const auto found = stored_.find(name);
    if (found == stored_.end()) refuse_exported("it has no values for {}", name);
    const auto& [folder, payload] = found->second;
    if (payload.at("use_pickle") != false)
      archive_.file().fail(fmt::format(
          "{} is pickled, as a tensor's subclass is; make it a plain tensor, and export again",
          name));
    const Json& description = payload.at("tensor_meta");
    ExportedValue value = graph_.read_tensor(description, name);
    ExportedWeight weight{program.values.size(),
                          {name},
                          is_parameter,
                          is_in_state_dict,
                          is_parameter && description.at("requires_grad") == false,
                          folder + payload.at("path_name").get<std::string>(),
                          read_integer(description.at("storage_offset").at("as_int")),
                          value.strides,
                          is_buffer};
    if (unsupported.empty()) require_within_entry(weight, value);
    const std::string place =
        fmt::format("{} {} {} {} {}", weight.entry, weight.offset, description.at("sizes").dump(),
                    weight.strides, is_parameter);
    const auto [known, is_new] = by_place_.emplace(place, program.weights.size());
    if (is_new) {
      program.values.push_back(std::move(value));
      program.weights.push_back(std::move(weight));
    } else {
      program.weights[known->second].names.push_back(name);
    }
    graph_.give_name(placeholder, program.weights[known->second].value);
  }

  // In floating point, which cannot overflow, and is exact for any entry that exists.
  void require_within_entry(const ExportedWeight& weight, const ExportedValue& value) const {
    auto last = static_cast<double>(weight.offset), count = 1.0;
    bool is_sound = weight.offset >= 0;
    for (std::size_t axis = 0; axis < value.sizes.size(); ++axis) {
      const auto size = static_cast<double>(value.sizes[axis].example);
      is_sound = is_sound && value.sizes[axis].is_fixed() && size >= 0 && weight.strides[axis] >= 0;
      last += (size - 1) * static_cast<double>(weight.strides[axis]);
      count *= size;
    }
    const std::uint64_t elements = archive_.size_of(weight.entry) / size_of(value.type);
    const auto room = static_cast<double>(elements);
    // A buffer may be a broadcast.
    constexpr double most_repeated = 0x1p28;
    if (!is_sound || (count != 0 && last >= room) || count > std::max(room, most_repeated))
      refuse_exported("{} does not fit its entry", weight.names[0]);
  }

  // A graph with no ops in place gives the new values of buffers as further outputs.
  void read_output(const Json& choice) {
    const auto [kind, spec] = only_member(choice);
    if (kind == "user_output") {
      graph_.read_argument(spec.at("arg")).for_each_value([&](ValueId value) {
        if (program.values[value].is_tensor) program.outputs.push_back(value);
      });
    } else if (kind == "buffer_mutation") {
      const auto buffer = std::ranges::find_if(program.weights, [&, &own = spec](const auto& each) {
        return std::ranges::count(each.names, own.at("buffer_name").get<std::string>()) != 0;
      });
      if (buffer == program.weights.end()) refuse_exported("it writes a buffer that it lacks");
      program.values.push_back(program.values[buffer->value]);
      program.steps.push_back(
          {.op = "copy",
           .arguments = {{"self", reference_to(buffer->value)},
                         {"src", graph_.read_argument({{"as_tensor", spec.at("arg")}})}},
           .results = {program.values.size() - 1},
           .kind = find_op("copy"),
           .is_in_place = true});
    } else if (kind != "user_input_mutation") {
      unsupported["an output that is a " + kind].insert(top_module);
    }
  }

  // A pool's positions are among its results even where nothing asks for them.
  void note_used_positions() {
    std::set<ValueId> used(program.outputs.begin(), program.outputs.end());
    for (const ExportedStep& step : program.steps | std::views::reverse) {
      step.for_each_operand([&](ValueId value) { used.insert(value); });
      if (step.op.find("max_pool") != std::string::npos && step.results.size() > 1 &&
          step.results[1] && used.contains(step.results[1].value_or(0)))
        unsupported["a pool with return_indices"].insert(step.innermost_module());
    }
  }

  const Archive& archive_;
  GraphReader graph_;
  /// By name: the folder, and the description.
  std::map<std::string, std::pair<std::string, Json>> stored_;
  std::map<std::string, std::size_t> by_place_;
};

// `from_torch` writes the notes.
void read_what_was_lost(const Archive& archive, const Json& whole, ExportedProgram& program) {
  if (whole.value("verifiers", Json::array()) == Json::array({"ATEN"}))
    program.why_no_gradient =
        "run_decompositions has taken any detach and no_grad out of it; export it without that";
  if (!archive.has("extra/troupe.json")) return;
  const Json notes = json_in(archive, "extra/troupe.json");
  notes.at("not_one").get_to(program.not_one);
  if (const auto names = notes.at("own_backward").get<std::vector<std::string>>(); !names.empty())
    program.why_no_gradient = fmt::format(
        "the export has lost the backward method of {}; write that with plain ops and detach",
        fmt::join(names, ", "));
}

std::string listed(const Unsupported& unsupported) {
  std::string text = "troupe cannot run these parts of the model; write them with other ops:";
  for (const auto& [what, users] : unsupported) {
    constexpr std::size_t shown = 3;
    text += fmt::format("\n  {}, in {}", what, fmt::join(users | std::views::take(shown), ", "));
    if (users.size() > shown) text += fmt::format(" and {} more", users.size() - shown);
  }
  return text;
}

}  // namespace

ExportedProgram read_program(const Archive& archive) {
  const std::string name = program_name(archive);
  std::string damage;
  try {
    const Json whole = json_in(archive, "models/" + name + ".json");
    if (const std::int64_t schema = read_integer(whole.at("schema_version").at("major"));
        schema != known_schema)
      archive.file().fail(fmt::format(
          "it has version {} of PyTorch's schema, and troupe reads version {}; export it with "
          "PyTorch 2.9 to 2.13, or upgrade troupe",
          schema, known_schema));
    SignatureReader reader(archive, name, whole.at("graph_module").at("graph"));
    reader.read(whole.at("graph_module"));
    if (!reader.unsupported.empty()) archive.file().fail(listed(reader.unsupported));
    const auto bound = [](const Json& number) {
      return number.is_null() ? std::nullopt : std::optional(read_integer(number));
    };
    for (const auto& [symbol, range] : whole.at("range_constraints").items())
      reader.program.ranges.push_back(
          {symbol, bound(range.at("min_val")), bound(range.at("max_val"))});
    reader.program.guards = whole.value("guards_code", std::vector<std::string>());
    read_what_was_lost(archive, whole, reader.program);
    return std::move(reader.program);
  } catch (const Json::exception& error) {
    damage = error.what();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::file) throw;
    damage = error.what();
  }
  archive.file().fail(fmt::format("it is damaged ({}); export it again", damage));
}

}  // namespace troupe::detail
