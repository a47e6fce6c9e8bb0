// The schedules that troupe has. They use nothing that a user's could not.
#include <algorithm>

#include <fmt/core.h>

#include <troupe/core/error.hpp>
#include <troupe/schedule.hpp>

namespace troupe {
namespace {

using enum PassKind;

Schedule empty_schedule(int stages, int micro_batches, int chunks = 1) {
  constexpr double most = 1 << 22;
  if (std::min(stages, chunks) >= 1 && micro_batches >= 0 &&
      1.0 * stages * chunks * std::max(micro_batches, 1) <= most)
    return Schedule(stages);
  throw Error(ErrorCode::invalid_argument,
              fmt::format("schedule: there are {} stages, {} micro-batches and {} chunks; use 1 or "
                          "more of each, with a product of at most {}",
                          stages, micro_batches, chunks, most));
}

// So many forward passes, then one of each kind in turn, and then the rest.
std::vector<StagePass> in_turns(const std::vector<StagePass>& forwards,
                                const std::vector<StagePass>& backwards, int ahead) {
  std::vector<StagePass> passes;
  for (int i = 0; i < std::ssize(forwards) + ahead; ++i) {
    if (i < std::ssize(forwards)) passes.push_back(forwards[i]);
    if (i >= ahead) passes.push_back(backwards[i - ahead]);
  }
  return passes;
}

std::vector<StagePass> each_of(PassKind kind, int micro_batches) {
  std::vector<StagePass> passes(micro_batches, {kind});
  for (int i = 0; i < micro_batches; ++i) passes[i].micro_batch = i;
  return passes;
}

}  // namespace

Schedule gpipe_schedule(int stages, int micro_batches) {
  Schedule schedule = empty_schedule(stages, micro_batches);
  for (auto& passes : schedule)
    passes =
        in_turns(each_of(forward, micro_batches), each_of(backward, micro_batches), micro_batches);
  return schedule;
}

Schedule one_forward_one_backward_schedule(int stages, int micro_batches) {
  Schedule schedule = empty_schedule(stages, micro_batches);
  for (int stage = 0; stage < stages; ++stage) {
    schedule[stage] = in_turns(each_of(forward, micro_batches), each_of(backward, micro_batches),
                               std::min(stages - 1 - stage, micro_batches));
  }
  return schedule;
}

// The micro-batches go in rounds of at least one for each stage, and each round through all chunks.
Schedule interleaved_schedule(int stages, int micro_batches, int chunks) {
  Schedule schedule = empty_schedule(stages, micro_batches, chunks);
  const int rounds = std::max(micro_batches / stages, 1),
            longest = (micro_batches + rounds - 1) / rounds;
  std::vector<StagePass> forwards, backwards;
  for (int round = 0, first = 0; round < rounds; ++round) {
    const int size = (micro_batches + rounds - 1 - round) / rounds;
    for (int i = 0; i < size * chunks; ++i) {
      forwards.push_back({forward, first + (i % size), i / size});
      backwards.push_back({backward, first + (i % size), chunks - 1 - (i / size)});
    }
    first += size;
  }
  for (int stage = 0; stage < stages; ++stage)
    schedule[stage] =
        in_turns(forwards, backwards, (2 * (stages - 1 - stage)) + ((chunks - 1) * longest));
  return schedule;
}

Schedule zero_bubble_schedule(int stages, int micro_batches) {
  Schedule schedule = one_forward_one_backward_schedule(stages, micro_batches);
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<StagePass> passes;
    int next = 0;
    for (const StagePass& pass : schedule[stage]) {
      passes.push_back({pass.kind == backward ? input_gradients : forward, pass.micro_batch});
      if (pass.kind == backward && pass.micro_batch >= stage)
        passes.push_back({weight_gradients, next++});
    }
    while (next < micro_batches) passes.push_back({weight_gradients, next++});
    schedule[stage] = std::move(passes);
  }
  return schedule;
}

}  // namespace troupe
