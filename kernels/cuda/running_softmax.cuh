// A query's sums are kept relative to its greatest score so far, so no more than a tile of scores
// exists at a time. Sums over parts of the keys are merged in the same way.
#pragma once

#include <functional>

#include "kernels/cuda/attention.cuh"

namespace troupe::detail::kernels {

template <int M>
struct RunningSoftmax {
  __device__ __forceinline__ RunningSoftmax() {
    each_own_row<M>([&](int m, int half) { peak[m][half] = std::numeric_limits<float>::lowest(); });
  }

  using Factors = std::array<std::array<float, 2>, M>;

  /// Turns scores into weights. Returns what brings the sums so far to the same footing.
  template <int Keys>
  __device__ __forceinline__ Factors weigh(Sums<M, Keys>& scores) {
    Factors factors;
    each_own_row<M>([&](int m, int half) {
      float higher = peak[m][half];
      each_in_row<Keys>(half,
                        [&](int piece, int i) { higher = fmaxf(higher, scores[m][piece][i]); });
      higher = along_row(higher, [](float a, float b) { return fmaxf(a, b); });
      factors[m][half] = exponential(peak[m][half] - higher);
      peak[m][half] = higher;
      float more = 0;
      each_in_row<Keys>(half, [&](int piece, int i) {
        more += scores[m][piece][i] = exponential(scores[m][piece][i] - higher);
      });
      sum[m][half] = fmaf(sum[m][half], factors[m][half], more);
    });
    return factors;
  }
  template <int Size>
  static __device__ __forceinline__ void rescale(Sums<M, Size>& y, const Factors& factors) {
    each_own_row<M>([&](int m, int half) {
      each_in_row<Size>(half, [&](int piece, int i) { y[m][piece][i] *= factors[m][half]; });
    });
  }

  /// Takes in a tile of keys from number `first` on, and their values. `q` is the warp's own rows.
  /// `hide_more` gets the scores last.
  template <class Shape, class Rows, class HideMore = std::identity>
  __device__ __forceinline__ void add_keys(Sums<M, Shape::size>& y, Rows q, Rows k, Rows v,
                                           float scale, const KeyLimits<M>& limits, int first,
                                           const HideMore& hide_more = {}) {
    constexpr int keys = Shape::passing;
    if (first >= limits.any) return;
    Sums<M, keys> scores = q.template times_rows<M, keys>(k);
    each_own_row<M>([&](int m, int half) {
      each_in_row<keys>(half, [&](int piece, int i) { scores[m][piece][i] *= scale; });
    });
    limits.template hide_unseen<keys>(scores, first, least<float>());
    static_cast<void>(hide_more(scores));
    rescale<Shape::size>(y, weigh<keys>(scores));
    v.template add_weighted<M, keys, Shape::size>(y, scores, 0);
  }

  __device__ __forceinline__ void finish() {
    each_own_row<M>([&](int m, int half) {
      sum[m][half] = along_row(sum[m][half], [](float a, float b) { return a + b; });
    });
  }
  __device__ __forceinline__ float share(int m, int half) const {
    return sum[m][half] == 0 ? 0 : 1 / sum[m][half];
  }
  __device__ __forceinline__ float log_sum(int m, int half) const {
    return peak[m][half] + logf(sum[m][half]);
  }
  /// This thread's elements of a finished row.
  template <int Size>
  __device__ __forceinline__ void write_row(const Sums<M, Size>& y, int m, int half,
                                            float* to) const {
    const float own = share(m, half);
#pragma unroll
    for (int piece = 0; piece < Size / 8; ++piece) {
      store_pack(to + own_column(piece, 0),
                 Pack<float, 2>{{y[m][piece][2 * half] * own, y[m][piece][(2 * half) + 1] * own}});
    }
  }

  std::array<std::array<float, 2>, M> peak, sum{};
};

/// Four elements of a weighted sum of parts, and its weights' total, both relative to `peak`.
struct alignas(16) Merged {
  __device__ __forceinline__ void add(const Merged& other) {
    const float higher = fmaxf(peak, other.peak), own = exponential(peak - higher),
                theirs = exponential(other.peak - higher);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums.at[j] = fmaf(sums.at[j], own, other.sums.at[j] * theirs);
    total = fmaf(total, own, other.total * theirs);
    peak = higher;
  }
  static __device__ __forceinline__ Merged nothing() {
    return {{}, std::numeric_limits<float>::lowest(), 0};
  }

  Pack<float, 4> sums;
  float peak, total;
};

}  // namespace troupe::detail::kernels
