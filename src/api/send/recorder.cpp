// Turns calls into nodes.
#include "api/send/recorder.hpp"

#include <algorithm>
#include <utility>

#include "api/send/observer.hpp"

namespace troupe::detail {

namespace {

constexpr Index counters_of_a_program = Index{1} << 48;

}  // namespace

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
  for (const Use& use : uses) {
    const TensorState& state = Handles::of(*use.tensor);
    node.operands.push_back({operand_of(use)});
    storages.emplace(state.storage->spec.id, Handles::whole(*use.tensor));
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
  // The upper half is far beyond what the user's own draws reach.
  own.offset = (std::uint64_t{1} << 63) + workers.offset - first;
  return own;
}

void Recorder::add_draw(int worker, Generator* generator, std::uint64_t counters) {
  auto source = std::ranges::find_if(draws, [&](const DrawSource& known) {
    if (generator == nullptr) return !known.start && known.worker == worker;
    return known.start && known.start->seed == generator->seed &&
           known.start->subsequence == generator->subsequence;
  });
  if (source == draws.end()) {
    source =
        draws.insert(source, {generator == nullptr || draws_follow_workers ? worker : -1,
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
    } else if (!draws_follow_workers) {
      generator->offset += counters_of_a_program;
    }
  }
  source->first = std::min(source->first, first);
  source->end = std::max(source->end, first + static_cast<Index>(counters));
  next_draw = {static_cast<int>(source - draws.begin()), static_cast<std::uint64_t>(first)};
}

void refuse_in_recording(const char* name) {
  if (thread_choices().recorder == nullptr) return;
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format("{}: this cannot be recorded; do it before or after the program runs, or "
                  "copy to or from a pinned tensor, or in a DataParallel, set record = false",
                  name));
}

}  // namespace troupe::detail
