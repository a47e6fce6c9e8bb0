// Picks the host kernel for an op, and runs the portable ones.
#include "device/host/kernels.hpp"

#include <algorithm>
#include <vector>

#include "kernels/portable/portable.hpp"

namespace troupe::detail {
namespace {

struct LoneThread {
  // A GPU adds a row up as a tree. One thread needs the extra bits to be as accurate.
  template <class W>
  using Total = std::conditional_t<std::is_same_v<W, double>, long double, double>;
  static constexpr int lane = 0;
  static constexpr int size = 1;

  template <class W>
  W sum(W value) const {
    return value;
  }
  template <class S, class Merge>
  S reduce(S value, const Merge& /*merge*/) const {
    return value;
  }
  template <class W>
  W max(W value) const {
    return value;
  }
};

struct Host {
  std::vector<kernels::SortItem> items;

  template <class Make>
  const kernels::SortItem* sorted(Index count, const Make& make) {
    items.resize(count);
    for (Index i = 0; i < count; ++i) items[i] = make(i);
    std::ranges::sort(items, std::less{});
    return items.data();
  }

  template <class Body>
  void each(Index count, const Body& body) {
    for (Index i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  void rows(Index count, Index /*columns*/, const Body& body) {
    for (Index row = 0; row < count; ++row) body(LoneThread{}, row);
  }
};

}  // namespace

void run_on_host(const Op& op, std::span<const View> views, Flag* flag) {
  std::visit(
      [&]<class Kind>(const Kind& kind) {
        if constexpr (std::is_same_v<Kind, op::Copy>) {
          map_on_host(kernels::plan_copy(views));
        } else if constexpr (std::is_same_v<Kind, op::Map>) {
          map_on_host(kernels::plan_map(kind, views));
        } else if constexpr (std::is_same_v<Kind, op::Reduce>) {
          reduce_on_host(kind, views);
        } else if constexpr (std::is_same_v<Kind, op::Matmul>) {
          matmul_on_host(kind, views);
        } else {
          Host host;
          kernels::run(host, kind, views, flag);
        }
      },
      op);
}

}  // namespace troupe::detail
