// Where one op stands in a graph.
#pragma once

#include <vector>

namespace troupe::detail {

struct NodeOrder {
  static constexpr int max_tracks = 8;

  /// Earlier nodes that it waits for.
  std::vector<int> after{};
  /// The nodes of one track run one at a time, in order, so they can share scratch space.
  int track = 0;
};

}  // namespace troupe::detail
