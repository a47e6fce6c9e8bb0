// Attention's gradients. One kernel owns queries, and another keys and values, and each works out
// the weights again. That takes seven products in place of five, but no atomics, so results repeat
// exactly.
#include "kernels/cuda/attention.cuh"
#include "kernels/portable/attention_grad.hpp"

namespace troupe::detail::kernels {
namespace {

/// Turns a score into its weight, and the weight's gradient into the score's.
__device__ __forceinline__ void weigh(float& score, float& pull, float scale,
                                      QueryTerms<float> terms) {
  // The forward pass may have rounded a huge score otherwise.
  score = exponential(at_most_zero(fmaf(score, scale, -terms.log_sum)));
  pull = score * (pull - terms.drift);
}

template <class Shape>
__device__ __forceinline__ QueryTerms<float> terms_of(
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

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    query_grads(const __grid_constant__ AttentionGradOperands<typename Shape::T> job,
                BlockOrder order, HeadMover<Shape> mover) {
  constexpr int m_bands = Shape::m, keys = Shape::passing;
  follow_predecessor();
  if (global_thread() < job.sequences.count) job.sequences(global_thread());
  const BlockPlace<Shape::own> at(order, job.sequences, /*backwards=*/true);
  const Sequence& sequence = at.sequence;
  const int rows = sequence.query_rows - at.top, queries = sequence.queries - at.top,
            top = Shape::warp_top();
  if (rows <= 0) return;
  const auto rows_of = [&](const auto& heads, int first) {
    return [&heads, &at, first](int row) {
      return heads.at(at.sequence.batch, at.sequence.start + at.top + first + row, at.head);
    };
  };
  const typename Shape::Rows q{dynamic_shared<std::byte>()}, dy = q.from(Shape::own);
  mover.template load<Shape::own>(q, queries, rows_of(job.q, 0));
  mover.template load<Shape::own>(dy, queries, rows_of(job.dy, 0));
  std::array<std::array<QueryTerms<float>, 2>, m_bands> terms;
  each_own_row<m_bands>([&](int m, int half) {
    terms[m][half] = terms_of<Shape>(job, sequence, at.top + top + own_row(m, half), at.head);
  });
  const KeyLimits<m_bands> limits(
      [&](int row) { return sequence.keys_seen_by(at.top + top + row); });

  Sums<m_bands, Shape::size> sums{};
  pass_keys<Shape>(job, mover, dy.from(Shape::own), sequence, at.head / job.group, 0,
                   queries > 0 ? sequence.keys_seen_by(at.top + min(queries, Shape::own) - 1) : 0,
                   [&](int first, auto k, auto v) {
                     if (first >= limits.any) return;
                     Sums<m_bands, keys> scores = q.from(top).template times_rows<m_bands, keys>(k);
                     Sums<m_bands, keys> pulls = dy.from(top).template times_rows<m_bands, keys>(v);
                     each_own_row<m_bands>([&](int m, int half) {
                       each_in_row<keys>(half, [&](int piece, int i) {
                         weigh(scores[m][piece][i], pulls[m][piece][i], job.scale, terms[m][half]);
                       });
                     });
                     limits.template hide_unseen<keys>(pulls, first, 0);
                     k.template add_weighted<m_bands, keys, Shape::size>(sums, pulls, 0);
                   });
  mover.template store<Shape::size>(
      sums, [&](int /*m*/, int /*half*/) { return job.scale; }, q.from(top), rows - top, 0,
      rows_of(job.q_grad, top));
}

/// A warp's keys, and what it has added up for them. Its scores have a row for each key.
template <class Shape>
struct KeySums {
  static constexpr int m_bands = Shape::m, queries = Shape::passing;
  /// A wider head is shared between two blocks.
  static constexpr int columns = std::min(Shape::size, 128);
  using Rows = typename Shape::Rows;

  /// Each query's terms are in the spare word of its row of `q`.
  __device__ __forceinline__ void add(Rows q, Rows dy, int first, const Sequence& sequence,
                                      float scale) {
    if (first + queries <= sequence.first_query_for(top) || top >= sequence.keys) return;
    Sums<m_bands, queries> scores = k.template times_rows<m_bands, queries>(q);
    Sums<m_bands, queries> pulls = v.template times_rows<m_bands, queries>(dy);
#pragma unroll
    for (int j = 0; j < queries / 4; ++j) {
      const auto terms = *reinterpret_cast<const QueryTerms<float>*>(q.spare(own_column(j / 2, j)));
      each_own_row<m_bands>([&](int m, int half) {
        weigh(scores[m][j / 2][(2 * half) + (j % 2)], pulls[m][j / 2][(2 * half) + (j % 2)], scale,
              terms);
      });
    }
    if (first < sequence.first_query_for(top + Shape::warp_rows - 1) ||
        first + queries > sequence.queries) {
      each_own_row<m_bands>([&](int m, int half) {
        const int begin = sequence.first_query_for(top + own_row(m, half)) - first,
                  end = sequence.queries - first;
        each_in_row<queries>(half, [&](int piece, int i) {
          if (own_column(piece, i) < begin || own_column(piece, i) >= end)
            scores[m][piece][i] = pulls[m][piece][i] = 0;
        });
      });
    }
    dy.template add_weighted<m_bands, queries, columns>(of_values, scores, left);
    q.template add_weighted<m_bands, queries, columns>(of_keys, pulls, left);
  }

  Rows k, v;
  /// Its first key, and its first column.
  int top, left;
  Sums<m_bands, columns> of_keys{}, of_values{};
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    key_grads(const __grid_constant__ AttentionGradOperands<typename Shape::T> job,
              BlockOrder order, HeadMover<Shape> mover) {
  constexpr int passing = Shape::passing, columns = KeySums<Shape>::columns;
  follow_predecessor();
  const BlockPlace<Shape::own> at(order, job.sequences, /*backwards=*/false);
  const Sequence& sequence = at.sequence;
  const int rows = sequence.key_rows - at.top, top = Shape::warp_top();
  if (rows <= 0) return;
  const auto rows_of = [&](const auto& heads, int first, int head) {
    return [from = heads.at(sequence.batch, sequence.start + first, head),
            step = heads.token_stride](int row) { return from + (row * step); };
  };
  const typename Shape::Rows k{dynamic_shared<std::byte>()}, v = k.from(Shape::own),
                                                             tiles = v.from(Shape::own);
  mover.template load<Shape::own>(k, sequence.keys - at.top, rows_of(job.k, at.top, at.head));
  mover.template load<Shape::own>(v, sequence.keys - at.top, rows_of(job.v, at.top, at.head));

  // The queries pass for each head of the group in turn.
  const int begin = sequence.first_query_for(at.top), end = sequence.queries;
  const int last_head = (at.head + 1) * static_cast<int>(job.group);
  int head = begin < end ? last_head - static_cast<int>(job.group) : last_head, next = begin;
  const auto load_next = [&](int stage) {
    if (head == last_head) return end;
    const int first = next, row = static_cast<int>(threadIdx.x);
    const auto q = tiles.from(2 * stage * passing);
    mover.template load<passing>(q, end - first, rows_of(job.q, first, head));
    mover.template load<passing>(q.from(passing), end - first, rows_of(job.dy, first, head));
    if (row < passing)
      start_copy<sizeof(*job.terms)>(
          q.spare(row), job.terms + job.line(sequence.batch, sequence.start + first + row, head),
          first + row < end);
    next = first + passing < end ? first + passing : begin;
    head += next == begin ? 1 : 0;
    return first;
  };
  KeySums<Shape> sums{k.from(top), v.from(top), at.top + top,
                      columns < Shape::size ? at.part * columns : 0};
  int first = load_next(0);
  finish_copies();
#pragma unroll 1
  for (int stage = 0; first < end; stage ^= 1) {
    const int following = load_next(stage ^ 1);
    const auto q = tiles.from(2 * stage * passing);
    sums.add(q, q.from(passing), first, sequence, job.scale);
    finish_copies();
    first = following;
  }
  mover.template store<columns>(
      sums.of_keys, [&](int /*m*/, int /*half*/) { return job.scale; }, sums.k, rows - top,
      sums.left, rows_of(job.k_grad, sums.top, at.head));
  mover.template store<columns>(
      sums.of_values, [](int /*m*/, int /*half*/) { return 1.0F; }, sums.v, rows - top, sums.left,
      rows_of(job.v_grad, sums.top, at.head));
}

// Each is the largest that fits a thread's registers and 99 KiB of shared memory.
template <class T, int Size>
using BackwardTiling = Tiling<T, Size, 4, is_half<T> && Size == 64 ? 2 : 1,
                              Size * sizeof(T) == 512     ? 16
                              : is_half<T> && Size == 128 ? 48
                                                          : 32>;

}  // namespace

bool try_attention_grad(Queue& queue, const op::AttentionGrad& grad, std::span<const View> views,
                        Flag* flag) {
  return with_head_size(named(grad, views).of_q, [&]<class T, int Size>(
                                                     T, std::integral_constant<int, Size>) {
    using Shape = BackwardTiling<T, Size>;
    AttentionGradOperands<T> job(grad, named(grad, views), flag);
    job.terms = reinterpret_cast<QueryTerms<float>*>(queue.scratch(job.scratch_bytes()));
    const HeadMover<Shape> mover{static_cast<int>(job.size), heads_are_in_packs(views)};
    const auto launch = [&](auto* kernel, const BlockOrder& order) {
      launch_kernel(queue, kernel,
                    {static_cast<unsigned>(order.blocks), Shape::threads, Shape::shared_bytes(2)},
                    job, order, mover);
    };
    launch(query_grads<Shape>, {job.sequences, job.heads, 1, job.sequences.query_rows, Shape::own});
    launch(key_grads<Shape>, {job.sequences, job.key_heads, Size / KeySums<Shape>::columns,
                              job.sequences.key_rows, Shape::own});
  });
}

}  // namespace troupe::detail::kernels
