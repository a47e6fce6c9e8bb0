// Turns calls into nodes.
#include "api/send/recorder.hpp"

#include <algorithm>
#include <utility>

#include "actors/collectives/collective.hpp"
#include "actors/commands/node_task.hpp"
#include "actors/commands/tasks.hpp"
#include "api/send/model_watch.hpp"
#include "api/send/observer.hpp"
#include "compiler/compile.hpp"

namespace troupe::detail {

namespace {

constexpr Index counters_of_a_program = Index{1} << 48;

}  // namespace

void Recorder::stop() {
  if (!is_active()) return;
  thread_choices().recorder = nullptr;
  for (const auto& [id, handle] : storages) {
    if (holds() && recording.made.contains(id)) handle->storage->is_held = false;
  }
}

void Recorder::release() {
  stop();
  if (before_release) std::exchange(before_release, nullptr)();
  if (!runtime) return;
  for (const auto& [id, handle] : storages) handle->storage->note_named();
  float_collectives(recording.nodes);
  send_one_by_one(*runtime, std::exchange(recording.nodes, {}), taken_counters,
                  [&](const BufferSpec& buffer) { storages.erase(buffer.id); });
}

bool Recorder::is_temporary(BufferId id) const {
  const auto& handle = storages.at(id);
  const Storage& storage = *handle->storage;
  return recording.made.contains(id) && !storage.named && handle.use_count() == 1 &&
         storage.spec.memory == Memory::device && storage.spec.bytes != 0;
}

void Recorder::add(const Call& call, Node node, std::span<const Use> uses) {
  node.draw = std::exchange(next_draw.source, -1);
  node.draw_offset = next_draw.offset;
  if (node.collective || node.function >= 0) observe_task(call.name(), uses);
  if (runtime && runtime.get() != &call.runtime()) call.reject("a program cannot use two runtimes");
  runtime = call.runtime_handle();
  const ThreadChoices& choices = call.choices();
  if (node.name == nullptr) node.name = call.name();
  node.worker = call.worker();
  if (choices.stream != stream_) node.stream = choices.stream;
  node.blas_handle = choices.blas_handle;
  node.operands.reserve(uses.size());
  for (const Use& use : uses) {
    const Storage& storage = *Handles::of(*use.tensor).storage;
    node.operands.push_back({operand_of(use)});
    const bool is_new = storages.try_emplace(storage.spec.id, Handles::whole(*use.tensor)).second;
    if (!holds()) continue;
    if (use.access != Access::read) count_write(storage);
    if (is_new && recording.made.contains(storage.spec.id)) {
      storage.is_held.store(true, std::memory_order_relaxed);
    } else if (is_new) {
      refuse_if_held(call.name(), *use.tensor);
    }
  }
  recording.nodes.push_back(std::move(node));
}

void Recorder::add_launch(const Call& call, UserWorkPtr work, bool capturable,
                          std::span<const Use> uses) {
  add(call,
      {.kind = capturable ? Node::Kind::captured_launch : Node::Kind::launch,
       .name = work->name.c_str(),
       .function = static_cast<int>(functions.size())},
      uses);
  functions.push_back(std::move(work));
}

Generator DrawSource::take(RuntimeState& runtime, std::uint64_t earlier_runs) const {
  const auto counters = static_cast<std::uint64_t>(end - first);
  Generator own = start.value_or(Generator{});
  own.offset += earlier_runs * counters;
  if (worker < 0) return own;
  const Generator workers = runtime.take_counters(worker, nullptr, counters);
  if (!start) return workers;
  // Each rank has a stream of its own. Its upper half is far beyond what the user's own draws
  // reach.
  own.subsequence += workers.subsequence << 32;
  own.offset = (std::uint64_t{1} << 63) + workers.offset;
  return own;
}

void Recorder::add_draw(int worker, Generator* generator, std::uint64_t counters) {
  auto source = std::ranges::find_if(draws, [&](const DrawSource& known) {
    if (generator == nullptr) return !known.start && known.worker == worker;
    return known.worker < 0 && known.start && known.start->seed == generator->seed &&
           known.start->subsequence == generator->subsequence;
  });
  if (source == draws.end()) {
    source =
        draws.insert(source, {generator == nullptr ? worker : -1,
                              generator != nullptr ? std::optional(*generator) : std::nullopt});
  }
  Index first = source->end;
  if (const std::optional<Generator>& start = source->start) {
    first = static_cast<Index>(generator->offset - start->offset);
    generator->offset += counters;
    // A program may outlive the generator, so it cannot advance that as it runs. The generator
    // jumps past all that the runs will draw.
    if (first > counters_of_a_program / 2) {
      first -= counters_of_a_program;
    } else {
      generator->offset += counters_of_a_program;
    }
  }
  source->first = std::min(source->first, first);
  source->end = std::max(source->end, first + static_cast<Index>(counters));
  next_draw = {static_cast<int>(source - draws.begin()), static_cast<std::uint64_t>(first)};
}

void Recorder::add_draw(const DrawSource& source, const Generator& taken) {
  next_draw = {static_cast<int>(draws.size()), 0};
  draws.push_back(source);
  if (holds()) taken_counters.push_back(taken);
}

void leave_recording(const char* name) {
  Recorder* recorder = thread_choices().recorder;
  if (recorder == nullptr) return;
  if (recorder->refusal != nullptr)
    throw Error(ErrorCode::invalid_argument, fmt::format("{}: {}", name, recorder->refusal));
  if (recorder->holds()) return recorder->release();
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: this cannot be recorded; do it before or after the program runs, or "
                          "copy to or from a pinned tensor",
                          name));
}

void send_one_by_one(RuntimeState& runtime, std::span<const Node> nodes,
                     std::span<const Generator> counters,
                     const std::function<void(const BufferSpec&)>& after_last_use) {
  std::unordered_map<BufferId, const NodeOperand*> last_uses;
  for (const Node& node : nodes) {
    for (const NodeOperand& slot : node.operands) last_uses[slot.buffer.id] = &slot;
  }
  const ThreadChoices& choices = thread_choices();
  for (const Node& node : nodes) {
    Command command;
    command.name = node.name;
    command.stream = node.stream.value_or(choices.stream);
    command.blas_handle = node.blas_handle;
    command.is_private = choices.is_private;
    command.index_limit = node.index_limit;
    command.op = node.op;
    const Generator generator = node.generator(counters);
    if (auto* random = std::get_if<op::Random>(&command.op)) random->generator = generator;
    for (const NodeOperand& slot : node.operands)
      command.operands.push_back(slot.buffer, slot.type, slot.access, slot.layout);

    if (node.region || node.has_workspace) command.task = make_node_task(node, generator);
    if (!node.is_meeting()) {
      runtime.shared.inbox(node.worker).send(std::move(command));
    } else if (node.collective && node.collective->crosses_processes()) {
      send_when_agreed(runtime.shared, node.collective, terms_of_thread(), std::move(command),
                       nullptr, /*wait=*/true);
    } else {
      const std::vector<int> workers = node.collective ? node.collective->workers : node.workers();
      command.task = node.collective ? make_collective(node.collective)
                                     : make_cross_worker_op(workers, node.worker);
      runtime.shared.send_to_all(workers, command);
    }
    for (const NodeOperand& slot : node.operands) {
      if (last_uses[slot.buffer.id] == &slot) after_last_use(slot.buffer);
    }
  }
}

std::string_view terms_of_thread() {
  const ModelWatch* model = thread_choices().model;
  return model != nullptr ? std::string_view(model->terms) : std::string_view();
}

}  // namespace troupe::detail
