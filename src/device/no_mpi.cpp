// Takes the place of MPI in a build that has none.
#include <troupe/core/error.hpp>

#include "device/mpi.hpp"

namespace troupe::detail {

std::shared_ptr<Bootstrap> join_through_mpi() {
  if (!started_as_job()) return nullptr;
  throw Error(
      ErrorCode::unavailable,
      "Runtime: this process is one of an MPI job, but troupe was built without MPI; install "
      "libopenmpi-dev and build again, or set Options::bootstrap, or turn Options::mpi off");
}

void skip_mpi_finalize() {}

}  // namespace troupe::detail
