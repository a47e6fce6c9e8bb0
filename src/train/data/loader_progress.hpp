// What a checkpoint needs to know of a loader.
#pragma once

#include <troupe/loader.hpp>

namespace troupe::detail {

struct LoaderProgress {
  static LoaderProgress of(const Loader& loader);

  std::int64_t position, batch;
  std::uint64_t seed;
  std::chrono::steady_clock::time_point last_batch;
};

}  // namespace troupe::detail
