// An optimiser for a plain loop. Each worker that holds some of its parameters has a part of it.
#include <algorithm>

#include <troupe/troupe.hpp>

#include "train/saved_state.hpp"
#include "train/skip_warnings.hpp"
#include "train/traced_pass.hpp"
#include "train/update.hpp"

namespace troupe {
namespace {

using detail::ModelState;

std::vector<ModelState> make_parts(const std::vector<Parameter>& parameters,
                                   const OptimizerOptions& options) {
  const detail::Settings settings("Optimizer", parameters, options);
  std::vector<Worker> workers;
  for (const std::vector<Parameter>* list : {&parameters, &options.buffers}) {
    for (const Parameter& each : *list) {
      if (std::ranges::count(workers, each.initial.worker()) == 0)
        workers.push_back(each.initial.worker());
    }
  }
  std::ranges::sort(workers, {}, &Worker::index);
  const Group group(workers);
  std::vector<ModelState> parts;
  for (const Worker& worker : group.workers()) {
    const auto own = [&](std::vector<Parameter> list) {
      std::erase_if(list, [&](const Parameter& each) { return each.initial.worker() != worker; });
      return list;
    };
    const std::vector<Parameter> weights = own(parameters), buffers = own(options.buffers);
    const ModelState& part = parts.emplace_back(
        worker, std::make_shared<const detail::FlatLayout>(settings, weights, buffers));
    part.initialise(weights, buffers);
    part.refresh();
  }
  return parts;
}

// Gives every part the norm over all, and a latch that is set if any is.
void examine_together(std::span<const ModelState> parts, Tensors& norms) {
  Tensors sums;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Tensor& sum = sums.emplace_back(parts[i].worker.empty({2}, DType::f64));
    const Tensor wide = cast(norms[i], DType::f64);
    mul(wide, wide, into(select(sum, 0, 0)));
    copy_(select(sum, 0, 1), parts[i].latch);
  }
  all_reduce(sums);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    norms[i] = cast(sqrt(select(sums[i], 0, 0)), DType::f32);
    copy_(parts[i].latch, select(sums[i], 0, 1) != 0);
  }
}

}  // namespace

struct Optimizer::State {
  State(const std::vector<Parameter>& parameters, const OptimizerOptions& options)
      : parts(make_parts(parameters, options)) {
    for (const Parameter& parameter : parameters) {
      const auto [part, number] =
          find(parameter.name, &detail::FlatLayout::find_parameter, "parameter");
      masters.push_back(part->layout->parameters[number].view(part->master));
    }
  }

  template <class Finder>
  std::pair<const ModelState*, std::size_t> find(std::string_view name, Finder finder,
                                                 const char* kind) const {
    for (const ModelState& part : parts) {
      if (const std::optional<std::size_t> number = std::invoke(finder, *part.layout, name))
        return {&part, *number};
    }
    throw Error(ErrorCode::invalid_argument,
                fmt::format("Optimizer: there is no {} named {}", kind, name));
  }

  const std::vector<ModelState> parts;
  Tensors masters;
  detail::SkipWarnings warnings{parts.data()};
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

Weights Optimizer::named_weights() const { return name_tensors(own().parts); }

Tensor Optimizer::backward(const std::function<Tensor(const Weights&)>& forward) {
  detail::require_of("Optimizer", forward != nullptr, "the function is empty");
  detail::TracedPass pass(own().parts, forward);
  Tensor total = detail::total_of(pass.result());
  try {
    pass.backward(/*adds=*/true);
  } catch (...) {
    // Some of the gradients have been added, and no step may count them.
    for (const ModelState& part : own().parts) {
      part.worker.launch({.name = "backward", .writes = {part.gradient}},
                         [cause = std::current_exception()](LaunchContext& /*context*/) {
                           std::rethrow_exception(cause);
                         });
    }
    throw;
  }
  return total;
}

void Optimizer::step(const Value& rate) {
  const std::vector<ModelState>& parts = own().parts;
  const Tensor* given = rate.tensor();
  if (given == nullptr) parts[0].layout->settings.check_rate(rate.scalar().real());
  detail::require_of("Optimizer",
                     given == nullptr || (given->rank() == 0 && given->dtype() == DType::f32),
                     "the rate must be a number or an f32 scalar");
  Tensors norms;
  for (const ModelState& part : parts) {
    given != nullptr ? copy_(part.rate, *given) : fill_(part.rate, rate.scalar());
    norms.push_back(examine_gradient(part));
  }
  if (parts.size() > 1) examine_together(parts, norms);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    update_weights(parts[i], norms[i]);
    fill_(parts[i].layout->trained(parts[i].gradient), 0);
  }
  state_->warnings.note_step();
}

Future<OptimizerStats> Optimizer::stats() const {
  own().warnings.look();
  return state_->parts[0].stats();
}

ClearedError Optimizer::clear_error() { return clear_step_errors(own().parts); }

NamedArrays Optimizer::state() const {
  own().warnings.look();
  NamedArrays state = save_state(state_->parts);
  std::vector<Generator> generators;
  for (const ModelState& part : state_->parts) generators.push_back(part.worker.generator());
  state["generators"] = detail::generator_rows(generators);
  return state;
}

void Optimizer::restore(const NamedArrays& state) {
  const std::vector<ModelState>& parts = own().parts;
  const detail::Restoration saved(state, parts);
  state_->warnings.look();
  clear_error();
  saved.load();
  state_->warnings.restart_from(saved.skipped_steps());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i].refresh();
    fill_(parts[i].gradient, 0);
    parts[i].worker.set_generator(saved.generator_of(i));
  }
}

}  // namespace troupe
