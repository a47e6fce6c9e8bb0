// A query's sums are kept relative to its greatest score so far, so no more than a tile of scores
// exists at a time. Sums over parts of the keys are merged in the same way.
#pragma once

#include <functional>

#include "kernels/cuda/attention.cuh"

namespace troupe::detail::kernels {

/// With `UpperHalf`, only the first 8 rows of a band count.
template <int M, bool UpperHalf = false>
struct RunningSoftmax {
  __device__ __forceinline__ RunningSoftmax() {
    each_own_row<M>([&](int m, int half) { peak[m][half] = std::numeric_limits<float>::lowest(); });
  }

  /// Turns scores into weights, and brings the sums so far to the same footing.
  template <int Keys, int Size>
  __device__ __forceinline__ void weigh(Sums<M, Keys>& scores, Sums<M, Size>& y) {
    each_own_row<M>([&](int m, int half) {
      if (UpperHalf && half == 1)
        return each_in_row<Keys>(half, [&](int piece, int i) { scores[m][piece][i] = 0; });
      float higher = peak[m][half];
      each_in_row<Keys>(half,
                        [&](int piece, int i) { higher = fmaxf(higher, scores[m][piece][i]); });
      higher = along_row(higher, [](float a, float b) { return fmaxf(a, b); });
      const float factor = exponential(peak[m][half] - higher);
      peak[m][half] = higher;
      float more = 0;
      each_in_row<Keys>(half, [&](int piece, int i) {
        more += scores[m][piece][i] = exponential(scores[m][piece][i] - higher);
      });
      sum[m][half] = fmaf(sum[m][half], factor, more);
      each_in_row<Size>(half, [&](int piece, int i) { y[m][piece][i] *= factor; });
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
    Sums<M, keys> scores = q.template times_rows<M, keys, UpperHalf ? 8 : 16>(k);
    each_own_row<M>([&](int m, int half) {
      each_in_row<keys>(half, [&](int piece, int i) { scores[m][piece][i] *= scale; });
    });
    limits.template hide_unseen<keys>(scores, first, least<float>());
    static_cast<void>(hide_more(scores));
    weigh<keys, Shape::size>(scores, y);
    v.template add_weighted<M, keys, Shape::size>(y, scores, 0);
  }

  __device__ __forceinline__ void finish() {
    each_own_row<M>([&](int m, int half) {
      if (UpperHalf && half == 1) return;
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
  template <std::size_t N>
  static __device__ __forceinline__ Merged of(const std::array<Merged, N>& parts) {
    Merged all = nothing();
#pragma unroll
    for (const Merged& part : parts) all.peak = fmaxf(all.peak, part.peak);
#pragma unroll
    for (const Merged& part : parts) {
      const float weight = exponential(part.peak - all.peak);
#pragma unroll
      for (int j = 0; j < 4; ++j) all.sums.at[j] = fmaf(part.sums.at[j], weight, all.sums.at[j]);
      all.total = fmaf(part.total, weight, all.total);
    }
    return all;
  }
  __device__ __forceinline__ Pack<float, 4> mean() const {
    const float share = total == 0 ? 0 : quick_reciprocal(total);
    Pack<float, 4> result;
#pragma unroll
    for (int j = 0; j < 4; ++j) result.at[j] = sums.at[j] * share;
    return result;
  }
  static __device__ __forceinline__ Merged nothing() {
    return {{}, std::numeric_limits<float>::lowest(), 0};
  }

  Pack<float, 4> sums;
  float peak, total;
};

}  // namespace troupe::detail::kernels
