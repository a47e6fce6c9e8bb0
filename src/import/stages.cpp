// A layer hands on every value that a later one reads, and then the shard's other tensors. A size
// travels as the shape of an empty tensor, and each layer repeats the arithmetic on sizes.
#include "import/stages.hpp"

#include <algorithm>
#include <set>

#include "import/op_table.hpp"
#include "import/runner.hpp"

namespace troupe::detail {
namespace {

bool names_module(const std::string& pattern, const std::string& module) {
  return std::ranges::equal(
      split_text(pattern, '.'), split_text(module, '.'),
      [](const auto& wanted, const auto& part) { return wanted == "*" || wanted == part; });
}

// Each layer's first step, and the last one's end.
std::vector<std::size_t> layer_starts(const ExportedProgram& program,
                                      const std::vector<std::string>& cuts) {
  std::map<std::string, std::size_t> firsts;
  for (std::size_t at = 0; at < program.steps.size(); ++at) {
    for (const std::string& module : program.steps[at].modules) firsts.emplace(module, at);
  }
  std::set<std::size_t> starts{0};
  for (const std::string& pattern : cuts) {
    bool is_found = false;
    for (const auto& [module, at] : firsts) {
      if (!names_module(pattern, module)) continue;
      starts.insert(at);
      is_found = true;
    }
    if (!is_found)
      refuse_exported(
          "ImportedModel: {} names no module that the model calls; for the items of a list, write "
          "{}.*",
          pattern, pattern);
  }
  std::vector all(starts.begin(), starts.end());
  all.push_back(program.steps.size());
  return all;
}

bool is_size_arithmetic(const ExportedProgram& program, const ExportedStep& step) {
  bool reads_tensor = false;
  step.for_each_operand(
      [&](ValueId value) { reads_tensor = reads_tensor || program.values[value].is_tensor; });
  return !reads_tensor && step.results.size() == 1 &&
         !program.values[step.results[0].value_or(0)].is_tensor;
}

struct ImportedLayer {
  static Tensors hand_on(const std::vector<Computed>& results, const Group& group) {
    Tensors carried;
    for (const Computed& each : results) {
      const Scalar* size = std::get_if<Scalar>(&each);
      carried.push_back(size != nullptr ? group.empty({0, size->integer()}, DType::u8)
                                        : std::get<Tensor>(each));
    }
    return carried;
  }

  LayerOutputs operator()(const Weights& weights, const Tensors& given) const {
    const std::size_t count =
        std::min(is_first ? program->inputs.size() : taken.size(), given.size());
    const Tensors own(given.begin(), given.begin() + static_cast<std::ptrdiff_t>(count)),
        others(given.begin() + static_cast<std::ptrdiff_t>(count), given.end());
    std::vector<Computed> values =
        is_first ? runner.take_inputs(own) : std::vector<Computed>(program->values.size());
    for (std::size_t i = 0; !is_first && i < count; ++i)
      values[taken[i]] =
          program->values[taken[i]].is_tensor ? Computed(own[i]) : Scalar(own[i].size(1));
    const std::vector<Computed> results = runner.run(std::move(values), weights, given);
    if (loss) return loss(as_outputs(results), others);
    Tensors carried = hand_on(results, given.at(0).group());
    carried.insert(carried.end(), others.begin(), others.end());
    return carried;
  }

  std::shared_ptr<const ExportedProgram> program;
  Runner runner;
  std::vector<ValueId> taken;
  bool is_first;
  /// Only the last has it.
  ImportedModel::Loss loss;
};

// The steps from `begin` to `end`, after the earlier arithmetic that they need. `needed` has what
// later layers read, and becomes what this one takes.
std::vector<std::size_t> steps_of_layer(const ExportedProgram& program, std::size_t begin,
                                        std::size_t end, std::set<ValueId>& needed) {
  std::vector<std::size_t> steps;
  for (std::size_t at = end; at-- > 0;) {
    const ExportedStep& step = program.steps[at];
    if (at < begin &&
        (!is_size_arithmetic(program, step) || !needed.contains(step.results[0].value_or(0))))
      continue;
    for (const std::optional<ValueId>& result : step.results) {
      if (result) needed.erase(*result);
    }
    step.for_each_operand([&](ValueId value) { needed.insert(value); });
    steps.push_back(at);
  }
  for (const ExportedWeight& weight : program.weights) needed.erase(weight.value);
  std::ranges::reverse(steps);
  return steps;
}

}  // namespace

std::vector<DataParallel::Layer> cut_into_layers(
    const std::shared_ptr<const ExportedProgram>& program, const std::vector<std::string>& cuts,
    const ImportedModel::Loss& loss) {
  if (!loss) refuse_exported("ImportedModel: the loss is empty");
  const std::vector<std::size_t> starts = layer_starts(*program, cuts);
  std::vector<DataParallel::Layer> layers(starts.size() - 1);
  std::vector<bool> is_named(program->weights.size());
  std::vector<ValueId> given = program->outputs;
  for (std::size_t number = layers.size(); number-- > 0;) {
    std::set needed(given.begin(), given.end());
    Runner runner(*program, steps_of_layer(*program, starts[number], starts[number + 1], needed),
                  given);
    given.assign(needed.begin(), needed.end());
    if (number != 0 && std::ranges::any_of(
                           given, [&](ValueId value) { return program->values[value].is_written; }))
      refuse_exported(
          "ImportedModel: a tensor that is written in place crosses the cut before {}; cut "
          "elsewhere",
          program->steps[starts[number]].modules.back());
    std::set used(runner.weights().begin(), runner.weights().end());
    for (std::size_t weight = 0; weight < is_named.size(); ++weight) {
      if (!used.contains(weight) && (number != 0 || is_named[weight])) continue;
      is_named[weight] = true;
      layers[number].weights.push_back(program->weights[weight].names[0]);
    }
    layers[number].forward = ImportedLayer{program, std::move(runner), given, number == 0,
                                           number + 1 == layers.size() ? loss : nullptr};
  }
  return layers;
}

}  // namespace troupe::detail
