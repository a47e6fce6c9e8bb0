// Attention to a cache of pages. Blocks take the spans that the host has planned, longest first.
// Where a token's keys are in parts, the block that ends last merges them, in their order.
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/lone_tokens.cuh"

namespace troupe::detail::kernels {
namespace {

using op::KeySpan;
using op::page_tokens;
using PagedViews = op::ViewsOf<op::PagedAttention>;

/// A run's block has one head of all of a span's tokens.
template <class T, int Size, int M = is_half<T> && Size <= 128 ? 2 : 1>
using RunTiling = Tiling<T, Size, KeySpan::most_tokens / 16 / M, M,
                         std::clamp<int>(8192 / (Size * sizeof(T)), page_tokens, 64)>;

/// How many pairs of a head a thread prepares.
constexpr int pairs_each = 4;

template <class T>
__global__ void __launch_bounds__(block_threads / 2)
    prepare_heads(const __grid_constant__ PrepareHeads<T> job, int teams, int team_size) {
  const Team team(team_size);
  const auto place = job.place_of(min(static_cast<int>(team.index()), teams - 1));
  prefetch_place(place);
  follow_predecessor();
  if (team.index() < teams) job.template prepare<pairs_each>(team, place);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::threads == 4 * warp_threads ? 2 : 1)
    attend_to_pages(const __grid_constant__ PagedHeads<typename Shape::T> job,
                    const __grid_constant__ SpanList list) {
  using Rows = typename Shape::Rows;
  const SpanWork<Shape> work(job, list, static_cast<int>(blockIdx.x));
  const KeySpan& span = work.span;
  if (span.tokens == 0) return follow_predecessor();
  const Rows q{dynamic_shared<std::byte>()};
  const int top = Shape::warp_top();
  // Each tile's pages are looked up while the one before it loads.
  auto pages = work.pages_from(span.begin);
  follow_predecessor();
  HeadMover<Shape>{job.size, /*in_packs=*/true}.template load<Shape::own>(
      q, work.rows, [&](int row) { return work.y(row); });
  const KeyLimits<Shape::m> limits(
      [&](int row) { return top < work.rows ? min(span.position + top + row + 1, span.end) : 0; });
  RunningSoftmax<Shape::m> softmax;
  Sums<Shape::m, Shape::size> sums{};
  pass_tiles<Shape>(
      q.from(Shape::own), span.begin, span.end,
      [&](int first, Rows keys, Rows values) {
        work.load_pages(pages, span.end - first, keys, values);
        pages = work.pages_from(first + Shape::passing);
      },
      [&](int first, Rows keys, Rows values) {
        softmax.template add_keys<Shape>(
            sums, q.from(top), keys, values, job.scale, limits, first,
            [&](auto& scores) { work.hide_before_window(scores, first); });
      });
  softmax.finish();
  work.write(softmax, sums, q.from(top));
}

/// A list, before its parts have a place in scratch space.
template <class Shape>
struct ListOfSpans {
  ListOfSpans(const op::PagedAttention& attention, const PagedViews& views) {
    constexpr bool is_lone = SpanWork<Shape>::is_lone;
    constexpr int most_rows = SpanWork<Shape>::most_rows;
    const View* spans = is_lone ? &views.lone_spans : views.run_spans;
    if (spans == nullptr) return;
    const Index heads = views.q.size(2), key_heads = views.k.size(2), group = heads / key_heads;
    const Index per_span = is_lone ? key_heads * divide_up(group, most_rows) : heads;
    list =
        SpanList{.spans = spans->as<KeySpan>(),
                 .items = static_cast<int>(spans->size(0) * per_span),
                 .items_per_span = static_cast<int>(per_span),
                 .arrivals = views.arrivals.as<unsigned>(),
                 .parts = nullptr,
                 .log_sums = nullptr,
                 .rows = is_lone ? static_cast<int>(std::min<Index>(group, most_rows)) : most_rows,
                 .window = attention.window != 0 ? attention.window
                                                 : ScoreRule<typename Shape::T>::no_window};
    lines = (is_lone ? list.items : std::min<Index>(attention.split_runs * per_span, list.items)) *
            list.rows;
  }

  std::size_t bytes() const { return lines * (Shape::size + 1) * sizeof(float); }
  SpanList in(std::byte* scratch) {
    list.parts = reinterpret_cast<float*>(scratch);
    list.log_sums = list.parts + (lines * Shape::size);
    return list;
  }

  SpanList list{};
  Index lines = 0;
};

// All tokens' blocks are on the GPU together if they can be, with as many warps as fit then. With
// four, a block also fits in the place of a run's.
template <class Shape, class T>
void launch_lone(Queue& queue, const op::PagedAttention& attention, const PrepareHeads<T>& job,
                 const SpanList& list, Index tokens) {
  using Pass = LonePass<Shape>;
  constexpr Index head_bytes = Pass::head_rows * Shape::Rows::pitch,
                  ring_bytes = Pass::ring_rows * Shape::Rows::pitch;
  const auto warps_for = [](Index blocks) {
    return std::min<Index>((shared_bytes_for_each(blocks) - head_bytes) / ring_bytes,
                           Pass::most_warps);
  };
  const Index on_sm =
      divide_up(Index{attention.lone_tokens} * list.items_per_span, queue.sm_count());
  const Index warps = attention.has_runs || warps_for(on_sm) < 3 ? std::min<Index>(warps_for(1), 4)
                                                                 : warps_for(on_sm);
  launch_kernel(queue, attend_alone<Shape>,
                {static_cast<unsigned>(std::min<Index>(list.items, on_sm * queue.sm_count())),
                 static_cast<int>(warps * warp_threads),
                 static_cast<std::size_t>(head_bytes + (warps * ring_bytes))},
                job, list, attention.has_runs ? 0 : static_cast<int>(tokens));
}

template <class Shape, class T>
void launch_runs(Queue& queue, const PagedHeads<T>& job, const SpanList& list,
                 const PagedViews& views) {
  if constexpr (hopper::has_kernels<T, Shape::size>) {
    if (hopper::Kernels<T, Shape::size>::try_runs(queue, job, list, views)) return;
  }
  launch_kernel(queue, attend_to_pages<Shape>,
                {static_cast<unsigned>(list.items), Shape::threads, Shape::shared_bytes(1)}, job,
                list);
}

template <class T, int Size>
bool try_launches(Queue& queue, const op::PagedAttention& attention, const PagedViews& views) {
  using Lone = LoneTiling<T, Size>;
  using Run = RunTiling<T, Size>;
  if (Run::shared_bytes(1) + 16 > static_cast<std::size_t>(most_shared_bytes())) return false;
  const PrepareHeads<T> job(attention, views);
  ListOfSpans<Lone> lone(attention, views);
  ListOfSpans<Run> runs(attention, views);
  std::byte* scratch = queue.scratch(runs.bytes() + lone.bytes());
  lone.list.arrivals += Index{attention.split_runs} * job.heads;
  if (attention.has_runs) {
    constexpr int team_size = Size / (2 * pairs_each);
    const Index teams = views.q.size(1) * job.teams_per_token();
    launch_kernel(queue, prepare_heads<T>, Team::grid_for(teams, team_size), job,
                  static_cast<int>(teams), team_size);
    launch_runs<Run, T>(queue, job, runs.in(scratch), views);
  }
  launch_lone<Lone>(queue, attention, job, lone.in(scratch + runs.bytes()), views.q.size(1));
  return true;
}

}  // namespace

bool try_paged_attention(Queue& queue, const op::PagedAttention& attention,
                         std::span<const View> views) {
  const auto own = named(attention, views);
  bool has_launched = false;
  if (own.q.size(3) % (2 * pairs_each) != 0 ||
      !heads_are_in_packs({&own.y, &own.cache, &own.q, &own.k, &own.v}) ||
      (own.angles != nullptr && !is_in_packs(*own.angles, pairs_each)))
    return false;
  // Each further size adds to the time of a build, and few models have heads under 64 or over 128.
  with_head_size(own.q, [&]<class T, int Size>(T, std::integral_constant<int, Size>) {
    if constexpr (Size <= 128 || std::is_same_v<T, BFloat16>)
      has_launched = try_launches<T, std::max(Size, 64)>(queue, attention, own);
  });
  return has_launched;
}

}  // namespace troupe::detail::kernels
