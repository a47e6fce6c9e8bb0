// Picks the host kernel for an op, and runs the portable ones.
#include "device/host/kernels.hpp"

#include <algorithm>
#include <tuple>
#include <vector>

#include "device/epilogue.hpp"
#include "device/scaled_product.hpp"
#include "kernels/portable/portable.hpp"

namespace troupe::detail {
namespace {

class Host {
 public:
  template <class Body>
  void each(Index count, const Body& body) {
    for (Index i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  void rows(Index count, Index /*columns*/, const Body& body) {
    for (Index row = 0; row < count; ++row) body(kernels::LoneThread<true>{}, row);
  }

  template <class Body>
  void each_row(const Body& body) {
    rows(body.x.count, body.x.columns, kernels::OnPlainRows<Body>{body});
  }

  template <class T, class Make>
  void generate(T* out, Index count, const Make& make) {
    constexpr Index n = sizeof(make(0)) / sizeof(T);
    for (Index first = 0; first < count; first += n)
      kernels::write_some(out + first, make(first / n), count - first);
  }

  template <class Locate>
  void move_rows(kernels::RowMoves moves, const Locate& locate) {
    for (Index row = 0; row < moves.count; ++row) {
      const auto [to, from] = locate(row);
      if (to == nullptr) continue;
      from != nullptr ? std::copy_n(from, moves.bytes, to)
                      : std::fill_n(to, moves.bytes, std::byte{});
    }
  }

  std::byte* scratch(std::size_t bytes) {
    scratch_.resize(bytes);
    return scratch_.data();
  }

  template <class Make>
  kernels::Sorted sorted(Index count, int /*bits*/, const Make& make, std::size_t more) {
    // Equal keys keep their order. `make` may read the last call's results.
    std::vector<std::tuple<std::uint64_t, Index, Index>> all(count);
    for (Index i = 0; i < count; ++i) {
      const auto [key, value] = make(i);
      all[i] = {key, i, value};
    }
    std::ranges::sort(all);
    keys_.resize(count);
    values_.resize(count);
    for (Index i = 0; i < count; ++i) std::tie(keys_[i], std::ignore, values_[i]) = all[i];
    return {keys_.data(), values_.data(), scratch(more)};
  }

 private:
  std::vector<std::byte> scratch_;
  std::vector<std::uint64_t> keys_;
  std::vector<Index> values_;
};

void top_k_on_host(const kernels::TopKRows& job) {
  std::vector<std::pair<std::uint64_t, Index>> ranked(job.columns);
  for (Index row = 0; row < job.positions.count; ++row) {
    for (Index column = 0; column < job.columns; ++column)
      ranked[column] = {kernels::ByValue{job}((row * job.columns) + column).key, column};
    std::ranges::partial_sort(ranked, ranked.begin() + job.positions.columns);
    for (Index rank = 0; rank < job.positions.columns; ++rank)
      job.place(row, rank, ranked[rank].second);
  }
}

}  // namespace

void run_on_host(const Op& op, std::span<const View> views, Flag* flag) {
  const auto run_part = [flag](const Op& part, std::span<const View> own) {
    run_on_host(part, own, flag);
  };
  std::visit(
      [&]<class Kind>(const Kind& kind) {
        if constexpr (std::is_same_v<Kind, op::Copy>) {
          map_on_host(kernels::plan_copy(views));
        } else if constexpr (std::is_same_v<Kind, op::Map>) {
          map_on_host(kernels::plan_map(kind, views));
        } else if constexpr (std::is_same_v<Kind, op::Reduce>) {
          reduce_on_host(kind, views);
        } else if constexpr (std::is_same_v<Kind, op::Matmul>) {
          const WidenedWeights weights(views);
          std::vector<std::byte> spare(weights.spare_bytes());
          spare.empty() ? matmul_on_host(kind, views)
                        : matmul_on_host(kind, weights.convert(spare.data(), run_part));
        } else if constexpr (std::is_same_v<Kind, op::MergedMatmul>) {
          for_each_merged_op(kind, views, run_part);
        } else if constexpr (std::is_same_v<Kind, op::ThinProducts>) {
          std::vector<std::byte> spare(spare_bytes(kind, views));
          for_each_merged_op(kind, views, spare.data(), run_part);
        } else if constexpr (std::is_same_v<Kind, op::ScaledMatmul>) {
          const WidenedProduct widened(kind, views);
          std::vector<std::byte> spare(widened.spare_bytes());
          widened.for_each_op(spare.data(), run_part);
        } else if constexpr (std::is_same_v<Kind, op::TopK>) {
          top_k_on_host(kernels::TopKRows(views));
        } else {
          if constexpr (std::is_same_v<Kind, op::Convolve>) {
            if (try_convolve_on_host(kind, views)) return;
          }
          Host host;
          kernels::run(host, kind, views, flag);
        }
      },
      op);
}

}  // namespace troupe::detail
