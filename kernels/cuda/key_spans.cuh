// One block's share of attention to a cache of pages, and where its results go.
#pragma once

#include "kernels/cuda/running_softmax.cuh"
#include "kernels/portable/paged.hpp"

namespace troupe::detail::kernels {

/// One list of spans. An *item* is one span's work for one block's heads.
struct SpanList {
  const op::KeySpan* spans;
  int items, items_per_span;
  /// For each first part's item, how many parts have ended. The last sets it back to 0.
  unsigned* arrivals;
  /// The results of parts, as [item][row], and their log sums.
  float *parts, *log_sums;
  /// Of an item.
  int rows;
  /// How many keys a token sees.
  int window;
};

/// A `Shape` of one warp is for lone tokens. Its block has several such warps.
template <class Shape>
struct SpanWork {
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  static constexpr bool is_lone = Shape::threads == warp_threads;
  /// A lone token's are heads that share their keys, and few models have more.
  static constexpr int most_rows = is_lone ? 8 : Shape::own;

  __device__ __forceinline__ SpanWork(const PagedHeads<T>& job, const SpanList& list, int item)
      : job(job), list(list), item(item) {
    if (item < list.items) span = list.spans[item / list.items_per_span];
    span.begin = max(span.begin, first_key_of(0) / op::page_tokens * op::page_tokens);
    const int group = job.heads / job.key_heads, own = item % list.items_per_span;
    const int bands = list.items_per_span / job.key_heads;
    key_head = own / bands;
    head = is_lone ? (key_head * group) + (own % bands * most_rows) : own;
    rows = is_lone ? min(most_rows, ((key_head + 1) * group) - head) : span.tokens;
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

  using TilePages = std::array<int, Shape::passing / op::page_tokens>;
  /// For a tile of keys from `first` on.
  __device__ __forceinline__ TilePages pages_from(int first) const {
    TilePages pages;
#pragma unroll
    for (int i = 0; i < static_cast<int>(pages.size()); ++i)
      pages[i] = page_of(first + (i * op::page_tokens));
    return pages;
  }

  /// Keys past `count` become zeros, so what another request has left in a page reaches no result.
  __device__ __forceinline__ void load_pages(const TilePages& pages, int count, Rows keys,
                                             Rows values) const {
    using op::page_tokens;
    constexpr int n = pack_size<T>, packs = Shape::size / n, rows_at_once = Shape::threads / packs;
    const auto thread = static_cast<int>(threadIdx.x % Shape::threads);
    const int column = thread % packs * n, below = thread / packs;
#pragma unroll
    for (int top = 0; top < Shape::passing; top += rows_at_once) {
      const int row = top + below;
      int page = pages[top / page_tokens];
#pragma unroll
      for (int later = page_tokens; later < rows_at_once; later += page_tokens) {
        if (below >= later) page = pages[min(top + later, Shape::passing - 1) / page_tokens];
      }
      const T* key = job.keys_in(page, key_head) + (row % page_tokens * job.size) + column;
      const bool exists = row < count && column < job.size;
      if (rows_at_once > Shape::passing && row >= Shape::passing) break;
      start_copy<pack_bytes>(keys[row] + column, key, exists);
      start_copy<pack_bytes>(values[row] + column, key + job.to_values(), exists);
    }
  }

  /// In a tile of keys from `first` on.
  __device__ __forceinline__ void hide_before_window(Sums<Shape::m, Shape::passing>& scores,
                                                     int first) const {
    if (first >= first_key_of(Shape::own - 1)) return;
    each_own_row<Shape::m>([&](int m, int half) {
      const int begin = first_key_of(Shape::warp_top() + own_row(m, half)) - first;
      each_in_row<Shape::passing>(half, [&](int piece, int i) {
        if (own_column(piece, i) < begin) scores[m][piece][i] = least<float>();
      });
    });
  }

  /// For the whole block of a run. `stage` is this warp's own.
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
    arrive();
  }

  /// For the whole block, once it has written its part. The last to do so merges them all.
  __device__ __forceinline__ void arrive() const {
    const auto others = static_cast<unsigned>(span.parts - 1);
    const int first_item = item - (span.part * list.items_per_span);
    __threadfence();
    __syncthreads();
    const bool is_last =
        threadIdx.x == 0 && atomicInc(list.arrivals + first_item, others) == others;
    if (__syncthreads_or(is_last ? 1 : 0) != 0) merge(first_item);
  }

  // A thread has the loads of several parts in flight, for two runs of four elements.
  __device__ __forceinline__ void merge(int first_item) const {
    [[maybe_unused]] constexpr int rounds_at_once = is_lone ? 1 : 4;
    constexpr int at_once = is_lone ? 8 : 2, runs = Shape::size / 8;
    __threadfence();
#pragma unroll rounds_at_once
    for (int i = static_cast<int>(threadIdx.x); i < rows * runs;
         i += is_lone ? static_cast<int>(blockDim.x) : Shape::threads) {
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
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if (const int at = column + (4 * j); at < job.size)
          store_pack(y(row) + at, narrow_pack<T>(all[j].mean()));
      }
    }
  }

  const PagedHeads<T>& job;
  const SpanList& list;
  op::KeySpan span{};
  int item, key_head, head, rows;
};

}  // namespace troupe::detail::kernels
