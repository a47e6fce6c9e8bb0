// One copy of a served model: the workers that run it, and its weights.
#pragma once

#include <atomic>
#include <optional>
#include <shared_mutex>
#include <utility>

#include <troupe/collectives.hpp>

namespace troupe::detail {

struct ModelReplica {
  explicit ModelReplica(Group group) : group(std::move(group)) {}

  /// Set if one of its workers has failed, or if it has lost its weights.
  std::optional<Error> failure() const {
    if (has_lost_weights_) return lost_weights_;
    for (const Worker& worker : group.workers()) {
      if (std::optional<Error> error = worker.failure()) return error;
    }
    return std::nullopt;
  }

  /// Only one thread may call it, and only once.
  void lose_weights(const Error& cause) {
    lost_weights_ = cause;
    has_lost_weights_ = true;
  }

  Group group;
  Tensors weights{};
  /// Held shared while a batch's program is enqueued, and exclusively while new weights
  /// are copied in, so that no batch sees a mix of old and new weights.
  alignas(128) std::shared_mutex weights_mutex{};

 private:
  alignas(128) std::atomic<bool> has_lost_weights_{false};
  std::optional<Error> lost_weights_;
};

}  // namespace troupe::detail
