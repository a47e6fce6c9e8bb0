// The ops of a step of generation, which are not public. core/ops/generation.hpp has their forms.
#pragma once

#include <functional>
#include <optional>

#include <troupe/tensor.hpp>

#include "core/ops/generation.hpp"

namespace troupe::detail {

struct PagedTokens {
  Tensor rows, positions, first_pages, pages;
  /// Those of runs may be undefined.
  Tensor lone_spans{}, run_spans{};
  Tensor arrivals{};
  int split_runs = 0, lone_tokens = 1;
};

/// Returns the ids.
Tensor store_tokens(const Tensor& cache, const Tensor& given, const Tensor& choices,
                    const Tensor& rows);
/// The options of `TokenContext::attend`.
struct AttendOptions {
  std::optional<double> scale;
  std::optional<std::int64_t> window;
};
/// Stores k and v, and then attends. A window is shorter than the longest sequence.
Tensor paged_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cache,
                       const PagedTokens& tokens, const AttendOptions& options);
void choose_tokens(const Tensor& choices, const Tensor& logits, const Tensor& settings,
                   const Tensor& ids, const Tensor& pages);

/// Checks q, k and v as `attention` does. They may be on a group, and split by their heads. It
/// calls `attend` with the plain tensors of each member that has heads, and joins the results.
using AttendToShare =
    std::function<Tensor(std::size_t member, const Tensor& q, const Tensor& k, const Tensor& v)>;
Tensor attend_by_shares(const Tensor& q, const Tensor& k, const Tensor& v,
                        const AttendToShare& attend);

}  // namespace troupe::detail
