// Reaching the job's other processes through MPI.
#pragma once

#include <memory>

#include <troupe/core/bootstrap.hpp>

namespace troupe::detail {

/// Null if this process is alone. Throws if it is not, and MPI cannot be used.
std::shared_ptr<Bootstrap> join_through_mpi();
/// A process has been lost, so finalising MPI at exit could hang.
void skip_mpi_finalize();

/// Whether a launcher has started this process as one of several.
bool started_as_job();

}  // namespace troupe::detail
