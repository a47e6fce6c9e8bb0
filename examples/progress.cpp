// The speed is that of the latest stretch, since the first steps compile.
#include "progress.hpp"

#include <cmath>
#include <cstdio>
#include <utility>

#include <fmt/core.h>

namespace example {

void Progress::print(const std::string& start, std::int64_t done) {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> taken = now - std::exchange(time_, now);
  const double speed = static_cast<double>(done - std::exchange(done_, done)) / taken.count();
  const std::int64_t left =
      done < end_ ? std::llround(static_cast<double>(end_ - done) / speed) : 0;
  fmt::print("{}  {:.0f} {}/s  {}:{:02}:{:02} left\n", start, speed, unit_, left / 3600,
             left / 60 % 60, left % 60);
  static_cast<void>(std::fflush(stdout));
}

}  // namespace example
