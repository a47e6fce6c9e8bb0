// How fast training goes, and how long it has left.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace example {

class Progress {
 public:
  /// It counts `unit`s, such as "tokens". So many are `done` already, of all up to `end`.
  Progress(std::string unit, std::int64_t done, std::int64_t end)
      : unit_(std::move(unit)), done_(done), end_(end) {}

  /// Prints a line: `start`, the speed since the last line, and the time left at that speed.
  void print(const std::string& start, std::int64_t done);

 private:
  std::string unit_;
  std::int64_t done_, end_;
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

}  // namespace example
