// An optimiser for a plain loop. Each worker that holds some of its parameters has a part of it.
#include <algorithm>
#include <set>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "train/optimizer/optimizer_core.hpp"
#include "train/traced_pass.hpp"

namespace troupe {
namespace {

using detail::ModelPart;
using detail::ModelState;

Group holders_of(const std::vector<Parameter>& parameters, const std::vector<Parameter>& buffers) {
  std::vector<Worker> workers;
  for (const std::vector<Parameter>* list : {&parameters, &buffers}) {
    for (const Parameter& each : *list) {
      detail::require_of("Optimizer", !each.initial.is_on_group(),
                         "{} is on a group; train it with a DataParallel that has tensor_workers",
                         each.name);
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
          find(parameter.name, &detail::FlatIndex::find_parameter, "parameter");
      const detail::FlatIndex::Entry& entry = part->index->parameters[number];
      const Tensor master =
          entry.type == DType::f32 ? entry.view(part->master) : part->weight_views[number];
      masters.push_back(has_one_copy() ? master
                                       : detail::read_only(master, detail::trainers_weight));
    }
    note_trained(trained, states, parameters, settings);
  }

  detail::StateReader read(const CheckpointOptions& options) {
    for (const ModelState* part : states) {
      detail::require_of("state",
                         norm(part->index->trained(part->gradient)).item<float>().get() == 0,
                         "gradients have been accumulated; take the step first");
    }
    return core.state(options);
  }

  void restore(const NamedArrays& outline, const detail::ArraySource& source) try {
    const std::lock_guard lock(core.turns.mutex);
    core.restore(outline, source, [&] {
      clear_error();
      drop_gradients();
    });
  } catch (...) {
    // The weights may be partly zeros, so nothing may use them until they are restored.
    for (const ModelState* part : core.is_torn ? states : detail::ModelStates()) {
      part->worker.launch({.name = "restore", .writes = part->all_weights()},
                          detail::failing_with(std::current_exception()));
    }
    throw;
  }

  ClearedError clear_error() {
    ClearedError cleared = clear_step_errors(states);
    core.monitor->forget_failures();
    if (cleared.error) end_passes();
    cleared.intact = cleared.intact && !core.is_torn;
    return cleared;
  }

  /// The model sees the master weights themselves, so users may write them.
  bool has_one_copy() const { return settings.compute == DType::f32; }

  /// Before a step's first `backward`.
  void note_users_writes() {
    for (const detail::WriteCount& writes : gradient_writes)
      has_user_written = has_user_written || writes.has_grown() || writes.may_miss_some();
  }
  void pass_over_own_writes() {
    gradient_writes.clear();
    for (const ModelState* part : states) gradient_writes.emplace_back(part->gradient);
  }

  void end_passes() {
    has_passes = has_user_written = false;
    pass_over_own_writes();
    core.buffers.note_updated();
  }

  /// A step that throws does not count, so no later one may get its gradient.
  void drop_gradients() {
    for (const ModelState* part : states) {
      fill_(part->gradient, 0);
      part->put_buffers_back();
    }
    end_passes();
  }

  void send_step(const Value& rate) {
    detail::WeightUse& use = core.use;
    note_users_writes();
    if (has_user_written || !has_passes || detail::is_freezing()) {
      for (const auto& [part, parameter] : handed_out) use.note(part, parameter);
    }
    use.settle();
    // A program also serves whatever state is restored later.
    use.counts_each = use.counts_each || detail::is_freezing();
    Tensors gradients;
    for (const ModelState* part : states) {
      rate.tensor() != nullptr ? copy_(part->rate, *rate.tensor())
                               : fill_(part->rate, rate.scalar());
      gradients.push_back(part->gradient);
    }
    core.send_whole([&] {
      Tensors used;
      for (const ModelState* part : states)
        used.push_back(use.counts_each ? use.flags(used.size(), part->worker) : Tensor());
      core.update(gradients, used, /*header_size=*/2);
    });
    for (const ModelState* part : states) fill_(part->index->trained(part->gradient), 0);
  }

  void begin_passes() {
    note_users_writes();
    if (std::exchange(has_passes, true)) return;
    if (!detail::is_freezing()) core.buffers.adopt_users_writes();
    core.use.clear();
  }

  template <class Finder>
  std::pair<const ModelState*, std::size_t> find(std::string_view name, Finder finder,
                                                 const char* kind) const {
    for (const ModelState* part : states) {
      if (const std::optional<std::size_t> number = std::invoke(finder, *part->index, name))
        return {part, *number};
    }
    throw Error(ErrorCode::invalid_argument,
                fmt::format("Optimizer: there is no {} named {}", kind, name));
  }

  const detail::Settings settings;
  const Group group;
  const std::vector<ModelPart> parts;
  detail::OptimizerCore core{parts, group, group.workers()[0]};
  const detail::ModelStates& states = core.states;
  Tensors masters;
  detail::TrainedTensors trained;
  /// By part and parameter: the gradients that the user may write at any time.
  std::set<std::pair<std::size_t, std::size_t>> handed_out;
  /// By part. They are reset after the optimiser's own writes to the gradient.
  std::vector<detail::WriteCount> gradient_writes;
  bool has_user_written = false;
  /// `backward` has been called since the last step.
  bool has_passes = false;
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
  const auto [part, number] = own().find(name, &detail::FlatIndex::find_parameter, "parameter");
  return (state_->has_one_copy() ? part->weight_views : part->read_only_views)[number];
}

void Optimizer::set_weight(std::string_view name, const Tensor& values) {
  const std::lock_guard lock(own().core.turns.mutex);
  set_weight_in(state_->parts, name, values);
}

const Tensor& Optimizer::gradient(std::string_view name) const {
  const auto [part, number] = own().find(name, &detail::FlatIndex::find_parameter, "parameter");
  const std::lock_guard lock(state_->core.turns.mutex);
  state_->handed_out.emplace(std::ranges::find(state_->states, part) - state_->states.begin(),
                             number);
  if (state_->gradient_writes.empty()) state_->pass_over_own_writes();
  // Only now does it get memory.
  if (part->index->parameters[number].treatment.frozen) fill_(part->gradient_views[number], 0);
  return part->gradient_views[number];
}

const Tensor& Optimizer::buffer(std::string_view name) const {
  const auto [part, number] = own().find(name, &detail::FlatIndex::find_buffer, "buffer");
  return part->buffer_views[number];
}

Tensors Optimizer::weights() const { return own().masters; }

Weights Optimizer::named_weights() const {
  return name_tensors(own().states, own().has_one_copy());
}

Weights Optimizer::averaged_weights() const {
  const std::lock_guard lock(own().core.turns.mutex);
  NamedTensors all = named_weights().all();
  for (const NamedTensors& part : state_->core.averages()) {
    for (const auto& [name, average] : part) all[name] = average;
  }
  return all;
}

Tensor Optimizer::backward(const std::function<Tensor(const Weights&)>& forward) {
  detail::require_of("Optimizer", forward != nullptr, "the function is empty");
  const std::lock_guard lock(own().core.turns.mutex);
  state_->begin_passes();
  std::vector<std::string> names;
  std::vector<std::size_t> part_of_input;
  std::vector<detail::PassInput> inputs;
  Tensors read_only;
  for (std::size_t number = 0; const ModelState* part : own().states) {
    for (const auto* entries : {&part->index->parameters, &part->index->buffers}) {
      for (const detail::FlatIndex::Entry& entry : *entries)
        inputs.push_back(pass_input(*part, names.emplace_back(entry.name)));
    }
    part_of_input.resize(inputs.size(), number++);
    std::ranges::copy(part->all_weights(), std::back_inserter(read_only));
  }
  detail::TracedPass pass(inputs, read_only, &state_->trained, [&](const Tensors& values) {
    NamedTensors all;
    for (std::size_t i = 0; i < values.size(); ++i) all[names[i]] = values[i];
    return Tensors{forward(std::move(all))};
  });
  pass.check_losses("Optimizer", std::ranges::any_of(inputs, &detail::PassInput::is_traced));
  for (const std::size_t input : pass.reached_inputs())
    state_->core.use.note(part_of_input[input], inputs[input].parameter);
  Tensor total = detail::total_of(pass.pullback.outputs[0]);
  try {
    pass.backward({}, /*adds=*/true);
  } catch (...) {
    // Some of the gradients have been added, and no step may count them.
    for (const ModelState* part : state_->states) {
      part->worker.launch({.name = "backward", .writes = {part->gradient}},
                          detail::failing_with(std::current_exception()));
    }
    throw;
  }
  state_->pass_over_own_writes();
  return total;
}

void Optimizer::step(const Value& rate) {
  const Tensor* given = rate.tensor();
  if (given == nullptr) own().settings.check_rate(rate.scalar().real());
  detail::require_of("Optimizer",
                     given == nullptr || (given->rank() == 0 && given->dtype() == DType::f32),
                     "the rate must be a number or an f32 scalar");
  const std::lock_guard lock(own().core.turns.mutex);
  state_->core.refuse_if_torn("step");
  try {
    state_->core.monitor->before_step();
    state_->send_step(rate);
  } catch (...) {
    state_->drop_gradients();
    throw;
  }
  state_->end_passes();
  state_->core.turns.note_step();
  state_->core.monitor->after_step();
}

Future<OptimizerStats> Optimizer::stats() const {
  const std::lock_guard lock(own().core.turns.mutex);
  return state_->core.stats();
}

ClearedError Optimizer::clear_error() {
  const std::lock_guard lock(own().core.turns.mutex);
  return state_->clear_error();
}

NamedArrays Optimizer::state() const {
  const std::lock_guard lock(own().core.turns.mutex);
  return state_->read({}).all();
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the optimiser.
void Optimizer::restore(const NamedArrays& state) {
  detail::Checkpoints::of(*this).restore(state,
                                         [&](const std::string& name) { return state.at(name); });
}

detail::Checkpoints::Subject detail::Checkpoints::of(const Optimizer& optimizer) {
  Optimizer::State& own = optimizer.own();
  return {own.core, std::bind_front(&Optimizer::State::read, &own),
          std::bind_front(&Optimizer::State::restore, &own)};
}

}  // namespace troupe
