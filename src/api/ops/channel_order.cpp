// The two permutations between PyTorch's order of axes and that of memory.
#include "api/ops/channel_order.hpp"

#include <algorithm>
#include <numeric>

#include <troupe/ops/views.hpp>

namespace troupe::detail {

Tensor channels_to_end(const Tensor& x, int rank) {
  if (x.rank() < rank) return channels_to_end(unsqueeze(x, 0), rank);
  std::vector<int> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  return permute(x, axes);
}

Tensor channels_to_front(const Tensor& y) {
  Handles::of(y).storage->is_reordered.store(true, std::memory_order_relaxed);
  std::vector<int> axes(y.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + 1, axes.end() - 1, axes.end());
  return permute(y, axes);
}

}  // namespace troupe::detail
