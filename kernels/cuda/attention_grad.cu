// Attention's gradients. One kernel owns queries, and another keys and values, and each works out
// the weights again. That takes seven products in place of five, but no atomics, so results repeat
// exactly.
#include "kernels/cuda/changed_scores.cuh"
#include "kernels/cuda/gpu.cuh"
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/query_terms.cuh"

namespace troupe::detail::kernels {
namespace {

template <class Shape>
using GradRule = RuleFor<Shape, ScoreGradRule>;
template <class Shape, bool RowsAreKeys = false>
using ChangedGrads = ChangedScores<Shape, GradRule<Shape>, RowsAreKeys>;

/// Turns a score into its weight, and the weight's gradient into the score's.
__device__ __forceinline__ void weigh(float& score, float& pull, float scale,
                                      QueryTerms<float> terms) {
  // The forward pass may have rounded a huge score otherwise.
  score = exponential(at_most_zero(fmaf(score, scale, -terms.log_sum)));
  pull = score * (pull - terms.drift);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    query_grads(const __grid_constant__ AttentionGradOperands<typename Shape::T> job,
                BlockOrder order, HeadMover<Shape> mover,
                const __grid_constant__ GradRule<Shape> rule) {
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
    terms[m][half] = find_terms<Shape>(job, sequence, at.top + top + own_row(m, half), at.head);
  });
  const KeyLimits<m_bands> limits(
      [&](int row) { return sequence.keys_seen_by(at.top + top + row); });

  Sums<m_bands, Shape::size> sums{};
  int begin = 0;
  if constexpr (Shape::changes) begin = rule.first_key_for(sequence, at.top);
  pass_keys<Shape>(
      job, mover, dy.from(Shape::own), sequence, at.head / job.group, begin,
      queries > 0 ? sequence.keys_seen_by(at.top + min(queries, Shape::own) - 1) : 0,
      [&](int first, auto k, auto v) {
        if (first >= limits.any) return;
        Sums<m_bands, keys> scores = q.from(top).template times_rows<m_bands, keys>(k);
        Sums<m_bands, keys> pulls = dy.from(top).template times_rows<m_bands, keys>(v);
        if constexpr (Shape::changes) {
          ChangedGrads<Shape>{rule, sequence, at.head, at.top + top, first}.weigh(
              job, scores, pulls, [&](int m, int /*piece*/, int i) { return terms[m][i / 2]; },
              &ScoreGrad<float>::of_product);
        } else {
          each_own_row<m_bands>([&](int m, int half) {
            each_in_row<keys>(half, [&](int piece, int i) {
              weigh(scores[m][piece][i], pulls[m][piece][i], job.scale, terms[m][half]);
            });
          });
          limits.template hide_unseen<keys>(pulls, first, 0);
        }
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

  /// The same with changes.
  __device__ __forceinline__ void add(Rows q, Rows dy, const ChangedGrads<Shape, true>& tile,
                                      const AttentionOperands<typename Shape::T>& job) {
    if (tile.is_hidden()) return;
    Sums<m_bands, queries> scores = k.template times_rows<m_bands, queries>(q);
    Sums<m_bands, queries> pulls = v.template times_rows<m_bands, queries>(dy);
    const auto terms_of_query = [&](int /*m*/, int piece, int i) {
      return *reinterpret_cast<const QueryTerms<float>*>(q.spare(own_column(piece, i)));
    };
    tile.weigh(job, scores, pulls, terms_of_query, &ScoreGrad<float>::of_product);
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
              BlockOrder order, HeadMover<Shape> mover,
              const __grid_constant__ GradRule<Shape> rule) {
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
  const int begin = sequence.first_query_for(at.top);
  int end = sequence.queries;
  if constexpr (Shape::changes)
    end = rule.queries_that_see(sequence, min(at.top + Shape::own, sequence.keys) - 1);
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
  [[maybe_unused]] int own_head = head;
  int first = load_next(0);
  finish_copies();
#pragma unroll 1
  for (int stage = 0; first < end; stage ^= 1) {
    const int following_head = head, following = load_next(stage ^ 1);
    const auto q = tiles.from(2 * stage * passing);
    if constexpr (Shape::changes) {
      sums.add(q, q.from(passing), {rule, sequence, own_head, sums.top, first}, job);
    } else {
      sums.add(q, q.from(passing), first, sequence, job.scale);
    }
    finish_copies();
    own_head = following_head;
    first = following;
  }
  mover.template store<columns>(
      sums.of_keys, [&](int /*m*/, int /*half*/) { return job.scale; }, sums.k, rows - top,
      sums.left, rows_of(job.k_grad, sums.top, at.head));
  mover.template store<columns>(
      sums.of_values, [](int /*m*/, int /*half*/) { return 1.0F; }, sums.v, rows - top, sums.left,
      rows_of(job.v_grad, sums.top, at.head));
}

/// For a bias that has an element for each query and key. Its gradient is summed over the batch,
/// over the heads, or over both, where it has a size of 1 there.
struct BiasTiles {
  ByScore result;
  int batches, heads, query_tiles, key_tiles;
};

// A block owns a tile of the result, and adds up its terms in one order.
template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    bias_grads(const __grid_constant__ AttentionGradOperands<typename Shape::T> job,
               const __grid_constant__ BiasTiles tiles, HeadMover<Shape> mover,
               const __grid_constant__ GradRule<Shape> rule) {
  constexpr int m_bands = Shape::m, keys = Shape::passing;
  const PlaneElement at(blockIdx.x, tiles.heads, tiles.query_tiles, tiles.key_tiles);
  const int block_top = static_cast<int>(at.x) * Shape::own,
            first = static_cast<int>(at.inner) * keys, top = Shape::warp_top();
  const typename Shape::Rows q{dynamic_shared<std::byte>()},
      dy = q.from(Shape::own), k = dy.from(Shape::own), v = k.from(keys);
  const int summed_heads = static_cast<int>(job.heads) / tiles.heads;
  follow_predecessor();
  Sums<m_bands, keys> sums{};
#pragma unroll 1
  for (Index term = 0; term < job.batches / tiles.batches * summed_heads; ++term) {
    const Sequence sequence = job.sequences[at.outer + (term / summed_heads)];
    const int head = static_cast<int>(at.y + (term % summed_heads)),
              queries = sequence.queries - block_top;
    if (queries <= 0 || first >= sequence.keys_seen_by(block_top + min(queries, Shape::own) - 1))
      continue;
    const auto rows_of = [&](const auto& heads, int from, Index own_head) {
      return [data = heads.at(sequence.batch, from, own_head), step = heads.token_stride](int row) {
        return data + (row * step);
      };
    };
    __syncthreads();  // The last term's readers are done.
    mover.template load<Shape::own>(q, queries, rows_of(job.q, block_top, head));
    mover.template load<Shape::own>(dy, queries, rows_of(job.dy, block_top, head));
    mover.template load<keys>(k, sequence.keys - first, rows_of(job.k, first, head / job.group));
    mover.template load<keys>(v, sequence.keys - first, rows_of(job.v, first, head / job.group));
    finish_copies();
    Sums<m_bands, keys> scores = q.from(top).template times_rows<m_bands, keys>(k);
    Sums<m_bands, keys> pulls = dy.from(top).template times_rows<m_bands, keys>(v);
    const ChangedGrads<Shape> tile{rule, sequence, head, block_top + top, first};
    const auto terms_of_query = [&](int m, int /*piece*/, int i) {
      return job.terms[job.line(sequence.batch, tile.top + own_row(m, i / 2), head)];
    };
    tile.weigh(job, scores, pulls, terms_of_query, &ScoreGrad<float>::of_bias);
    tile.each([&](int m, int piece, int i, const ScorePlace& /*place*/) {
      sums[m][piece][i] += pulls[m][piece][i];
    });
  }
  const Sequence own = job.sequences[at.outer];
  ChangedGrads<Shape>{rule, own, static_cast<int>(at.y), block_top + top, first}.each(
      [&](int m, int piece, int i, const ScorePlace& place) {
        if (place.query < own.query_rows && place.key < own.key_rows)
          tiles.result.at<float>(place) = sums[m][piece][i];
      });
}

// Each is the largest that fits a thread's registers and 99 KiB of shared memory.
template <class T, int Size>
using BackwardTiling = Tiling<T, Size, 4, is_half<T> && Size == 64 ? 2 : 1,
                              Size * sizeof(T) == 512     ? 16
                              : is_half<T> && Size == 128 ? 48
                                                          : 32>;
template <class T, int Size>
using ChangedBackwardTiling = Tiling<T, Size, 4, 1, Size * sizeof(T) == 512 ? 16 : 32, true>;

template <class Shape>
void launch_grads(Queue& queue, const AttentionGradOperands<typename Shape::T>& job,
                  const ScoreGradRule<typename Shape::T>& changes,
                  const op::ViewsOf<op::AttentionGrad>& views) {
  if constexpr (hopper::has_kernels<typename Shape::T, Shape::size>) {
    if (hopper::Kernels<typename Shape::T, Shape::size>::try_grads(queue, job, changes, views))
      return;
  }
  const HeadMover<Shape> mover{static_cast<int>(job.size), heads_are_in_packs(views)};
  GradRule<Shape> rule;
  if constexpr (Shape::changes) rule = changes;
  const auto launch = [&](auto* kernel, const BlockOrder& order) {
    launch_kernel(queue, kernel,
                  {static_cast<unsigned>(order.blocks), Shape::threads, Shape::shared_bytes(2)},
                  job, order, mover, rule);
  };
  launch(query_grads<Shape>, {job.sequences, job.heads, 1, job.sequences.query_rows, Shape::own});
  launch(key_grads<Shape>, {job.sequences, job.key_heads, Shape::size / KeySums<Shape>::columns,
                            job.sequences.key_rows, Shape::own});
}

template <class Shape>
void launch_changed_grads(Queue& queue, const op::AttentionGrad& grad, std::span<const View> views,
                          Flag* flag) {
  const op::ViewsOf<op::AttentionGrad> own = named(grad, views);
  Gpu gpu{queue};
  const AttentionGradPass<typename Shape::T> job(gpu, grad, own, flag);
  const HeadMover<Shape> mover{static_cast<int>(job.size), heads_are_in_packs(own)};
  restore_shares(gpu, job);
  launch_grads<Shape>(queue, job, job.rule, own);
  if (own.of_bias == nullptr) return;
  const View& result = *own.of_bias;
  if (job.sequences.packed() || result.size(2) != job.sequences.query_rows ||
      result.size(3) != job.sequences.key_rows)
    return add_up_bias_grad(gpu, job, own);
  const BiasTiles tiles{ByScore(&result), static_cast<int>(result.size(0)),
                        static_cast<int>(result.size(1)),
                        static_cast<int>(divide_up(result.size(2), Shape::own)),
                        static_cast<int>(divide_up(result.size(3), Shape::passing))};
  launch_kernel(
      queue, bias_grads<Shape>,
      {static_cast<unsigned>(tiles.batches) * tiles.heads * tiles.query_tiles * tiles.key_tiles,
       Shape::threads, Shape::shared_bytes(2)},
      job, tiles, mover, job.rule);
}

}  // namespace

bool try_attention_grad(Queue& queue, const op::AttentionGrad& grad, std::span<const View> views,
                        Flag* flag) {
  return with_head_size(
      named(grad, views).of_q, [&]<class T, int Size>(T, std::integral_constant<int, Size>) {
        if (grad.mask.changes.any())
          return launch_changed_grads<ChangedBackwardTiling<T, std::max(Size, 64)>>(queue, grad,
                                                                                    views, flag);
        AttentionGradOperands<T> job(grad, named(grad, views), flag);
        job.terms = reinterpret_cast<QueryTerms<float>*>(queue.scratch(job.scratch_bytes()));
        launch_grads<BackwardTiling<T, Size>>(queue, job, {}, named(grad, views));
      });
}

}  // namespace troupe::detail::kernels
