// Making a program out of the ops that a recorder has collected.
#include <algorithm>

#include "api/programs/program_state.hpp"

namespace troupe {
namespace detail {
namespace {

// Copying this much costs about what the graph's extra node does.
constexpr std::size_t largest_copied = std::size_t{1} << 20;

Tensor bytes_on(const RuntimePtr& runtime, int worker, std::size_t bytes) {
  return Handles::tensor(runtime, {runtime->next_buffer++, bytes, worker}, DType::u8,
                         {static_cast<Index>(bytes)});
}

}  // namespace

void ArenaState::reserve(const RuntimePtr& runtime, std::span<const std::size_t> bytes) {
  const std::lock_guard lock(mutex_);
  if (runtime_ && runtime_ != runtime) {
    throw Error(ErrorCode::invalid_argument, "record: the arena belongs to another runtime");
  }
  runtime_ = runtime;
  blocks_.resize(bytes.size());
  for (int worker = 0; worker < std::ssize(bytes); ++worker) {
    const Index held = blocks_[worker].defined() ? blocks_[worker].count() : 0;
    if (std::cmp_greater(bytes[worker], held))
      blocks_[worker] = bytes_on(runtime, worker, bytes[worker]);
  }
}

std::vector<Tensor> ArenaState::blocks() const {
  const std::lock_guard lock(mutex_);
  return blocks_;
}

void name_storage(OperandList& operands, const Storage& storage) {
  storage.note_named();
  operands.push_back(storage.spec, DType::u8, Access::read, {});
}

ProgramState::ProgramState(Recorder& recorder, const std::vector<Tensor>& parameters,
                           const RecordOptions& options)
    : name_(options.name),
      runtime_(recorder.runtime),
      arena_(options.arena.state_),
      draws_(recorder.draws) {
  if (!arena_) throw Error(ErrorCode::invalid_argument, "record: the arena has been moved from");
  if (!runtime_) {
    throw Error(ErrorCode::invalid_argument,
                "record: the function sent no ops; only those of the calling thread are recorded");
  }
  recorder.recording.workers = runtime_->shared.worker_count();
  for (const Tensor& tensor : parameters) take_parameter(recorder.recording, tensor);
  take_storages(recorder);
  compile_program(recorder);
}

void ProgramState::take_parameter(Recording& recording, const Tensor& tensor) {
  const Call call("record", {&tensor});
  if (&call.runtime() != runtime_.get()) call.reject("a parameter belongs to another runtime");
  for (const Parameter& other : parameters_) {
    if (may_overlap(other.tensor, tensor)) call.reject("the parameters must not overlap");
  }
  const Operand whole = operand_of(reading(tensor));
  const Range range = whole.range();
  Parameter parameter{tensor};
  std::vector<Slot*> uses;
  for (Node& node : recording.nodes) {
    for (Slot& slot : node.operands) {
      if (slot.buffer.id != whole.buffer.id || !slot.range().overlaps(range)) continue;
      if (!whole.layout.includes(slot.layout)) {
        call.reject(
            "{} uses a view that lies partly outside this parameter; make the whole tensor the "
            "parameter",
            node.name);
      }
      uses.push_back(&slot);
      parameter.written = parameter.written || slot.access != Access::read;
    }
  }

  BufferSpec own = whole.buffer;
  own.id = runtime_->next_buffer++;
  recording.parameters[own.id] = static_cast<int>(parameters_.size());
  const std::size_t bytes = range.end - range.begin;
  parameter.copied = !parameter.written && bytes <= largest_copied && !tensor.is_pinned();
  parameters_.push_back(parameter);
  if (!parameter.copied || uses.empty()) {
    for (Slot* slot : uses) slot->buffer = own;
    return;
  }
  const BufferSpec copy{runtime_->next_buffer++, bytes, own.worker};
  for (Slot* slot : uses) {
    slot->buffer = copy;
    slot->layout.offset -= whole.layout.offset;
  }
  const Shape flat{static_cast<Index>(bytes / size_of(whole.type))};
  recording.made.insert(copy.id);
  recording.temporaries.insert(copy.id);
  recording.nodes.insert(recording.nodes.begin(),
                         {.kind = Node::Kind::argument,
                          .name = "argument",
                          .worker = own.worker,
                          .operands = {{{copy, whole.type, Access::write, Layout::row_major(flat)}},
                                       {{own, whole.type, Access::read,
                                         Layout::row_major(flat, whole.layout.offset)}}}});
}

void ProgramState::take_storages(Recorder& recorder) {
  Recording& recording = recorder.recording;
  for (const auto& [id, handle] : recorder.storages) {
    const Storage& storage = *handle->storage;
    // Another thread has used it meanwhile, so it has a life of its own.
    if (storage.named) recording.made.erase(id);
    if (recording.made.contains(id) && handle.use_count() == 1 &&
        storage.spec.memory == Memory::device && storage.spec.bytes != 0) {
      recording.temporaries.insert(id);
    }
  }
  for (const Node& node : recording.nodes) {
    for (const Slot& slot : node.operands) {
      const BufferId id = slot.buffer.id;
      if (recording.temporaries.contains(id) || recording.parameters.contains(id)) continue;
      Fixed& fixed = fixed_[id];
      if (!fixed.handle) {
        fixed.handle = recorder.storages.at(id);
        name_storage(storages_, *fixed.handle->storage);
      }
      std::vector<Range>& ranges = slot.access == Access::read ? fixed.read : fixed.written;
      if (std::ranges::find(ranges, slot.range()) == ranges.end()) ranges.push_back(slot.range());
    }
  }
}

void ProgramState::compile_program(Recorder& recorder) {
  Recording& recording = recorder.recording;
  const Options& options = runtime_->shared.options();
  const bool in_graphs = options.graphs && options.collectives_in_graphs;
  const auto crosses = [](const Node& node) {
    return node.collective && node.collective->crosses_processes();
  };
  if (std::ranges::none_of(recording.nodes, crosses)) {
    program_ = compile_form(std::move(recording), std::move(recorder.functions), in_graphs);
    return;
  }
  // Which of the two forms a run takes depends on the other processes.
  auto inside = in_graphs && fits_in_graphs(recording)
                    ? compile_form(recording, recorder.functions, true)
                    : nullptr;
  crossing_ = make_crossing_program(
      compile_form(std::move(recording), std::move(recorder.functions), false), std::move(inside));
}

std::shared_ptr<const CompiledProgram> ProgramState::compile_form(
    Recording recording, std::vector<UserWorkPtr> functions, bool collectives_in_graphs) {
  auto program = std::make_shared<CompiledProgram>();
  program->name = name_;
  program->functions = std::move(functions);
  program->schedule =
      compile(std::move(recording), {runtime_->shared.options().fuse, collectives_in_graphs});
  for (const std::vector<Piece>& pieces : program->schedule.pieces) {
    const auto worker = static_cast<int>(program->tokens.size());
    const Storage& token =
        *Handles::of(tokens_.emplace_back(bytes_on(runtime_, worker, pieces.size()))).storage;
    program->tokens.push_back(token.spec);
    if (pieces.empty()) continue;
    name_storage(storages_, token);
    workers_.push_back(worker);
    for (const Piece& piece : pieces) {
      if (piece.meeting < 0) continue;
      program->meetings.resize(std::max<std::size_t>(program->meetings.size(), piece.meeting + 1));
      program->meetings[piece.meeting] = &piece;
    }
  }
  for (const Piece* piece : program->meetings) {
    const CollectivePtr& collective = piece->collective;
    if (collective && collective->crosses_processes()) program->crossings.push_back(piece->meeting);
  }
  arena_->reserve(runtime_, program->schedule.arena_bytes);
  workers_ = sorted_once(std::move(workers_));
  return program;
}

}  // namespace detail

Arena::Arena() : state_(std::make_shared<detail::ArenaState>()) {}

std::size_t Arena::bytes() const {
  std::size_t total = 0;
  if (!state_) return total;
  for (const Tensor& block : state_->blocks()) total += block.defined() ? block.count() : 0;
  return total;
}

Program record(const std::vector<Tensor>& parameters, const std::function<void()>& function,
               const RecordOptions& options) {
  detail::refuse_in_recording("record");
  detail::refuse_on_worker("record");
  if (!function) throw Error(ErrorCode::invalid_argument, "record: the function is empty");
  for (const Tensor& parameter : parameters) detail::Handles::of(parameter, "record");
  detail::Recorder recorder;
  function();
  return Program(std::make_shared<const detail::ProgramState>(recorder, parameters, options));
}

}  // namespace troupe
