// Going through the tape from its end, and dropping each tensor as soon as it has been used.
#include "api/grad/backward.hpp"

#include <algorithm>
#include <numeric>

#include <troupe/troupe.hpp>

namespace troupe::detail {
namespace {

bool has_destination(const GradOptions& options, std::size_t input) {
  return !options.into.empty() && options.into[input].defined();
}

// Adds a term for this view of a variable, summing over the axes that the view repeats.
void add_term(Gradient& gradient, const Layout& view, Tensor term) {
  const Layout stretched = view.broadcast(term.shape()).value_or(view);
  std::vector<int> summed, others;
  Layout kept{.offset = view.offset};
  for (int axis = 0; axis < stretched.rank(); ++axis) {
    const bool repeats = stretched.shape[axis] != 1 && stretched.strides[axis] == 0;
    (repeats ? summed : others).push_back(axis);
    if (!repeats) kept.push_back(stretched.shape[axis], stretched.strides[axis]);
  }
  if (term.count() == 0) return;
  if (summed.empty()) return gradient.add(stretched, std::move(term));

  summed.insert(summed.end(), others.begin(), others.end());
  term = permute(term, summed);
  // The repeated axes are summed as one, as soon as the strides allow that.
  for (;;) {
    Shape folded{term.count() / kept.count()};
    for (const Index size : kept.shape) folded.push_back(size);
    if (const std::optional<Layout> layout = layout_of(term).reshaped(folded)) {
      term = view_of(term, *layout);
      break;
    }
    term = sum(term, 0,
               into(term.worker().empty(axes_of(term.shape(), 1, term.rank()), wide_type(term))));
  }
  const bool fits = holds_sums_of(gradient.type(), term.dtype());
  const std::optional<Room> room = fits && term.worker() == gradient.worker()
                                       ? gradient.room_for(kept, /*can_add=*/false)
                                       : std::nullopt;
  const Tensor total =
      room ? room->tensor : term.worker().empty(kept.shape, fits ? gradient.type() : term.dtype());
  sum(term, 0, into(total));
  if (!room) gradient.add(kept, total);
}

}  // namespace

Backward::Backward(BackwardPass& pass, std::size_t step)
    : pass_(pass),
      tape_(pass.tape_),
      gradients_(pass.gradients_),
      number_(step),
      step_(tape_.steps[step]),
      output_gradients_(step_.outputs.size()) {}

const Tensor& Backward::output_gradient(std::size_t output) {
  if (output == 0 && constant_ && !output_gradients_[0].defined()) {
    const auto& [variable, layout] = step_.outputs[0];
    output_gradients_[0] = gradients_[variable].filled(layout.shape, *constant_);
  }
  return output_gradients_[output];
}

Tensor Backward::nearby(std::size_t number) {
  const Tensor& tensor = saved_[number];
  const bool is_far = tensor.defined() && tensor.worker() != output_gradient().worker();
  return is_far ? tensor.to(output_gradient().worker()) : tensor;
}

void Backward::give(std::size_t input, Tensor term) {
  if (wants(input)) terms_.emplace_back(input, std::move(term));
}

void Backward::give(std::size_t input, double constant) {
  if (!wants(input)) return;
  const auto& [variable, layout] = step_.inputs[input];
  Gradient& gradient = gradients_[variable];
  if (!gradient.try_set(layout, constant)) give(input, gradient.filled(layout.shape, constant));
}

Room Backward::find_room(std::size_t input, bool can_add, bool widens) {
  const auto& [variable, layout] = step_.inputs[input];
  Gradient& gradient = gradients_[variable];
  const DType type = widens ? gradient.type() : tape_.variables[variable].type;
  const Worker worker = output_gradient().worker();
  if (!layout.repeats() && type == gradient.type() && worker == gradient.worker()) {
    if (std::optional<Room> room = gradient.room_for(layout, can_add)) return std::move(*room);
  }
  return {terms_.emplace_back(input, worker.empty(layout.shape, type)).second};
}

Into Backward::into(std::size_t input, bool widens) {
  return wants(input) ? troupe::into(find_room(input, /*can_add=*/false, widens).tensor) : Into{};
}

void Backward::give_when_due(std::size_t input, Rule give) {
  const int variable = step_.inputs[input].variable;
  if (!pass_.is_put_off(variable) || tape_.variables[variable].is_written) return give(*this);
  pass_.late_terms_.push_back({number_, output_gradient(), std::move(give)});
}

// What an op has overwritten had no effect on anything later, so its gradient starts again.
bool Backward::take_output_gradients() {
  const auto is_new = [&](const VariableView& place) {
    const Variable& variable = tape_.variables[place.variable];
    return variable.first_step == number_ && !variable.is_input;
  };
  bool is_reached = false;
  for (std::size_t i = 0; i < output_gradients_.size(); ++i) {
    const VariableView& place = step_.outputs[i];
    if (place.variable < 0 || !gradients_[place.variable].exists()) continue;
    Gradient& gradient = gradients_[place.variable];
    is_reached = true;
    if (i == 0) constant_ = gradient.constant();
    if (step_.rule && (i != 0 || !constant_)) output_gradients_[i] = gradient.read(place.layout);
    if (gradient.is_whole(place.layout)) {
      gradient.reset();
    } else if (!is_new(place)) {
      if (output_gradients_[i].defined()) output_gradients_[i] = clone(output_gradients_[i]);
      gradient.zero(place.layout);
    }
  }
  for (const VariableView& place : step_.outputs) {
    if (place.variable >= 0 && is_new(place)) gradients_[place.variable].reset();
  }
  return is_reached;
}

void Backward::run() {
  if ((!take_output_gradients() && !step_.is_joint) || !step_.rule) {
    for (const SavedTensors::Ticket ticket : step_.saved) tape_.release_saved(ticket);
    return;
  }
  for (const SavedTensors::Ticket ticket : step_.saved)
    saved_.push_back(tape_.take_saved(ticket, step_.name));
  step_.rule(*this);
  add_terms();
}

void Backward::add_terms() {
  saved_.clear();
  output_gradients_.clear();
  for (auto& [input, term] : terms_) {
    const VariableView& place = step_.inputs[input];
    add_term(gradients_[place.variable], place.layout, std::move(term));
  }
}

BackwardPass::BackwardPass(Tape& tape, const std::vector<Shape>& shapes, GradOptions options,
                           std::vector<bool> put_off)
    : tape_(tape),
      shapes_(shapes),
      options_(std::move(options)),
      put_off_(std::move(put_off)),
      gradients_(tape.variables.begin(), tape.variables.end()) {}

bool BackwardPass::is_direct(std::size_t input) const {
  return has_destination(options_, input) && options_.into[input].is_contiguous() &&
         !options_.into[input].is_pinned() && !tape_.variables[input].is_written;
}

Tensor BackwardPass::finish(std::size_t input) {
  Tensor result = gradients_[input].finish(shapes_[input]);
  if (has_destination(options_, input) && !is_direct(input)) {
    const Tensor& to = options_.into[input];
    result = options_.adds ? add_(to, cast(result, to.dtype())) : copy_(to, result);
  }
  if (options_.on_ready) options_.on_ready(input, result);
  return result;
}

Tensors BackwardPass::send(const std::vector<VariableView>& outputs, Tensors output_gradients) {
  const Tape::Scope scope(tape_, /*traces=*/false);
  for (std::size_t input = 0; input < shapes_.size(); ++input) {
    if (has_destination(options_, input)) tape_.saved.copy_before_write(options_.into[input]);
    if (is_direct(input)) gradients_[input].keep_in(options_.into[input], options_.adds);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& [variable, layout] = outputs[i];
    if (variable < 0) continue;
    Gradient& gradient = gradients_[variable];
    if (!output_gradients.empty()) {
      if (output_gradients[i].defined())
        add_term(gradient, layout, std::exchange(output_gradients[i], {}));
    } else if (!gradient.try_set(layout, 1)) {
      add_term(gradient, layout, gradient.filled(layout.shape, 1));
    }
  }

  // An input's gradient is complete once the first step that used it has been passed.
  const auto steps_before = [&](std::size_t input) {
    return tape_.variables[input].first_step.value_or(tape_.steps.size());
  };
  std::vector<std::size_t> order(shapes_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t input) {
    return std::pair(tape_.steps.size() - steps_before(input), input);
  });
  Tensors results(shapes_.size());
  std::size_t step = tape_.steps.size();
  for (const std::size_t input : order) {
    while (step > steps_before(input)) Backward(*this, --step).run();
    if (!is_put_off(input)) results[input] = finish(input);
  }
  while (step > 0) Backward(*this, --step).run();
  return results;
}

void BackwardPass::send_second_half() {
  const Tape::Scope scope(tape_, /*traces=*/false);
  for (LateTerm& late : late_terms_) {
    Backward back(*this, late.step);
    back.output_gradients_[0] = std::exchange(late.output_gradient, {});
    std::exchange(late.give, nullptr)(back);
    back.add_terms();
  }
  for (std::size_t input = put_off_.size(); input-- > 0;) {
    if (put_off_[input]) finish(input);
  }
}

}  // namespace troupe::detail
