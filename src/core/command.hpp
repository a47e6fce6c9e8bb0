// The message that a worker receives.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "core/op.hpp"
#include "core/operand.hpp"

namespace troupe::detail {

class Task;

/// Storages whose last handle has gone. They travel with the next command, which halves the traffic
/// of a loop that makes and drops temporaries.
struct Drops {
  std::array<BufferId, 3> ids{};
  std::size_t count = 0;

  std::span<const BufferId> list() const { return {ids.data(), count}; }
};

struct Command {
  /// The op's name in messages. Null if the command only carries `drops`.
  const char* name = nullptr;
  int stream = 0;
  int blas_handle = 0;
  /// Its sender hears of its failure through a future, so `synchronize` leaves that out.
  bool is_private = false;
  /// Host memory that the command holds while it is queued.
  std::size_t bytes = 0;
  /// These take effect before the command does.
  Drops drops{};
  /// If not negative, the op reads indices and flags any outside [0, index_limit).
  Index index_limit = -1;
  Op op{};
  /// Set for everything but a built-in op on one worker's own tensors.
  std::shared_ptr<Task> task{};
  OperandList operands;
};

}  // namespace troupe::detail
