// Checking the arguments of a traced call, and of its backward pass.
#include "api/grad/pullback.hpp"

#include <ranges>

#include <troupe/troupe.hpp>

#include "api/grad/backward.hpp"
#include "api/send/trace_mark.hpp"
#include "core/digest.hpp"
#include "schedule/touched.hpp"

namespace troupe::detail {
namespace {

constexpr const char* transform_name = "value_and_grad";

void check_destinations(const Tape& tape, const std::vector<Shape>& shapes,
                        const GradOptions& options) {
  if (options.into.empty()) return;
  Touched written;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const Tensor& to = options.into[i];
    if (!to.defined()) continue;
    const Call call(transform_name, {&to});
    const Variable& input = tape.variables[i];
    if (to.shape() != shapes[i] || to.worker() != input.worker ||
        !holds_sums_of(to.dtype(), input.type)) {
      call.reject("the gradient of input {} needs a place of {}{} on worker {}", i,
                  to_string(input.type), to_string(shapes[i]), input.worker.index());
    }
    call.require_writable(to);
    if (options.adds) continue;
    const Operand operand = operand_of(writing(to));
    const auto is_shared = [&](const Tensor& other) {
      return other.defined() && may_share(to, other);
    };
    if (written.conflicts(operand) &&
        std::ranges::any_of(std::span(options.into).first(i), is_shared))
      call.reject("the place for gradient {} overlaps another; set `adds` to sum them", i);
    written.add(operand);
  }
}

}  // namespace

Tensor total_of(const Tensor& x) {
  const DType wide = wide_type(x);
  if (x.rank() == 0 && x.dtype() == wide) return x;
  return sum(x, into(x.is_on_group() ? x.group().empty({}, wide) : x.worker().empty({}, wide)));
}

void add_up_copies(const Tensor& gradient) {
  gradient.group().all_reduce(parts_of(Tensors{gradient}));
}

struct TrainedTensors::State {
  struct Entry {
    Range range;
    Layout layout;
    std::string name;
  };
  std::map<std::pair<const RuntimeState*, BufferId>, RangeSet<Entry>> by_storage;
  static inline std::atomic<std::uint64_t> count{0};
  const std::uint64_t number = ++count;
};

TrainedTensors::TrainedTensors() : state_(std::make_unique<State>()) {}
TrainedTensors::~TrainedTensors() = default;

void TrainedTensors::add(const Tensor& tensor, const std::string& name) {
  if (tensor.is_on_group()) {
    for (const Tensor& part : parts_of(tensor)) add(part, name);
    return;
  }
  const TensorState& state = Handles::of(tensor);
  if (tensor.count() == 0) return;
  state_->by_storage[{state.storage->runtime.get(), state.storage->spec.id}].insert(
      {state.layout.range(DType::u8), state.layout, name});
}

void TrainedTensors::add_copy(const Tensor& tensor) const {
  Handles::of(tensor).storage->copied_from_trainer = state_->number;
}
bool TrainedTensors::is_copy(const Tensor& tensor) const {
  return Handles::of(tensor).storage->copied_from_trainer == state_->number;
}

const std::string* TrainedTensors::name_of(const Tensor& tensor) const {
  if (tensor.is_on_group()) {
    for (const Tensor& part : parts_of(tensor)) {
      if (const std::string* name = name_of(part)) return name;
    }
    return nullptr;
  }
  const TensorState& state = Handles::of(tensor);
  const auto known =
      state_->by_storage.find({state.storage->runtime.get(), state.storage->spec.id});
  const std::string* name = nullptr;
  if (known == state_->by_storage.end()) return name;
  known->second.any_of(state.layout.range(DType::u8), [&](const State::Entry& entry) {
    if (may_share(entry.layout, state.layout)) name = &entry.name;
    return name != nullptr;
  });
  return name;
}

struct Pullback::State {
  Tape tape;
  /// Of the inputs, which are the first variables.
  std::vector<Shape> shapes;
  std::vector<VariableView> outputs;
  /// Those two go by part.
  PartIndex of_inputs, of_outputs;
  /// By part, the gradients that are complete.
  Tensors done;
  std::optional<BackwardPass> pass;
};

Pullback::Pullback(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                   const Tensors& weights, const TrainedTensors* trained,
                   std::vector<std::uint64_t> earlier) {
  if (thread_choices().is_tracing) {
    throw Error(ErrorCode::invalid_argument,
                "value_and_grad: it is called inside another, and second derivatives are not "
                "supported");
  }
  const TraceMark mark;
  state_ = std::make_unique<State>();
  Tape& tape = state_->tape;
  tape.trained = trained;
  tape.earlier_stages = std::move(earlier);
  tape.variables.reserve(2 * inputs.size());
  const Tape::Scope scope(tape, /*traces=*/true);
  for (const Tensor& each : parts_of(weights))
    tape.read_only.emplace_back(each, "a weight that only the optimiser may change");
  tape.steps.reserve(2 * inputs.size());
  state_->shapes.reserve(inputs.size());
  Tensors own;
  own.reserve(inputs.size());
  for (const Tensor& whole : inputs) {
    for (const Tensor& input : parts_of(whole)) {
      Call(transform_name, {&input}).require_floating(input);
      own.push_back(tape.add_alias(input, /*is_input=*/true));
      state_->shapes.push_back(input.shape());
    }
  }
  state_->of_inputs = PartIndex(inputs);
  outputs = function(state_->of_inputs.wholes(std::move(own)));
  state_->of_outputs = PartIndex(outputs);
  for (const Tensor& output : parts_of(outputs))
    state_->outputs.push_back(tape.place_of(output, transform_name));
}

bool Pullback::is_traced(std::size_t output) const {
  const PartIndex& index = state_->of_outputs;
  return std::ranges::any_of(
      std::span(state_->outputs).first(index.first(output + 1)).subspan(index.first(output)),
      [](const VariableView& part) { return part.variable >= 0; });
}
bool Pullback::is_traced(const Tensor& tensor) const {
  return std::ranges::any_of(parts_of(tensor), [&](const Tensor& part) {
    return state_->tape.place_of(part, transform_name).variable >= 0;
  });
}
std::uint64_t Pullback::mark() const { return state_->tape.mark(); }
bool Pullback::has_users_rule() const { return state_->tape.has_users_rule; }

bool Pullback::is_reduced_over(std::int64_t rows) const {
  std::vector<bool> reduced(state_->tape.variables.size());
  const auto is_reduced = [&](const VariableView& place) {
    return place.variable >= 0 && reduced[place.variable];
  };
  for (const TapeStep& step : state_->tape.steps) {
    Index given = 0;
    const bool passes_on = std::ranges::all_of(step.inputs, [&](const VariableView& input) {
      if (is_reduced(input)) given += input.layout.count();
      return input.variable < 0 || is_reduced(input);
    });
    for (const auto& [variable, layout] : step.outputs) {
      if (variable >= 0)
        reduced[variable] = (step.reduced_rows != 0 && step.reduced_rows % rows == 0) ||
                            (passes_on && layout.count() <= given);
    }
  }
  return is_reduced(state_->outputs.at(0));
}

std::vector<bool> Pullback::reached_inputs() const {
  std::vector<bool> reached(state_->tape.variables.size());
  const auto reach = [&](const std::vector<VariableView>& places) {
    for (const VariableView& place : places) {
      if (place.variable >= 0) reached[place.variable] = true;
    }
  };
  const auto is_reached = [&](const VariableView& place) {
    return place.variable >= 0 && reached[place.variable];
  };
  reach(state_->outputs);
  for (const TapeStep& step : std::views::reverse(state_->tape.steps)) {
    if (step.is_joint || std::ranges::any_of(step.outputs, is_reached)) reach(step.inputs);
  }
  std::vector<bool> wholes(state_->of_inputs.size());
  for (std::size_t part = 0; part < state_->shapes.size(); ++part) {
    if (reached[part]) wholes[state_->of_inputs.whole_of(part)] = true;
  }
  return wholes;
}

std::uint64_t Pullback::outline() const {
  std::vector<std::int64_t> words(state_->tape.recomputed.begin(), state_->tape.recomputed.end());
  const auto add = [&](const std::vector<VariableView>& places) {
    words.push_back(-2);
    for (const VariableView& place : places) words.push_back(place.variable);
  };
  add(state_->outputs);
  for (const TapeStep& step : state_->tape.steps) {
    add(step.inputs);
    add(step.outputs);
  }
  return checksum_of(std::as_bytes(std::span(words)));
}

void Pullback::keep_from(const Tensor& tensor) { state_->tape.saved.copy_before_write(tensor); }

void Pullback::read_anew(const Tensor& from, const std::function<Tensor()>& make) {
  state_->tape.saved.move(from, make);
}

Pullback::Pullback(Pullback&& other) noexcept = default;
Pullback& Pullback::operator=(Pullback&& other) noexcept = default;
Pullback::~Pullback() = default;

Tensors Pullback::backward(const GradOptions& options, Tensors output_gradients,
                           const std::vector<bool>& put_off) {
  std::unique_ptr<State> state = std::move(state_);
  const PartIndex &inputs = state->of_inputs, &results = state->of_outputs;
  if (!options.into.empty() && options.into.size() != inputs.size()) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: there are {} inputs, but `into` has {} tensors", transform_name,
                            inputs.size(), options.into.size()));
  }
  // A replicated result counts once.
  for (std::size_t part = 0; output_gradients.empty() && part < state->outputs.size(); ++part) {
    if (results.is_further_copy(part)) state->outputs[part] = {};
  }

  state->done.resize(inputs.is_plain() ? 0 : state->shapes.size());
  const auto note_part = [&inputs, &done = state->done, on_ready = options.on_ready](
                             std::size_t part, const Tensor& gradient) {
    const std::size_t whole = inputs.whole_of(part);
    done[part] = gradient;
    if (std::all_of(done.begin() + inputs.first(whole), done.begin() + inputs.first(whole + 1),
                    std::mem_fn(&Tensor::defined)))
      on_ready(whole, inputs.whole(whole, done));
  };
  GradOptions by_part{inputs.parts_like(options.into, transform_name, "the place for gradient"),
                      options.adds, options.on_ready};
  if (options.on_ready && !inputs.is_plain()) by_part.on_ready = note_part;
  check_destinations(state->tape, state->shapes, by_part);
  std::vector<bool> late;
  for (std::size_t part = 0; !put_off.empty() && part < state->shapes.size(); ++part)
    late.push_back(put_off[inputs.whole_of(part)]);
  Tensors gradients = inputs.wholes(
      state->pass.emplace(state->tape, state->shapes, std::move(by_part), std::move(late))
          .send(state->outputs, results.parts_like(std::move(output_gradients), transform_name,
                                                   "output gradient")));
  if (!put_off.empty()) state_ = std::move(state);
  return gradients;
}

void Pullback::second_half() {
  const std::unique_ptr<State> state = std::move(state_);
  if (state && state->pass) state->pass->send_second_half();
}

}  // namespace troupe::detail
