// What the backward pass over the queries works out first.
#pragma once

#include "kernels/cuda/attention.cuh"
#include "kernels/portable/attention_grad.hpp"

namespace troupe::detail::kernels {

/// For the four threads that share a row. It also stores them, for the pass over the keys.
template <class Shape>
__device__ __forceinline__ QueryTerms<float> find_terms(
    const AttentionGradOperands<typename Shape::T>& job, const Sequence& sequence, int query,
    int head) {
  constexpr int n = pack_size<typename Shape::T>;
  const bool exists = query < sequence.queries;
  const Index token = sequence.start + query, line = job.line(sequence.batch, token, head);
  float drift = 0;
#pragma unroll 4
  for (int column = lane_number() % 4 * n; exists && column < job.size; column += 4 * n) {
    const auto y = load_some<n>(job.y.at(sequence.batch, token, head) + column, job.size - column);
    const auto dy =
        load_some<n>(job.dy.at(sequence.batch, token, head) + column, job.size - column);
#pragma unroll
    for (int j = 0; j < n; ++j) drift = fmaf(widen(y.at[j]), widen(dy.at[j]), drift);
  }
  const QueryTerms<float> terms{exists ? job.log_sums[line] : 0,
                                along_row(drift, [](float a, float b) { return a + b; })};
  if (exists && lane_number() % 4 == 0) job.terms[line] = terms;
  return terms;
}

}  // namespace troupe::detail::kernels
