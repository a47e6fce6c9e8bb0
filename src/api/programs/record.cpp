// Making a program out of the ops that a recorder has collected.
#include <algorithm>

#include "actors/commands/tasks.hpp"
#include "api/programs/program_state.hpp"
#include "compiler/compile.hpp"
#include "core/physical_memory.hpp"
#include "device/platform.hpp"

namespace troupe {
namespace detail {
namespace {

// Copying this much costs about what the graph's extra node does.
constexpr std::size_t largest_copied = std::size_t{1} << 20;

Tensor bytes_on(const RuntimePtr& runtime, int worker, std::size_t bytes) {
  return Handles::tensor(runtime, {runtime->next_buffer++, bytes, worker}, DType::u8,
                         {static_cast<Index>(bytes)});
}

CompileOptions compile_options(const SharedState& shared, bool is_frozen) {
  const Options& given = shared.options();
  const bool on_gpu = shared.backend() == Backend::cuda;
  CompileOptions options{.fuse = given.fuse,
                         .skipped = given.skipped_passes,
                         .has_regions = given.compile != Compilation::never,
                         .is_on_gpu = on_gpu,
                         .has_cudnn = given.cudnn && on_gpu,
                         .has_hopper_kernels = on_gpu,
                         .is_frozen = is_frozen,
                         .memory_bytes = given.limits.memory_bytes};
  for (const Gpu& gpu : shared.platform().gpus) {
    options.has_regions = options.has_regions && (!on_gpu || can_compile_for(gpu.properties));
    options.has_cudnn = options.has_cudnn && has_cudnn_for(gpu.properties);
    options.has_hopper_kernels =
        options.has_hopper_kernels && has_hopper_kernels_for(gpu.properties);
    options.sm_count = gpu.properties.sm_count;
    options.memory_bytes =
        std::min(options.memory_bytes, on_gpu ? gpu.properties.global_memory : physical_memory());
  }
  return options;
}

}  // namespace

void ArenaState::reserve(const RuntimePtr& runtime, std::span<const std::size_t> bytes) {
  const std::lock_guard lock(mutex_);
  if (runtime_ && runtime_ != runtime) {
    throw Error(ErrorCode::invalid_argument, "record: the arena belongs to another runtime");
  }
  runtime_ = runtime;
  for (int worker = 0; worker < std::ssize(bytes); ++worker) {
    if (worker == std::ssize(parts_))
      parts_.push_back({bytes_on(runtime, worker, 0), bytes_on(runtime, worker, 1)});
    parts_[worker].bytes = std::max(parts_[worker].bytes, bytes[worker]);
  }
}

std::vector<ArenaState::Part> ArenaState::parts() const {
  const std::lock_guard lock(mutex_);
  return parts_;
}

void name_storage(OperandList& operands, const Storage& storage) {
  storage.note_named();
  operands.push_back(storage.spec, DType::u8, Access::read, {});
}

ProgramState::ProgramState(Recorder& recorder, const std::vector<Tensor>& parameters,
                           const RecordOptions& options, bool compiled)
    : name_(options.name),
      runtime_(recorder.runtime),
      arena_(options.arena.state_),
      draws_(recorder.draws),
      op_count_(recorder.recording.nodes.size()) {
  if (!arena_) throw Error(ErrorCode::invalid_argument, "record: the arena has been moved from");
  if (!runtime_) {
    throw Error(ErrorCode::invalid_argument,
                "record: the function sent no ops; only those of the calling thread are recorded");
  }
  recorder.recording.workers = runtime_->shared.worker_count();
  take_parameters(recorder.recording, parameters);
  take_storages(recorder);
  if (!recorder.holds()) mark_results_unwritten(recorder.recording);
  recorder.recording.new_id = [runtime = runtime_.get()] { return runtime->next_buffer++; };
  optimise(recorder.recording, compile_options(runtime_->shared, !recorder.holds()));
  if (compiled) {
    compile_program(recorder);
  } else {
    uncompiled_ = std::move(recorder.recording);
  }
}

void ProgramState::let_go_of_others(const std::unordered_set<BufferId>& made) {
  std::erase_if(fixed_, [&](const auto& entry) {
    if (made.contains(entry.first)) return false;
    others_.emplace_back(entry.second);
    return true;
  });
}

std::string ProgramState::dump() const {
  const auto& form = !crossing_             ? program_
                     : crossing_->in_graphs ? crossing_->in_graphs
                                            : crossing_->between_graphs;
  return detail::dump(form->schedule);
}

bool ProgramState::is_orphaned() const {
  return std::ranges::any_of(others_, [](const auto& other) { return other.expired(); });
}

void ProgramState::take_parameters(Recording& recording, const std::vector<Tensor>& tensors) {
  struct ParameterRange {
    Range range;
    std::size_t parameter;
  };
  std::unordered_map<BufferId, RangeSet<ParameterRange>> places;
  std::vector<Operand> wholes;
  for (const Tensor& tensor : tensors) {
    const Call call("record", {&tensor});
    if (&call.runtime() != runtime_.get()) call.reject("a parameter belongs to another runtime");
    const Operand& whole = wholes.emplace_back(operand_of(reading(tensor)));
    RangeSet<ParameterRange>& known = places[whole.buffer.id];
    known.for_each(whole.range(), [&](const ParameterRange& /*other*/) {
      call.reject("the parameters must not overlap");
    });
    if (!whole.range().empty()) known.insert({whole.range(), wholes.size() - 1});
  }

  std::vector<std::vector<NodeOperand*>> uses(tensors.size());
  for (Node& node : recording.nodes) {
    for (NodeOperand& slot : node.operands) {
      const auto known = places.find(slot.buffer.id);
      if (known == places.end()) continue;
      known->second.for_each(slot.range(), [&](const ParameterRange& place) {
        if (!wholes[place.parameter].layout.includes(slot.layout)) {
          Call("record", {&tensors[place.parameter]})
              .reject(
                  "{} uses a view that lies partly outside this parameter; make the whole tensor "
                  "the parameter",
                  node.name);
        }
        uses[place.parameter].push_back(&slot);
      });
    }
  }
  std::vector<Node> copies;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (std::optional<Node> copy = take_parameter(recording, tensors[i], uses[i]))
      copies.push_back(std::move(*copy));
  }
  recording.nodes.insert(recording.nodes.begin(), copies.rbegin(), copies.rend());
}

std::optional<Node> ProgramState::take_parameter(Recording& recording, const Tensor& tensor,
                                                 std::span<NodeOperand* const> uses) {
  const Operand whole = operand_of(reading(tensor));
  const Range range = whole.range();
  Parameter parameter{tensor, std::ranges::any_of(uses, [](const NodeOperand* slot) {
                        return slot->access != Access::read;
                      })};
  BufferSpec own = whole.buffer;
  own.id = runtime_->next_buffer++;
  recording.parameters[own.id] = static_cast<int>(parameters_.size());
  const std::size_t bytes = range.end - range.begin;
  parameter.copied = !parameter.written && bytes <= largest_copied && !tensor.is_pinned();
  parameters_.push_back(parameter);
  if (!parameter.copied || uses.empty()) {
    for (NodeOperand* slot : uses) slot->buffer = own;
    return std::nullopt;
  }
  const BufferSpec copy{runtime_->next_buffer++, bytes, own.worker};
  for (NodeOperand* slot : uses) {
    slot->buffer = copy;
    slot->layout.offset -= whole.layout.offset;
  }
  const Shape flat{static_cast<Index>(bytes / size_of(whole.type))};
  recording.made.insert(copy.id);
  recording.temporaries.insert(copy.id);
  return Node{.kind = Node::Kind::argument,
              .name = "argument",
              .worker = own.worker,
              .operands = {
                  {{copy, whole.type, Access::write, Layout::row_major(flat)}},
                  {{own, whole.type, Access::read, Layout::row_major(flat, whole.layout.offset)}}}};
}

void ProgramState::take_storages(Recorder& recorder) {
  Recording& recording = recorder.recording;
  for (const auto& [id, handle] : recorder.storages) {
    const Storage& storage = *handle->storage;
    // Another thread has used it meanwhile, so it has a life of its own.
    if (storage.named) recording.made.erase(id);
    if (storage.is_scratch && !storage.was_lent) recording.lenders.insert(id);
    if (recorder.is_temporary(id)) recording.temporaries.insert(id);
  }
  std::unordered_set<const Storage*> written;
  for (const Node& node : recording.nodes) {
    for (const NodeOperand& slot : node.operands) {
      const BufferId id = slot.buffer.id;
      if (recording.temporaries.contains(id) || recording.parameters.contains(id)) continue;
      const auto [fixed, is_new] = fixed_.try_emplace(id, recorder.storages.at(id));
      if (is_new) name_storage(storages_, *fixed->second->storage);
      fixed_bytes_.add(slot);
      if (slot.access != Access::read) written.insert(fixed->second->storage);
    }
  }
  written_.assign(written.begin(), written.end());
}

void ProgramState::mark_results_unwritten(const Recording& recording) const {
  std::map<int, Command> commands;
  std::unordered_set<BufferId> seen;
  for (const Node& node : recording.nodes) {
    for (const NodeOperand& slot : node.operands) {
      const BufferSpec& buffer = slot.buffer;
      // A caller may take a pinned result's address before the first run.
      if (!fixed_.contains(buffer.id) || !recording.made.contains(buffer.id) ||
          !seen.insert(buffer.id).second || slot.access != Access::write ||
          buffer.memory != Memory::device)
        continue;
      commands[buffer.worker].operands.push_back(
          buffer, DType::u8, Access::write, Layout::row_major({static_cast<Index>(buffer.bytes)}));
    }
  }
  for (auto& [worker, command] : commands) {
    command.name = "record";
    command.task = make_marking(
        {ErrorCode::invalid_argument, name_ + ": one of its results is read before it has run"});
    runtime_->shared.inbox(worker).send(std::move(command));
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
      compile(std::move(recording), compile_options(runtime_->shared, /*is_frozen=*/true),
              collectives_in_graphs);
  for (const std::vector<Piece>& pieces : program->schedule.pieces) {
    const auto worker = static_cast<int>(program->tokens.size());
    const Storage& token =
        *Handles::of(tokens_.emplace_back(bytes_on(runtime_, worker, 0))).storage;
    program->tokens.push_back(token.spec.id);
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
  for (const detail::ArenaState::Part& part : state_->parts()) total += part.bytes;
  return total;
}

Program record(const std::vector<Tensor>& parameters, const std::function<void()>& function,
               const RecordOptions& options) {
  detail::leave_recording("record");
  detail::refuse_on_worker("record");
  if (detail::thread_choices().observer != nullptr) {
    throw Error(ErrorCode::invalid_argument,
                "record: it is called inside value_and_grad; record the whole of that instead");
  }
  if (!function) throw Error(ErrorCode::invalid_argument, "record: the function is empty");
  for (const Tensor& parameter : parameters) detail::Handles::of_any(parameter, "record");
  detail::Recorder recorder(detail::Recorder::Purpose::freezes);
  function();
  auto state =
      std::make_shared<detail::ProgramState>(recorder, detail::parts_of(parameters), options);
  state->given_parameters = detail::PartIndex(parameters);
  return Program(std::move(state));
}

}  // namespace troupe
