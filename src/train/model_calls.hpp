// The calls of the model on one batch, of which the first may stand for all.
#pragma once

#include <bit>

#include "api/groups/agreement.hpp"
#include "api/programs/held_call.hpp"
#include "train/header.hpp"
#include "train/layouts/reducer.hpp"
#include "train/optimizer/weight_use.hpp"

namespace troupe::detail {

class PassClock;

/// What the calls report to. It also tells the held call, if there is one, which ops are the
/// model's.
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
  void note_pass(const Pullback& pullback, const Losses& outcome) const {
    if (held == nullptr) return;
    held->note(pullback.outline());
    if (pullback.has_users_rule()) held->forbid_vouching();
    note_count(outcome.count);
    for (const auto& [name, metric] : outcome.metrics) {
      note(std::hash<std::string>()(name));
      note_count(metric.count);
    }
  }
  /// After the first call. If it is true, the whole step has been sent.
  bool replay_if_vouched() const {
    if (lockstep == nullptr) return held != nullptr && held->replay_if_vouched();
    const auto all_can = [&](bool can) { return lockstep->meet({can ? 0 : 1})[0] == 0; };
    return held != nullptr ? held->replay_if_vouched(all_can) : all_can(false);
  }

  HeldCall* held;
  ModelWatch& watch;
  MetricNames& metrics;
  /// By member, where its tallies go. Undefined if its last stage is in another process.
  Tensors headers;
  /// Null in an evaluation.
  Reducer* reducer = nullptr;
  WeightUse* use = nullptr;
  /// Null unless replicas span processes.
  Lockstep* lockstep = nullptr;
  PassClock* clock = nullptr;

 private:
  void note_count(const std::optional<Value>& count) const {
    if (count && count->tensor() == nullptr)
      note(std::bit_cast<std::uint64_t>(count->scalar().real()));
  }
};

}  // namespace troupe::detail
