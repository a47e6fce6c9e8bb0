// Reaching the job's other processes through MPI.
#pragma once

#include <functional>
#include <memory>

#include <troupe/core/bootstrap.hpp>

namespace troupe::detail {

/// Null if this process is alone, with a warning if it was started as one of several that MPI
/// cannot join. Throws if they are an MPI job, and MPI cannot be used.
std::shared_ptr<Bootstrap> join_through_mpi();
/// A process has been lost, so finalising MPI at exit could hang.
void skip_mpi_finalize();

/// If troupe has started MPI, and the process calls `exit(0)` while the result lives, `function` is
/// called before MPI ends. With another status the process ends at once.
std::shared_ptr<void> before_mpi_ends(std::function<void()> function);

}  // namespace troupe::detail
