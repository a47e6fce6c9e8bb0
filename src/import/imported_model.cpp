// The public face of an imported model, and its weights.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "import/passes.hpp"
#include "import/read_program.hpp"
#include "import/runner.hpp"
#include "import/stages.hpp"

namespace troupe {
namespace {

using detail::ExportedProgram;
using detail::ExportedValue;
using detail::ExportedWeight;
using detail::refuse_exported;

Shape example_shape(const ExportedValue& value) {
  Shape shape;
  for (const detail::ExportedSize& size : value.sizes) shape.push_back(size.example);
  return shape;
}

ExportedProgram prepared_program(const detail::Archive& archive) {
  ExportedProgram program = read_program(archive);
  if (program.outputs.empty()) archive.file().fail("the model returns no tensor");
  try {
    settle_writes(program);
  } catch (const Error& error) {
    archive.file().fail(error.what());
  }
  rewrite_layers(program);
  rewrite_masks(program);
  mark_dropped_paths(program);
  drop_unused_steps(program);
  return program;
}

std::vector<std::size_t> numbers_below(std::size_t count) {
  std::vector<std::size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// In row-major order. It shares the file's memory if that has them so.
HostArray values_of(const ExportedWeight& weight, const Shape& shape, DType type,
                    const std::shared_ptr<std::byte>& entry) {
  const std::size_t size = size_of(type);
  if (shape.count() == 0) return {shape, type};
  std::byte* first = entry.get() + (weight.offset * size);
  std::int64_t run = 1;
  int outer = shape.rank();
  for (; outer > 0 && (shape[outer - 1] == 1 || weight.strides[outer - 1] == run); --outer)
    run *= shape[outer - 1];
  if (outer == 0 && reinterpret_cast<std::uintptr_t>(first) % size == 0 && type != DType::boolean)
    return {std::shared_ptr<void>(entry, first), shape, type};
  HostArray copy(shape, type);
  for (std::int64_t done = 0; done < shape.count(); done += run) {
    std::int64_t offset = 0, left = done / run;
    for (int axis = outer - 1; axis >= 0; left /= shape[axis--])
      offset += left % shape[axis] * weight.strides[axis];
    std::memcpy(&copy.bytes()[done * size], first + (offset * size), run * size);
  }
  for (std::byte& each : type == DType::boolean ? copy.bytes() : std::span<std::byte>())
    each = each == std::byte{0} ? std::byte{0} : std::byte{1};
  return copy;
}

}  // namespace

struct ImportedModel::State {
  explicit State(const std::string& path) : archive(path) {
    for (const auto& [value, name] : program.inputs) {
      const ExportedValue& own = program.values[value];
      Input& input = inputs.emplace_back(Input{name, own.type, example_shape(own), {}});
      for (const detail::ExportedSize& size : own.sizes)
        input.is_dynamic.push_back(!size.is_fixed());
    }
  }

  std::vector<Parameter> stored(bool wants_parameters) const {
    const std::shared_ptr<std::byte> mapped = archive.map();
    // Several may lie in one entry, whose checksum is worked out once.
    std::map<std::string, std::shared_ptr<std::byte>> entries;
    std::vector<Parameter> all;
    for (const ExportedWeight& weight : program.weights) {
      if (weight.is_parameter != wants_parameters) continue;
      if (!entries.contains(weight.entry))
        entries[weight.entry] = archive.bytes(weight.entry, mapped);
      const ExportedValue& value = program.values[weight.value];
      all.push_back({weight.names[0],
                     values_of(weight, example_shape(value), value.type, entries[weight.entry])});
    }
    return all;
  }

  NamedArrays state_dict(const std::function<HostArray(const ExportedWeight&)>& values) const {
    NamedArrays all;
    for (const ExportedWeight& weight : program.weights) {
      if (!weight.is_in_state_dict) continue;
      const HostArray own = values(weight);
      for (const std::string& name : weight.names) all[name] = own;
    }
    return all;
  }

  NamedArrays state_dict(const NamedArrays& trainers) const {
    return state_dict([&](const ExportedWeight& weight) {
      for (const char* kind : {"weights.", "buffers."}) {
        if (const auto found = trainers.find(kind + weight.names[0]); found != trainers.end())
          return found->second;
      }
      refuse_exported(
          "state_dict: the trainer has no {}; give it the model's parameters() and buffers()",
          weight.names[0]);
    });
  }

  const detail::Archive archive;
  const ExportedProgram program = prepared_program(archive);
  const detail::Runner runner{program, numbers_below(program.steps.size()), program.outputs};
  std::vector<Input> inputs;
};

ImportedModel import_model(const std::string& path) {
  return ImportedModel(std::make_shared<const ImportedModel::State>(path));
}

const ImportedModel::State& ImportedModel::state() const {
  if (!state_) refuse_exported("ImportedModel: this handle has been moved from");
  return *state_;
}

const std::vector<ImportedModel::Input>& ImportedModel::inputs() const { return state().inputs; }
std::vector<Parameter> ImportedModel::parameters() const { return state().stored(true); }
std::vector<Parameter> ImportedModel::buffers() const { return state().stored(false); }

Weights ImportedModel::weights(const Group& group, std::optional<DType> type) const {
  if (!is_floating(type.value_or(DType::f32)))
    refuse_exported("ImportedModel: it cannot compute in {}; use a floating type",
                    to_string(type.value_or(DType::f32)));
  NamedTensors all;
  for (const auto& [name, initial] : parameters()) {
    const Tensor own = replicate(*initial.on_host(), group);
    all[name] = type && is_floating(own.dtype()) ? detail::OpCall::converted(own, *type) : own;
  }
  for (const auto& [name, initial] : buffers()) all[name] = replicate(*initial.on_host(), group);
  return all;
}

Tensors ImportedModel::operator()(const Weights& weights, const Tensors& inputs) const {
  const detail::Runner& runner = state().runner;
  return detail::as_outputs(runner.run(runner.take_inputs(inputs), weights, inputs));
}

std::vector<DataParallel::Layer> ImportedModel::layers(const std::vector<std::string>& cuts,
                                                       const Loss& loss) const {
  return detail::cut_into_layers({state_, &state().program}, cuts, loss);
}

NamedArrays ImportedModel::state_dict(const Weights& weights) const {
  return state().state_dict(
      [&](const ExportedWeight& weight) { return weights[weight.names[0]].download().get(); });
}
NamedArrays ImportedModel::state_dict(const DataParallel& trainer) const {
  return state().state_dict(trainer.state());
}
NamedArrays ImportedModel::state_dict(const Optimizer& optimizer) const {
  return state().state_dict(optimizer.state());
}

Server ImportedModel::serve(const Server::Replicas& replicas, const Weights& weights,
                            ServerOptions options, std::vector<ServerInput> inputs) const {
  for (const Input& each : inputs.empty() ? state().inputs : std::vector<Input>()) {
    if (each.shape.rank() == 0)
      refuse_exported("serve: the input {} has no axis for the batch", each.name);
    inputs.push_back({Shape(std::vector(each.shape.begin() + 1, each.shape.end())), each.dtype});
  }
  std::vector<std::string> names;
  Tensors listed;
  for (const auto& [name, weight] : weights.all()) {
    names.push_back(name);
    listed.push_back(weight);
  }
  const auto model = [own = *this, names](const Tensors& copies, const Tensors& batch) {
    NamedTensors named;
    for (std::size_t i = 0; i < names.size(); ++i) named[names[i]] = copies[i];
    return own(std::move(named), batch);
  };
  return {replicas, std::move(inputs), listed, Server::Model(model), std::move(options)};
}

}  // namespace troupe
