// A profiler names its library in the environment, and NVTX loads that.
#include "device/nsight.hpp"

#include <cstdlib>

#include <nvtx3/nvToolsExt.h>

namespace troupe::detail {

bool nsight_is_attached() {
  static const bool attached =
      std::getenv("NVTX_INJECTION64_PATH") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  return attached;
}

void push_range(const char* name) { nvtxRangePushA(name); }
void pop_range() { nvtxRangePop(); }
std::uint64_t start_range(const char* name) { return nvtxRangeStartA(name); }
void end_range(std::uint64_t id) { nvtxRangeEnd(id); }

}  // namespace troupe::detail
