// Graphs that hold collectives between the GPUs of several processes.
#pragma once

#include "actors/collectives/local_agreement.hpp"
#include "actors/commands/run.hpp"

namespace troupe::detail {

/// The task of each of the agreement's workers' pieces in one run. `piece` is any one of those, and
/// `process` is this one.
TaskPtr make_process_graphs(const Piece& piece, const RunContext& run,
                            const LocalAgreementPtr& agreement, int process);

}  // namespace troupe::detail
