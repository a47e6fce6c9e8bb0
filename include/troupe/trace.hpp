// Naming stretches of work in a trace. `Options::trace` turns tracing on.
#pragma once

#include <functional>
#include <string>

#include <troupe/worker.hpp>

namespace troupe {

/// Covers the work that the worker gets on the current stream while this lives, in a trace and in
/// Nsight. If neither is on, or in a recording, it does nothing.
class Region {
 public:
  [[nodiscard]] Region(const Worker& worker, std::string name);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

 private:
  std::function<void()> end_;
};

}  // namespace troupe
