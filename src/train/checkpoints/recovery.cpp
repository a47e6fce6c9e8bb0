// A trainer's state: saving it, loading it, and finding out whether a failure has left it whole.
#include <algorithm>
#include <limits>

#include <troupe/troupe.hpp>

#include "train/trainer.hpp"

namespace troupe::detail {
namespace {

/// Shows whether the workers that hold a state have all finished the same updates.
class StepCounts {
 public:
  void add(const ModelState& state) {
    if (state.unsealed_steps.item<std::int64_t>().get() != 0) spoil();
    const std::vector<std::int64_t> tallies = state.tallies.download<std::int64_t>().get();
    const std::array own{tallies[0], -tallies[0], tallies[1], -tallies[1]};
    for (std::size_t i = 0; i < own.size(); ++i) highest_[i] = std::max(highest_[i], own[i]);
  }
  void spoil() { highest_.back() = 1; }

  /// Every process calls it.
  bool is_whole(const ModelGrid& grid) const {
    const std::vector<std::int64_t> all = largest_in("clear_error", grid.heads(), highest_);
    return all[0] == -all[1] && all[2] == -all[3] && all[4] != 1;
  }

 private:
  std::vector<std::int64_t> highest_ =
      std::vector<std::int64_t>(5, std::numeric_limits<std::int64_t>::min() / 2);
};

}  // namespace

void Trainer::refuse_if_torn(const char* who) const {
  require_of(who, !is_torn_,
             "a failure has left the trainer's state changed in part; load a checkpoint, or call "
             "`restore`");
}

ClearedError Trainer::clear_error() {
  // It stays so if this fails halfway.
  const bool was_torn = std::exchange(is_torn_, true);
  buffers_.adopt_users_writes();
  ModelStates sources, duplicates;
  for (const ModelState* state : grid.states)
    (grid.is_duplicate(*state) ? duplicates : sources).push_back(state);
  ClearedError all = clear_step_errors(sources, reducer_.accumulated());
  const auto note = [&](const ClearedError& cleared) {
    if (!all.error) all.error = cleared.error;
    return cleared;
  };
  note(clear_step_errors(duplicates));
  rooms_.release();
  StepCounts counts;
  for (const ModelState* state : sources) counts.add(*state);

  // An update may have failed on some workers only. If this fails too, rank 0's state is unchanged.
  for (const ModelPart& part : grid.parts) part.spread();
  const ClearedError again = note(clear_step_errors(grid.states));
  all.intact = all.intact && again.intact;
  reducer_.has_accumulated ? buffers_.note_accumulated() : buffers_.note_updated();
  monitor->forget_failures();
  if (was_torn || !all.intact || again.error) counts.spoil();
  all.intact = counts.is_whole(grid);
  is_torn_ = !all.intact;
  return all;
}

StateReader Trainer::state() {
  refuse_if_torn("state");
  require_of("state", !reducer_.has_accumulated,
             "gradients have been accumulated; take the step first");
  monitor->look();
  buffers_.adopt_users_writes();
  Tensors generators;
  for (const Worker& worker : grid.everyone.workers())
    generators.push_back(worker.upload(generator_rows({worker.generator()})));
  const HostArray rows = grid.everyone.all_gather(generators)[0].download().get();
  StateReader state(grid.parts);
  state.small["generators"] = rows;
  return state;
}

void Trainer::restore(const NamedArrays& outline, const ArraySource& source) {
  std::optional<Restoration> saved;
  std::exception_ptr failure;
  try {
    saved.emplace(outline, grid.parts);
  } catch (...) {
    failure = std::current_exception();
  }
  // Otherwise the processes would be out of step from here on.
  const bool fits_everywhere = largest_in("restore", grid.heads(), {saved ? 0 : 1})[0] == 0;
  if (!saved) std::rethrow_exception(failure);
  require_of("restore", fits_everywhere, "another process has no state that fits");

  clear_error();
  is_torn_ = true;
  failure = saved->load(source);
  monitor->restart_from(saved->skipped_steps());
  buffers_.note_updated();
  watch_.forget_draws();
  use_.counts_each = use_.counts_each || saved->has_missed_steps();
  reducer_.has_accumulated = false;
  for (const Worker& worker : grid.everyone.workers())
    worker.set_generator(saved->generator_of(grid.everyone.rank_of(worker)));

  const std::optional<Error> error = clear_step_errors(grid.states).error;
  is_torn_ = largest_in("restore", grid.heads(), {error || failure ? 1 : 0})[0] != 0;
  if (failure) std::rethrow_exception(failure);
  if (error) throw Error(*error);
  if (is_torn_) throw Error(ErrorCode::device, "restore: another process could not load the state");
}

}  // namespace troupe::detail
