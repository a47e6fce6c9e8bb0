// Takes the place of MPI in a build that has none.
#include <troupe/core/error.hpp>

#include "device/launcher.hpp"
#include "device/mpi.hpp"

namespace troupe::detail {

std::shared_ptr<Bootstrap> join_through_mpi() {
  const std::optional<Launcher> launcher = Launcher::find();
  if (!launcher) return nullptr;
  if (launcher->kind != Launcher::Kind::mpi) {
    warn_of_separate_copies(*launcher, /*built_with_mpi=*/false);
    return nullptr;
  }
  throw Error(
      ErrorCode::unavailable,
      "Runtime: this process is one of an MPI job, but troupe was built without MPI; install "
      "libopenmpi-dev and build again, or set Options::bootstrap, or turn Options::mpi off");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::shared_ptr<void> before_mpi_ends(std::function<void()> /*function*/) { return nullptr; }

void skip_mpi_finalize() {}

}  // namespace troupe::detail
