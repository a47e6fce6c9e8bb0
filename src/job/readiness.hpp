// What workers report before they launch what their processes have agreed on.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "device/communicator.hpp"

namespace troupe::detail {

/// Of one worker, or of several together.
struct Readiness {
  /// If set, all skip.
  std::optional<Error> failure{};
  /// An input may yet turn out to have failed.
  bool has_open_verdicts = false;
  /// For the communicators that are still to be made, by their leaders.
  std::map<std::vector<int>, CommunicatorId> ids{};
  /// For collectives in a graph: the captures that all could launch.
  std::vector<std::uint64_t> captures{};
  /// All may capture a new one. In `Job::confirm`, all have.
  bool may_capture = false;

  void merge(const Readiness& other) {
    if (!failure) failure = other.failure;
    has_open_verdicts = has_open_verdicts || other.has_open_verdicts;
    ids.insert(other.ids.begin(), other.ids.end());
    std::erase_if(captures,
                  [&](auto number) { return std::ranges::count(other.captures, number) == 0; });
    may_capture = may_capture && other.may_capture;
  }
};

}  // namespace troupe::detail
