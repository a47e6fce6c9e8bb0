// Carries a failure to the other processes together with a collective's data.
#pragma once

#include "actors/collectives/routes.hpp"
#include "actors/execution/executor.hpp"

namespace troupe::detail {

/// A bad index is known only once the device has come to it, and the host must not wait for that.
/// So a host function in the stream writes the error into a *notice*, which the leaders combine
/// beside the data. If it holds one, each puts back what its outputs held, and fails them.
///
/// It is for one leader's launch: call `note` and `add_to` in the stream's order, and then
/// `finish`. The notice belongs to the worker, whose launches between GPUs never overlap.
class FailureRelay {
 public:
  /// Allocates the worker's notice, unless it has one.
  static void reserve(Executor& executor);

  /// `heard` is failed if the notice holds an error, and must have been made with a flag.
  FailureRelay(Executor& executor, int leader_rank, VerdictPtr heard);

  /// Writes the inputs' failure, if they have one. The stream must follow the work on them.
  void note(DeviceStream& stream, Upstream inputs) const;
  /// `note` in two steps, for a graph. It captures the first, and each launch follows the second.
  void enqueue_note(DeviceStream& stream) const;
  void expect_note(Upstream inputs) const;

  /// Adds the notice to a collective, and the steps that keep `outputs`. False if there is no room
  /// for those. The route uses the stream's scratch space.
  bool add_to(Route& route, DeviceStream& stream, std::span<const View> outputs) const;
  /// Raised, on the device, once a collective has brought an error.
  FlagRef flag() const;
  /// Reads the notice, and empties it.
  void finish(DeviceStream& stream) const;

 private:
  struct Notice;
  static Notice& notice_of(Executor& executor);

  Executor* executor_;
  Notice* notice_;
  int leader_rank_;
  VerdictPtr heard_;
};

}  // namespace troupe::detail
