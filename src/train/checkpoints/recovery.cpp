// An optimiser's state: saving it, loading it, and finding out whether a failure has left it whole.
#include <algorithm>
#include <limits>

#include <troupe/troupe.hpp>

#include "api/groups/agreement.hpp"
#include "train/optimizer/optimizer_core.hpp"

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
  bool is_whole(const Group& everyone) const {
    const std::vector<std::int64_t> all = largest_in("clear_error", everyone, highest_);
    return all[0] == -all[1] && all[2] == -all[3] && all[4] != 1;
  }

 private:
  std::vector<std::int64_t> highest_ =
      std::vector<std::int64_t>(5, std::numeric_limits<std::int64_t>::min() / 2);
};

}  // namespace

void OptimizerCore::refuse_if_torn(const char* who) const {
  require_of(who, !is_torn,
             "a failure has left the trainer's state changed in part; load a checkpoint, or call "
             "`restore`");
}

ClearedError OptimizerCore::clear_error(const Tensors& others) {
  // It stays so if this fails halfway.
  const bool was_torn = std::exchange(is_torn, true);
  buffers.adopt_users_writes();
  ModelStates sources, duplicates;
  for (const ModelState* state : states)
    (state->is_duplicate() ? duplicates : sources).push_back(state);
  ClearedError all = clear_step_errors(sources, others);
  const auto note = [&](const ClearedError& cleared) {
    if (!all.error) all.error = cleared.error;
    return cleared;
  };
  note(clear_step_errors(duplicates));
  StepCounts counts;
  for (const ModelState* state : sources) counts.add(*state);

  // An update may have failed on some workers only. If this fails too, rank 0's state is unchanged.
  for (const ModelPart& part : parts) part.spread();
  const ClearedError again = note(clear_step_errors(states));
  all.intact = all.intact && again.intact;
  !others.empty() ? buffers.note_accumulated() : buffers.note_updated();
  monitor->forget_failures();
  if (was_torn || !all.intact || again.error) counts.spoil();
  all.intact = counts.is_whole(everyone);
  is_torn = !all.intact;
  return all;
}

StateReader OptimizerCore::state(const CheckpointOptions& options) {
  refuse_if_torn("state");
  monitor->look();
  buffers.adopt_users_writes();
  Tensors generators;
  for (const Worker& worker : everyone.workers())
    generators.push_back(worker.upload(generator_rows({worker.generator()})));
  const HostArray rows = everyone.all_gather(generators)[0].download().get();
  StateReader state(parts, spanning_, options);
  state.small["generators"] = rows;
  return state;
}

void OptimizerCore::restore(const NamedArrays& outline, const ArraySource& source,
                            const std::function<void()>& drop_gradients) {
  std::optional<Restoration> saved;
  std::exception_ptr failure;
  try {
    saved.emplace(outline, parts);
  } catch (...) {
    failure = std::current_exception();
  }
  // Otherwise the processes would be out of step from here on.
  const bool fits_everywhere = largest_in("restore", everyone, {saved ? 0 : 1})[0] == 0;
  if (!saved) std::rethrow_exception(failure);
  require_of("restore", fits_everywhere, "another process has no state that fits");
  if (saved->lacks_frozen_weights()) saved->compare_frozen(frozen_checksums(parts, spanning_));

  drop_gradients();
  is_torn = true;
  failure = saved->load(source);
  monitor->restart_from(saved->skipped_steps());
  buffers.note_updated();
  use.counts_each = use.counts_each || saved->has_missed_steps();
  for (const Worker& worker : everyone.workers())
    worker.set_generator(saved->generator_of(everyone.rank_of(worker)));

  const std::optional<Error> error = clear_step_errors(states).error;
  is_torn = largest_in("restore", everyone, {error || failure ? 1 : 0})[0] != 0;
  if (failure) std::rethrow_exception(failure);
  if (error) throw Error(*error);
  if (is_torn) throw Error(ErrorCode::device, "restore: another process could not load the state");
}

}  // namespace troupe::detail
