// An optimiser for a plain loop. Each worker that holds some of its parameters has a part of it.
#include <algorithm>

#include <troupe/troupe.hpp>

#include "train/saved_state.hpp"
#include "train/skip_warnings.hpp"
#include "train/traced_pass.hpp"
#include "train/update.hpp"

namespace troupe {
namespace {

using detail::ModelPart;
using detail::ModelState;

Group holders_of(const std::vector<Parameter>& parameters, const std::vector<Parameter>& buffers) {
  std::vector<Worker> workers;
  for (const std::vector<Parameter>* list : {&parameters, &buffers}) {
    for (const Parameter& each : *list) {
      if (std::ranges::count(workers, each.initial.worker()) == 0)
        workers.push_back(each.initial.worker());
    }
  }
  std::ranges::sort(workers, {}, &Worker::index);
  return workers;
}

std::vector<ModelPart> parts_on(const Group& group, const detail::Settings& settings,
                                const std::vector<Parameter>& parameters,
                                const std::vector<Parameter>& buffers) {
  std::vector<ModelPart> parts;
  for (const Worker& worker : group.workers()) {
    const auto own = [&](std::vector<Parameter> list) {
      std::erase_if(list, [&](const Parameter& each) { return each.initial.worker() != worker; });
      return list;
    };
    parts.emplace_back(worker, settings, own(parameters), own(buffers));
  }
  return parts;
}

}  // namespace

struct Optimizer::State {
  State(const std::vector<Parameter>& parameters, const OptimizerOptions& options)
      : settings("Optimizer", parameters, options),
        group(holders_of(parameters, options.buffers)),
        parts(parts_on(group, settings, parameters, options.buffers)) {
    for (const Parameter& parameter : parameters) {
      const auto [part, number] =
          find(parameter.name, &detail::FlatLayout::find_parameter, "parameter");
      masters.push_back(part->layout->parameters[number].view(part->master));
    }
  }

  template <class Finder>
  std::pair<const ModelState*, std::size_t> find(std::string_view name, Finder finder,
                                                 const char* kind) const {
    for (const ModelState* part : states) {
      if (const std::optional<std::size_t> number = std::invoke(finder, *part->layout, name))
        return {part, *number};
    }
    throw Error(ErrorCode::invalid_argument,
                fmt::format("Optimizer: there is no {} named {}", kind, name));
  }

  const detail::Settings settings;
  const Group group;
  const std::vector<ModelPart> parts;
  const detail::ModelStates states = copies_of(parts);
  Tensors masters;
  detail::SkipWarnings warnings{states[0]};
};

Optimizer::Optimizer(const std::vector<Parameter>& parameters, const OptimizerOptions& options)
    : state_(std::make_unique<State>(parameters, options)) {}
Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

Optimizer::State& Optimizer::own() const {
  detail::require_of("Optimizer", state_ != nullptr, "it has been moved from");
  return *state_;
}

const Tensor& Optimizer::weight(std::string_view name) const {
  const auto [part, number] = own().find(name, &detail::FlatLayout::find_parameter, "parameter");
  return part->weight_views[number];
}

const Tensor& Optimizer::gradient(std::string_view name) const {
  const auto [part, number] = own().find(name, &detail::FlatLayout::find_parameter, "parameter");
  // Only now does it get memory.
  if (part->layout->parameters[number].treatment.frozen) fill_(part->gradient_views[number], 0);
  return part->gradient_views[number];
}

const Tensor& Optimizer::buffer(std::string_view name) const {
  const auto [part, number] = own().find(name, &detail::FlatLayout::find_buffer, "buffer");
  return part->buffer_views[number];
}

Tensors Optimizer::weights() const { return own().masters; }

Weights Optimizer::named_weights() const { return name_tensors(own().states); }

Tensor Optimizer::backward(const std::function<Tensor(const Weights&)>& forward) {
  detail::require_of("Optimizer", forward != nullptr, "the function is empty");
  std::vector<std::string> names;
  std::vector<detail::PassInput> inputs;
  Tensors read_only;
  for (const ModelState* part : own().states) {
    for (const auto* entries : {&part->layout->parameters, &part->layout->buffers}) {
      for (const detail::FlatLayout::Entry& entry : *entries)
        inputs.push_back(pass_input(*part, names.emplace_back(entry.name)));
    }
    read_only.insert(read_only.end(), {part->compute, part->master});
  }
  detail::TracedPass pass(inputs, read_only, [&](const Tensors& values) {
    NamedTensors all;
    for (std::size_t i = 0; i < values.size(); ++i) all[names[i]] = values[i];
    return Tensors{forward(std::move(all))};
  });
  pass.check_losses("Optimizer", std::ranges::any_of(inputs, &detail::PassInput::is_traced));
  Tensor total = detail::total_of(pass.pullback.outputs[0]);
  try {
    pass.backward({}, /*adds=*/true);
  } catch (...) {
    // Some of the gradients have been added, and no step may count them.
    for (const ModelState* part : state_->states) {
      part->worker.launch({.name = "backward", .writes = {part->gradient}},
                          [cause = std::current_exception()](LaunchContext& /*context*/) {
                            std::rethrow_exception(cause);
                          });
    }
    throw;
  }
  return total;
}

void Optimizer::step(const Value& rate) {
  const Tensor* given = rate.tensor();
  if (given == nullptr) own().settings.check_rate(rate.scalar().real());
  detail::require_of("Optimizer",
                     given == nullptr || (given->rank() == 0 && given->dtype() == DType::f32),
                     "the rate must be a number or an f32 scalar");
  std::vector<detail::Update> updates;
  for (const ModelState* part : own().states) {
    given != nullptr ? copy_(part->rate, *given) : fill_(part->rate, rate.scalar());
    updates.emplace_back(*part, part->gradient);
  }
  if (updates.size() > 1) join_updates(state_->group, updates);
  for (const detail::Update& update : updates) {
    update.apply();
    fill_(update.model->layout->trained(update.gradient), 0);
  }
  state_->warnings.note_step();
}

Future<OptimizerStats> Optimizer::stats() const {
  own().warnings.look();
  return state_->states[0]->stats();
}

ClearedError Optimizer::clear_error() { return clear_step_errors(own().states); }

NamedArrays Optimizer::state() const {
  own().warnings.look();
  NamedArrays state = save_state(state_->parts);
  std::vector<Generator> generators;
  for (const ModelState* part : state_->states) generators.push_back(part->worker.generator());
  state["generators"] = detail::generator_rows(generators);
  return state;
}

void Optimizer::restore(const NamedArrays& state) {
  const detail::Restoration saved(state, own().parts);
  state_->warnings.look();
  clear_error();
  saved.load();
  state_->warnings.restart_from(saved.skipped_steps());
  for (std::size_t i = 0; i < state_->states.size(); ++i) {
    fill_(state_->states[i]->gradient, 0);
    state_->states[i]->worker.set_generator(saved.generator_of(i));
  }
}

}  // namespace troupe
