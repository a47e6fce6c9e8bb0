// Attention to a cache of pages. Blocks take the spans that the host has planned, longest first,
// one head at a time. Where a token's keys are in parts, the block that ends last merges them, in
// their order.
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/key_spans.cuh"

namespace troupe::detail::kernels {
namespace {

using op::KeySpan;
using op::page_tokens;

/// For a lone token, the time is that of reading the keys. A block is then one warp, whose rows are
/// the heads that share those keys.
template <class T, int Size>
using LoneTiling =
    Tiling<T, Size, 1, 1, std::clamp<int>(4096 / (Size * sizeof(T)), page_tokens, 64)>;

/// A run's block has one head of all of a span's tokens.
template <class T, int Size, int M = is_half<T> && Size <= 128 ? 2 : 1>
using RunTiling = Tiling<T, Size, KeySpan::most_tokens / 16 / M, M,
                         std::clamp<int>(8192 / (Size * sizeof(T)), page_tokens, 64)>;

// It also sets the counters of the kernels after it to 0.
template <class T>
__global__ void __launch_bounds__(block_threads / 2)
    prepare_heads(const __grid_constant__ PrepareHeads<T> job, int teams, int* counters,
                  int count) {
  const Team team(warp_threads);
  const auto place = job.place_of(min(static_cast<int>(team.index()), teams - 1));
  if (place.gain != nullptr) prefetch(place.gain + min(team.lane * 8, job.size - 1));
  // They make the compiler work out the addresses while the kernel before still runs.
  prefetch(place.from);
  if (place.value != nullptr) prefetch(place.value);
  if (place.angles != nullptr) prefetch(place.angles);
  follow_predecessor();
  if (team.index() < teams) job.prepare(team, place);
#pragma unroll 1
  for (Index at = global_thread(); at < count; at += Index{gridDim.x} * blockDim.x)
    counters[at] = 0;
}

template <class Shape>
struct SpanPass : SpanWork<Shape> {
  using Work = SpanWork<Shape>;
  using Work::first_key_of, Work::is_lone, Work::job, Work::key_head, Work::page_of, Work::rows,
      Work::span, Work::Work;
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  static constexpr int pages_each = Shape::passing / page_tokens, n = pack_size<T>;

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

  // Keys past the end become zeros, so what another request has left in a page reaches no result.
  __device__ __forceinline__ void load_pages(int first, const std::array<int, pages_each>& pages,
                                             Rows keys, Rows values) const {
    constexpr int packs = Shape::size / n, rows_at_once = Shape::threads / packs;
    const int column = static_cast<int>(threadIdx.x) % packs * n;
    const int below = static_cast<int>(threadIdx.x) / packs;
#pragma unroll
    for (int top = 0; top < Shape::passing; top += rows_at_once) {
      const int row = top + below;
      int page = pages[top / page_tokens];
#pragma unroll
      for (int later = page_tokens; later < rows_at_once; later += page_tokens) {
        if (below >= later) page = pages[min((top + later) / page_tokens, pages_each - 1)];
      }
      const T* key = job.keys_in(page, key_head) + (row % page_tokens * job.size) + column;
      const bool exists = first + row < span.end && column < job.size;
      if (rows_at_once > Shape::passing && row >= Shape::passing) break;
      start_copy<pack_bytes>(keys[row] + column, key, exists);
      start_copy<pack_bytes>(values[row] + column, key + job.to_values(), exists);
    }
  }

  __device__ __forceinline__ void attend() const {
    const HeadMover<Shape> mover{job.size, /*in_packs=*/true};
    const Rows q{dynamic_shared<std::byte>()};
    const int top = Shape::warp_top();
    // Each tile's pages are looked up while the one before it loads.
    std::array<int, pages_each> pages;
    const auto look_up = [&](int first) {
#pragma unroll
      for (int i = 0; i < pages_each; ++i) pages[i] = page_of(first + (i * page_tokens));
    };
    // This also makes the compiler work out their addresses first.
#pragma unroll
    for (int tile = is_lone ? 1 : 0; tile >= 0; --tile) {
      look_up(span.begin + (tile * Shape::passing));
#pragma unroll
      for (const int page : pages)
        prefetch(job.keys_in(page, key_head) + (lane_number() * job.size));
    }
    follow_predecessor();
    mover.template load<Shape::own>(q, rows, [&](int row) { return this->y(row); });
    const KeyLimits<Shape::m> limits([&](int row) {
      if (is_lone) return span.end;
      return top < rows ? min(span.position + top + row + 1, span.end) : 0;
    });
    RunningSoftmax<Shape::m> softmax;
    Sums<Shape::m, Shape::size> sums{};
    pass_tiles<Shape>(
        q.from(Shape::own), span.begin, span.end,
        [&](int first, Rows keys, Rows values) {
          load_pages(first, pages, keys, values);
          look_up(first + Shape::passing);
        },
        [&](int first, Rows keys, Rows values) {
          softmax.template add_keys<Shape>(
              sums, q.from(top), keys, values, job.scale, limits, first,
              [&](auto& scores) { hide_before_window(scores, first); });
        });
    softmax.finish();
    this->write(softmax, sums, q.from(top));
  }
};

// The kernel before it writes only the queries, the cache and the counters. It lets this one start
// once all earlier work has ended, so the spans and the pages can be read at once.
template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::threads == 4 * warp_threads ? 2 : 1)
    attend_to_pages(const __grid_constant__ PagedHeads<typename Shape::T> job,
                    const __grid_constant__ SpanList list) {
  __shared__ int next_item;
  for (int item = static_cast<int>(blockIdx.x);;) {
    const SpanPass<Shape> work(job, list, item);
    if (work.span.tokens == 0) return follow_predecessor();
    work.attend();
    if (static_cast<int>(gridDim.x) >= list.items) return;
    if (threadIdx.x == 0) next_item = static_cast<int>(gridDim.x) + atomicAdd(list.counters, 1);
    __syncthreads();
    item = next_item;
  }
}

/// Lays out a list's counters and parts in scratch space, and launches its kernel.
template <class Shape>
class ListLaunch {
 public:
  using T = typename Shape::T;

  ListLaunch(const PagedHeads<T>& job, const View* spans, Index split_spans, int window)
      : job_(job) {
    if (spans == nullptr) return;
    list_.window = window != 0 ? window : ScoreRule<T>::no_window;
    const int group = job.heads / job.key_heads;
    constexpr bool is_lone = SpanWork<Shape>::is_lone;
    list_.spans = spans->as<KeySpan>();
    list_.items_per_span =
        is_lone ? job.key_heads * static_cast<int>(divide_up(group, Shape::own)) : job.heads;
    list_.items = static_cast<int>(spans->size(0)) * list_.items_per_span;
    list_.rows = is_lone ? std::min(group, +Shape::own) : Shape::own;
    split_items_ = std::min(split_spans, spans->size(0)) * list_.items_per_span;
  }

  /// In words of four bytes. Both are multiples of 4.
  Index counters() const { return divide_up(split_items_ + 1, 4) * 4; }
  Index results() const { return divide_up(split_items_ * list_.rows, 4) * 4 * (Shape::size + 1); }

  void launch(Queue& queue, int* counters, float* results,
              const op::ViewsOf<op::PagedAttention>& views) {
    if (list_.items == 0) return;
    list_.counters = counters;
    list_.parts = results;
    list_.log_sums = results + (split_items_ * list_.rows * Shape::size);
    if constexpr (!SpanWork<Shape>::is_lone && hopper::has_kernels<T, Shape::size>) {
      if (hopper::Kernels<T, Shape::size>::try_runs(queue, job_, list_, views)) return;
    }
    const Index on_sm = std::clamp<Index>(most_shared_bytes() / (Shape::shared_bytes(1) + 1024), 1,
                                          SpanWork<Shape>::is_lone ? 12 : 2);
    const auto blocks =
        static_cast<unsigned>(std::min<Index>(list_.items, on_sm * queue.sm_count()));
    launch_kernel(queue, attend_to_pages<Shape>, {blocks, Shape::threads, Shape::shared_bytes(1)},
                  job_, list_);
  }

 private:
  const PagedHeads<T>& job_;
  SpanList list_{};
  Index split_items_ = 0;
};

template <class T, int Size>
bool try_launches(Queue& queue, const op::PagedAttention& attention,
                  const op::ViewsOf<op::PagedAttention>& views) {
  if (RunTiling<T, Size>::shared_bytes(1) + 16 > static_cast<std::size_t>(most_shared_bytes()))
    return false;
  const PrepareHeads<T> job(attention, views);
  ListLaunch<LoneTiling<T, Size>> lone(job, &views.lone_spans, views.lone_spans.size(0),
                                       attention.window);
  ListLaunch<RunTiling<T, Size>> runs(job, views.run_spans, attention.split_runs, attention.window);
  const Index count = lone.counters() + runs.counters();
  // The two kernels' results are not needed at the same time.
  auto* counters = reinterpret_cast<int*>(
      queue.scratch((count + std::max(lone.results(), runs.results())) * sizeof(float)));
  auto* results = reinterpret_cast<float*>(counters + count);
  const Index teams = views.q.size(1) * job.teams_per_token();
  launch_kernel(queue, prepare_heads<T>, Team::grid_for(teams, warp_threads), job,
                static_cast<int>(teams), counters, static_cast<int>(count));
  lone.launch(queue, counters, results, views);
  runs.launch(queue, counters + lone.counters(), results, views);
  return true;
}

}  // namespace

bool try_paged_attention(Queue& queue, const op::PagedAttention& attention,
                         std::span<const View> views) {
  const auto own = named(attention, views);
  const auto n = static_cast<int>(pack_bytes / size_of(own.y.type));
  bool has_launched = false;
  if (!is_in_packs(own.y, n) || !is_in_packs(own.cache, n)) return false;
  // Each further size adds to the time of a build, and few models have heads under 64 or over 128.
  with_head_size(own.q, [&]<class T, int Size>(T, std::integral_constant<int, Size>) {
    if constexpr (Size <= 128 || std::is_same_v<T, BFloat16>)
      has_launched = try_launches<T, std::max(Size, 64)>(queue, attention, own);
  });
  return has_launched;
}

}  // namespace troupe::detail::kernels
