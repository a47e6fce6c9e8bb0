// The calls of the model in one step, of which the first may stand for all.
#pragma once

#include "api/programs/held_call.hpp"
#include "api/send/model_watch.hpp"
#include "train/optimizer/weight_use.hpp"

namespace troupe::detail {

/// Tells the step's held call, if it has one, which ops are the model's.
struct ModelCalls {
  /// The ops between these two belong to the call with this number. The first call has 0.
  void enter(std::size_t call) const {
    if (held != nullptr) held->attribute_to(call);
  }
  void leave() const {
    if (held != nullptr) held->attribute_to(std::nullopt);
  }
  /// See `HeldCall::note`.
  void note(std::uint64_t fact) const {
    if (held != nullptr) held->note(fact);
  }
  void note_pass(const Pullback& pullback) const {
    if (held == nullptr) return;
    held->note(pullback.outline());
    if (pullback.has_users_rule()) held->forbid_vouching();
  }
  /// After the first call. If it is true, the whole step has been sent.
  bool replay_if_vouched() const { return held != nullptr && held->replay_if_vouched(); }

  HeldCall* held;
  ModelWatch& watch;
  WeightUse& use;
};

}  // namespace troupe::detail
