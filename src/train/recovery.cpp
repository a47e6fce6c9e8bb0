// A trainer's state: saving it, loading it, and finding out whether a failure has left it whole.
#include <algorithm>
#include <limits>

#include <troupe/troupe.hpp>

#include "train/saved_state.hpp"
#include "train/trainer.hpp"

namespace troupe::detail {
namespace {

/// Shows whether the workers that hold a state have all finished the same updates.
class Census {
 public:
  void add(const ModelState& state, bool is_sealed) {
    const auto read = [](const Tensor& count) { return count.item<std::int64_t>().get(); };
    const std::int64_t steps = read(state.steps);
    if (is_sealed && read(state.sealed_steps) != steps) spoil();
    const std::int64_t skipped = read(state.skipped_steps);
    const std::array own{steps, -steps, skipped, -skipped};
    for (std::size_t i = 0; i < own.size(); ++i) highest_[i] = std::max(highest_[i], own[i]);
  }
  void spoil() { highest_.back() = 1; }

  /// Every process calls it.
  bool is_whole(const ModelGrid& grid) const {
    const std::vector<std::int64_t> all = grid.largest(highest_);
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
  const bool was_torn = std::exchange(is_torn_, is_guarded_);
  ModelStates sources, duplicates;
  for (const ModelState* state : grid.states)
    (is_guarded_ && grid.is_duplicate(*state) ? duplicates : sources).push_back(state);
  ClearedError all = clear_step_errors(sources, reducer_.accumulated());
  const auto note = [&](const ClearedError& cleared) {
    if (!all.error) all.error = cleared.error;
    return cleared;
  };
  note(clear_step_errors(duplicates));
  programs_.release_inputs();
  if (all.error) accumulated_buffers_.clear();
  Census census;
  for (const ModelState* state : is_guarded_ ? sources : ModelStates{})
    census.add(*state, !records_);

  // An update may have failed on some workers only. If this fails too, rank 0's state is unchanged.
  for (const ModelPart& part : grid.parts) part.spread();
  const ClearedError again = note(clear_step_errors(grid.states));
  all.intact = all.intact && again.intact;
  if (!is_guarded_) return all;
  if (was_torn || !all.intact || again.error) census.spoil();
  all.intact = census.is_whole(grid);
  is_torn_ = !all.intact;
  return all;
}

NamedArrays Trainer::state() const {
  refuse_if_torn("state");
  require_of("state", !reducer_.has_accumulated,
             "gradients have been accumulated; take the step first");
  warnings.look();
  Tensors generators;
  for (const Worker& worker : grid.everyone.workers())
    generators.push_back(worker.upload(generator_rows({worker.generator()})));
  const HostArray rows = grid.everyone.all_gather(generators)[0].download().get();
  NamedArrays state = save_state(grid.parts);
  state["generators"] = rows;
  return state;
}

void Trainer::restore(const NamedArrays& state) {
  std::optional<Restoration> saved;
  std::exception_ptr failure;
  try {
    saved.emplace(state, grid.parts);
  } catch (...) {
    failure = std::current_exception();
  }
  // Otherwise the processes would be out of step from here on.
  const bool fits_everywhere = grid.largest({saved ? 0 : 1})[0] == 0;
  if (!saved) std::rethrow_exception(failure);
  require_of("restore", fits_everywhere, "another process has no state that fits");

  warnings.look();
  clear_error();
  is_torn_ = is_guarded_;
  saved->load();
  warnings.restart_from(saved->skipped_steps());
  reducer_.has_accumulated = false;
  for (const Worker& worker : grid.everyone.workers())
    worker.set_generator(saved->generator_of(grid.everyone.rank_of(worker)));
  if (!is_guarded_) return;

  const std::optional<Error> error = clear_step_errors(grid.states).error;
  is_torn_ = grid.largest({error ? 1 : 0})[0] != 0;
  if (error) throw Error(*error);
  if (is_torn_) throw Error(ErrorCode::device, "restore: another process could not load the state");
}

}  // namespace troupe::detail
