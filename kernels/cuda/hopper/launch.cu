// Which tiles each kernel takes.
#include "kernels/cuda/hopper/backward.cuh"
#include "kernels/cuda/hopper/forward.cuh"

namespace troupe::detail::kernels::hopper {
namespace {

// Each was the fastest of those tried. Several blocks on an SM, of which one multiplies while
// another weighs its scores, beat one block that overlaps the two itself.
template <class T, int Size, bool Changes>
using ForwardTiling = GroupTiling<T, Size, 2, Size == 64 && !Changes ? 128 : 64, 2,
                                  Size == 128 && Changes ? 1 : 2, Changes>;
template <class T, int Size, bool Changes>
using QueryTiling =
    std::conditional_t<Size == 64,
                       GroupTiling<T, 64, Changes ? 2 : 1, 64, 2, Changes ? 2 : 4, Changes>,
                       GroupTiling<T, 128, 2, Changes ? 64 : 128, 2, 1, Changes>>;
template <class T, int Size, bool Changes>
using KeyTiling =
    std::conditional_t<Size == 64, GroupTiling<T, 64, 1, 64, Changes ? 2 : 3, 3, Changes>,
                       GroupTiling<T, 128, 2, 64, 2, 1, Changes>>;

template <class Shape, int OwnTiles, class Kernel, class Maps, class Job, class Rule>
void launch_blocks(Queue& queue, Kernel* kernel, const Maps& maps, const Job& job, const Rule& rule,
                   Index heads, Index rows, int more_bytes = 0) {
  const BlockOrder order = BlockOrder::in_bunches(job.sequences, heads, rows, Shape::own);
  launch_kernel(queue, kernel,
                {static_cast<unsigned>(order.blocks), Shape::threads,
                 Ring<Shape, OwnTiles>::shared_bytes(more_bytes + maps.scores.room())},
                maps, job, rule, order);
}

template <class Shape, class T>
void launch_forward(Queue& queue, const AttentionOperands<T>& job, const ScoreRule<T>& rule,
                    const op::ViewsOf<op::Attention>& views) {
  launch_blocks<Shape, 1>(queue, attend<Shape>, ForwardMaps<Shape>(views), job, rule, job.heads,
                          job.sequences.query_rows);
}

template <int Size, bool Changes, class T>
void launch_grads(Queue& queue, const AttentionGradOperands<T>& job, const ScoreGradRule<T>& rule,
                  const op::ViewsOf<op::AttentionGrad>& views) {
  using Queries = QueryTiling<T, Size, Changes>;
  using Keys = KeyTiling<T, Size, Changes>;
  launch_blocks<Queries, 2>(queue, query_grads<Queries>, GradMaps<Queries, false>(views), job, rule,
                            job.heads, job.sequences.query_rows);
  launch_blocks<Keys, 2>(queue, key_grads<Keys>, GradMaps<Keys, true>(views), job, rule,
                         job.key_heads, job.sequences.key_rows, terms_bytes<Keys>);
}

}  // namespace

template <class T, int Size>
bool Kernels<T, Size>::try_forward(Queue& queue, const AttentionOperands<T>& job,
                                   const ScoreRule<T>& rule,
                                   const op::ViewsOf<op::Attention>& views) {
  if (!heads_are_in_packs(views) || !can_copy({&views.q, &views.k, &views.v}, views)) return false;
  has_changes(rule) ? launch_forward<ForwardTiling<T, Size, true>>(queue, job, rule, views)
                    : launch_forward<ForwardTiling<T, Size, false>>(queue, job, rule, views);
  return true;
}

template <class T, int Size>
bool Kernels<T, Size>::try_grads(Queue& queue, const AttentionGradOperands<T>& job,
                                 const ScoreGradRule<T>& rule,
                                 const op::ViewsOf<op::AttentionGrad>& views) {
  const auto& forward = views.forward;
  if (!heads_are_in_packs(views) ||
      !can_copy({&forward.q, &forward.k, &forward.v, &views.output_gradient}, forward))
    return false;
  has_changes(rule) ? launch_grads<Size, true>(queue, job, rule, views)
                    : launch_grads<Size, false>(queue, job, rule, views);
  return true;
}

template <class T, int Size>
bool Kernels<T, Size>::try_runs(Queue& queue, const PagedHeads<T>& job, const SpanList& list,
                                const op::ViewsOf<op::PagedAttention>& views) {
  using Shape = ForwardTiling<T, Size, false>;
  static_assert(Shape::own == op::KeySpan::most_tokens);
  if (!is_present()) return false;
  View cache = views.cache;
  cache.layout = Layout::row_major({cache.size(0), 2 * job.key_heads, op::page_tokens, job.size});
  std::swap(cache.layout.shape[1], cache.layout.shape[2]);
  std::swap(cache.layout.strides[1], cache.layout.strides[2]);
  launch_kernel(
      queue, attend_to_pages<Shape>,
      {static_cast<unsigned>(list.items), Shape::threads, Ring<Shape, 1>::shared_bytes(0)},
      PageMaps{{views.y, Shape::own}, {cache, op::page_tokens}}, job, list);
  return true;
}

template struct Kernels<Half, 64>;
template struct Kernels<Half, 128>;
template struct Kernels<BFloat16, 64>;
template struct Kernels<BFloat16, 128>;

}  // namespace troupe::detail::kernels::hopper
