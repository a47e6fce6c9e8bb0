// One block's share of attention to a cache of pages, and where its results go.
#pragma once

#include "kernels/cuda/running_softmax.cuh"
#include "kernels/portable/paged.hpp"

namespace troupe::detail::kernels {

/// One list of spans. An *item* is one span's work for one block's heads.
struct SpanList {
  const op::KeySpan* spans;
  int items, items_per_span;
  /// The items that blocks have asked for, and then for each item, the parts that have ended.
  int* counters;
  /// The results of parts, as [item][row], and their log sums.
  float *parts, *log_sums;
  /// Of an item.
  int rows;
  /// How many keys a token sees.
  int window;
};

template <class Shape>
struct SpanWork {
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  static constexpr bool is_lone = Shape::threads == warp_threads;

  __device__ __forceinline__ SpanWork(const PagedHeads<T>& job, const SpanList& list, int item)
      : job(job), list(list), item(item) {
    if (item < list.items) span = list.spans[item / list.items_per_span];
    span.begin = max(span.begin, first_key_of(0) / op::page_tokens * op::page_tokens);
    const int group = job.heads / job.key_heads, own = item % list.items_per_span;
    const int bands = list.items_per_span / job.key_heads;
    key_head = own / bands;
    head = is_lone ? (key_head * group) + (own % bands * Shape::own) : own;
    rows = is_lone ? min(Shape::own, ((key_head + 1) * group) - head) : span.tokens;
  }

  __device__ __forceinline__ T* y(int row) const {
    return is_lone ? job.y.at(0, span.token, head + row) : job.y.at(0, span.token + row, head);
  }
  /// It may be negative.
  __device__ __forceinline__ int first_key_of(int row) const {
    return span.position + (is_lone ? 0 : row) + 1 - list.window;
  }
  /// Of the page that holds this key, or 0 past the span's end.
  __device__ __forceinline__ int page_of(int key) const {
    return key < span.end ? job.tokens.pages[span.first_page + (key / op::page_tokens)] : 0;
  }

  /// For the whole block. `stage` is this warp's own.
  __device__ __forceinline__ void write(const RunningSoftmax<Shape::m>& softmax,
                                        const Sums<Shape::m, Shape::size>& sums, Rows stage) const {
    const HeadMover<Shape> mover{job.size, /*in_packs=*/true};
    const int top = Shape::warp_top();
    if (span.parts == 1) {
      return mover.template store<Shape::size>(
          sums, [&](int m, int half) { return softmax.share(m, half); }, stage, rows - top, 0,
          [&](int row) { return y(top + row); });
    }
    each_own_row<Shape::m>([&](int m, int half) {
      const int row = top + own_row(m, half), line = (item * list.rows) + row;
      if (row >= rows) return;
      if (lane_number() % 4 == 0) list.log_sums[line] = softmax.log_sum(m, half);
      softmax.template write_row<Shape::size>(sums, m, half,
                                              list.parts + (Index{line} * Shape::size));
    });
    const int first_item = item - (span.part * list.items_per_span);
    __threadfence();
    __syncthreads();
    const bool is_last =
        threadIdx.x == 0 && atomicAdd(list.counters + 1 + first_item, 1) == span.parts - 1;
    if (__syncthreads_or(is_last ? 1 : 0) != 0) merge(first_item);
  }

  // A thread has the loads of several parts in flight, for two runs of four elements.
  __device__ __forceinline__ void merge(int first_item) const {
    [[maybe_unused]] constexpr int rounds_at_once = is_lone ? 1 : 4;
    constexpr int at_once = is_lone ? 8 : 2, runs = Shape::size / 8;
    __threadfence();
#pragma unroll rounds_at_once
    for (int i = static_cast<int>(threadIdx.x); i < rows * runs; i += Shape::threads) {
      const int row = i / runs, column = i % runs * 8;
      std::array all{Merged::nothing(), Merged::nothing()};
      for (int first = 0; first < span.parts; first += at_once) {
        std::array<std::array<float4, 2>, at_once> sums;
        std::array<float, at_once> log_sums;
#pragma unroll
        for (int j = 0; j < at_once; ++j) {
          const int part = min(first + j, span.parts - 1);
          const Index line = (Index{first_item + (part * list.items_per_span)} * list.rows) + row;
          const auto* from =
              reinterpret_cast<const float4*>(list.parts + (line * Shape::size) + column);
          sums[j] = {__ldcg(from), __ldcg(from + 1)};
          log_sums[j] = __ldcg(list.log_sums + line);
        }
#pragma unroll
        for (int j = 0; j < 2 * at_once; ++j) {
          const auto [a, b, c, d] = sums[j / 2][j % 2];
          if (first + (j / 2) < span.parts) all[j % 2].add({{{a, b, c, d}}, log_sums[j / 2], 1});
        }
      }
      Pack<float, 8> result;
#pragma unroll
      for (int j = 0; j < 8; ++j)
        result.at[j] =
            all[0].total == 0 ? 0 : all[j / 4].sums.at[j % 4] * quick_reciprocal(all[0].total);
      write_some(y(row) + column, narrow_pack<T>(result), job.size - column);
    }
  }

  const PagedHeads<T>& job;
  const SpanList& list;
  op::KeySpan span{};
  int item, key_head, head, rows;
};

}  // namespace troupe::detail::kernels
