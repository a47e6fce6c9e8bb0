// Checking a run's arguments, and sending it.
#include <algorithm>

#include "api/ops/map.hpp"
#include "api/programs/program_state.hpp"

namespace troupe {
namespace detail {
namespace {

bool same_form(const TensorState& a, const TensorState& b) {
  Layout moved = a.layout;
  moved.offset = b.layout.offset;
  return a.storage->runtime == b.storage->runtime && a.worker() == b.worker() && a.type == b.type &&
         a.storage->spec.memory == b.storage->spec.memory && moved.same_places(b.layout);
}

bool touches(std::span<const Range> ranges, Range range) {
  return std::ranges::any_of(ranges, [&](Range other) { return other.overlaps(range); });
}

// A copy with the same strides.
Tensor snapshot(const Call& run, const Tensor& tensor) {
  const Call call(run.name(), {&tensor});
  const TensorState& state = Handles::of(tensor);
  const Range range = state.layout.range(state.type);
  const Shape flat{static_cast<Index>((range.end - range.begin) / size_of(state.type))};
  const Tensor copy = call.make(flat, state.type, state.storage->spec.memory);
  call.copy(copy, view_of(tensor, Layout::row_major(flat, state.layout.offset)));
  Layout layout = state.layout;
  layout.offset = 0;
  return view_of(copy, layout);
}

}  // namespace

// The graphs' edges hold only while tensors that were apart in the recording stay apart.
bool ProgramState::needs_snapshot(const Call& call, std::size_t index,
                                  std::span<const Tensor* const> tensors) const {
  const Tensor& tensor = *tensors[index];
  const TensorState& state = Handles::of(tensor);
  const Range range = state.layout.range(state.type);
  bool meets_write = false;
  bool meets_read = false;
  if (const auto fixed = fixed_.find(state.storage->spec.id); fixed != fixed_.end()) {
    meets_write = touches(fixed->second.written, range);
    meets_read = touches(fixed->second.read, range);
  }
  for (std::size_t other = 0; other < tensors.size(); ++other) {
    meets_write =
        meets_write || (other != index && parameters_[other].written && tensors[other] != nullptr &&
                        may_overlap(*tensors[other], tensor));
  }
  if (parameters_[index].written && (meets_write || meets_read)) {
    call.reject("argument {} is written, so it must not overlap another tensor of the program",
                index);
  }
  return meets_write;
}

void ProgramState::run(const std::vector<Value>& arguments) const {
  const Worker first = Handles::worker(runtime_, workers_.empty() ? 0 : workers_[0]);
  const Call call(name_.c_str(), first);
  Command command = call.command();
  if (!arguments.empty() && arguments.size() != parameters_.size()) {
    call.reject("it has {} parameters, but {} arguments were given", parameters_.size(),
                arguments.size());
  }
  const std::vector<Tensor> arena = arena_->blocks();
  RunArguments values{std::vector<Binding>(arena.size() + parameters_.size()), {}};
  const std::span bindings = std::span(values.bindings).subspan(arena.size());
  std::vector<const Tensor*> tensors;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& recorded = parameters_[i].tensor;
    const Tensor* given =
        tensors.emplace_back(arguments.empty() ? &recorded : arguments[i].tensor());
    if (given == nullptr) {
      if (!parameters_[i].copied) {
        call.reject(
            "argument {} cannot be a number: its parameter is written, pinned or over 1 MiB", i);
      }
      bindings[i] = {.is_number = true,
                     .number = element_for(call, arguments[i].scalar(), recorded.dtype())};
    } else if (!same_form(Handles::of(*given, call.name()), Handles::of(recorded))) {
      call.reject("argument {} is {}, but needs the shape, strides, type and worker of {}", i,
                  describe(*given), describe(recorded));
    }
  }
  std::vector<Tensor> used(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i] != nullptr && !needs_snapshot(call, i, tensors)) used[i] = *tensors[i];
  }
  if (workers_.empty()) return;

  command.operands = OperandList(storages_);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i] == nullptr) continue;
    if (!used[i].defined()) used[i] = snapshot(call, *tensors[i]);
    const TensorState& state = Handles::of(used[i]);
    name_storage(command.operands, *state.storage);
    bindings[i] = {state.storage->spec, (state.layout.offset - parameters_[i].tensor.offset()) *
                                            static_cast<Index>(size_of(state.type))};
  }
  for (const int worker : workers_) {
    if (!arena[worker].defined()) continue;
    const Storage& storage = *Handles::of(arena[worker]).storage;
    name_storage(command.operands, storage);
    values.bindings[worker].buffer = storage.spec;
  }
  const std::uint64_t earlier_runs = runs_++;
  for (const DrawSource& source : draws_) {
    const auto counters = static_cast<std::uint64_t>(source.end - source.first);
    Generator own = source.start;
    own.offset += earlier_runs * counters;
    values.generators.push_back(
        source.worker < 0 ? own : runtime_->take_counters(source.worker, nullptr, counters));
  }
  refuse_on_worker(call.name());
  const std::lock_guard lock(arena_->sending);
  if (crossing_)
    return send_when_agreed(runtime_->shared, *crossing_, std::move(values), workers_,
                            std::move(command));
  command.name = program_->name.c_str();
  command.task = std::make_shared<Run>(program_, std::move(values), make_meeting)->next_part();
  workers_.size() == 1 ? call.send(std::move(command))
                       : runtime_->shared.send_to_all(workers_, command);
}

}  // namespace detail

void Program::run(const std::vector<Value>& arguments) const {
  if (!state_) {
    throw Error(ErrorCode::invalid_argument,
                "Program: it is empty; it was default-constructed or moved from");
  }
  state_->run(arguments);
}

}  // namespace troupe
