// The gradients, in two kernels that need no atomics, as in ../attention_grad.cu.
#pragma once

#include "kernels/cuda/hopper/scores.cuh"
#include "kernels/cuda/query_terms.cuh"

namespace troupe::detail::kernels::hopper {

template <class Shape, bool RowsAreKeys>
struct GradMaps {
  static constexpr unsigned queries = RowsAreKeys ? Shape::passing : Shape::own,
                            keys = RowsAreKeys ? Shape::own : Shape::passing;

  explicit GradMaps(const op::ViewsOf<op::AttentionGrad>& views)
      : q(views.forward.q, queries),
        dy(views.output_gradient, queries),
        k(views.forward.k, keys),
        v(views.forward.v, keys),
        scores(views.forward.mask.changes) {}

  HeadMap q, dy, k, v;
  ScoreMaps<Shape, RowsAreKeys> scores;
};

/// One step's scores, which become weights, and their *pulls*: the products of the output gradients
/// with the values, which become the scores' gradients. A query's terms are terms_of(piece, i).
template <class Shape, bool RowsAreKeys>
struct GradTile {
  using T = typename Shape::T;
  static constexpr int columns = Shape::passing;

  // The products write the scores and the pulls.
  __device__ __forceinline__ GradTile(const Ring<Shape, 2>& ring,
                                      const AttentionGradOperands<T>& job,
                                      const ScoreGradRule<T>& rule,
                                      const ScoreMaps<Shape, RowsAreKeys>& maps)
      : ring(ring), job(job), rule(rule), maps(maps) {}

  /// `tiles` has any bias and mask.
  template <class TermsOf>
  __device__ __forceinline__ void weigh(int step, const std::byte* tiles, const ScorePlace& corner,
                                        const TermsOf& terms_of) {
    start_times_rows<T>(scores, ring.own(0), ring.other(step, 0));
    start_times_rows<T>(pulls, ring.own(1), ring.other(step, 1));
    finish_products<1, columns>(scores);
    if constexpr (Shape::changes) {
      finish_products<0, columns>(pulls);
      weigh_changed(tiles, corner, terms_of);
    } else {
      constexpr float bits = std::numbers::log2e_v<float>;
      each([&](float& score, float& /*pull*/, int piece, int i) {
        // The forward pass may have rounded a huge score otherwise.
        score = power_of_2(
            at_most_zero(fmaf(score, job.scale * bits, terms_of(piece, i).log_sum * -bits)));
      });
      pin<columns>(scores);
      finish_products<0, columns>(pulls);
      each([&](float& score, float& pull, int piece, int i) {
        pull = score * (pull - terms_of(piece, i).drift);
      });
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each(const Visit& visit) {
    each_score<columns>(
        [&](int piece, int i) { visit(scores[0][piece][i], pulls[0][piece][i], piece, i); });
  }

  /// As `ScoreGradRule::weigh`, but an option that is off costs one branch for all.
  template <class TermsOf>
  __device__ __forceinline__ void weigh_changed(const std::byte* tiles, const ScorePlace& corner,
                                                const TermsOf& terms_of) {
    static_assert(columns <= 64);
    const bool drops = rule.seeds.data != nullptr;
    unsigned dropped = 0;
    if (drops)
      each([&](float& /*score*/, float& pull, int piece, int i) {
        const float kept = rule.kept(place_of<Shape, RowsAreKeys>(corner, piece, i));
        pull *= kept;
        dropped |= kept == 0 ? 1U << ((4 * piece) + i) : 0;
      });
    each([&](float& score, float& pull, int piece, int i) {
      score *= job.scale;
      pull -= terms_of(piece, i).drift;
    });
    if (rule.cap != 0)
      each([&](float& score, float& pull, int /*piece*/, int /*i*/) {
        score = rule.capped(score);
        pull *= rule.slope_at(score);
      });
    maps.apply(scores, tiles, rule.has_wide_bias);
    bool has_shares = false;
    each([&](float& score, float& pull, int piece, int i) {
      has_shares |= RestoreShares<T>::is_for(terms_of(piece, i).log_sum);
      const bool is_hidden = score == least<float>();
      score = is_hidden ? 0 : exponential(at_most_zero(score - terms_of(piece, i).log_sum));
      pull = is_hidden ? 0 : score * pull;
    });
    if (has_shares && rule.shares != nullptr)
      each([&](float& score, float& pull, int piece, int i) {
        // Most log sums are too small to have a share other than 1.
        if (!RestoreShares<T>::is_for(terms_of(piece, i).log_sum)) return;
        const ScorePlace place = place_of<Shape, RowsAreKeys>(corner, piece, i);
        const float share = rule.shares[job.line(place.batch, place.query, place.head)];
        score *= share;
        pull *= share;
      });
    if (RowsAreKeys && drops)
      each([&](float& score, float& /*pull*/, int piece, int i) {
        score *= (dropped >> ((4 * piece) + i)) % 2 != 0 ? 0 : rule.kept_scale;
      });
  }

  const Ring<Shape, 2>& ring;
  const AttentionGradOperands<T>& job;
  const ScoreGradRule<T>& rule;
  const ScoreMaps<Shape, RowsAreKeys>& maps;
  Sums<1, columns> scores, pulls;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    query_grads(const __grid_constant__ GradMaps<Shape, false> maps,
                const __grid_constant__ AttentionGradOperands<typename Shape::T> job,
                const __grid_constant__ ScoreGradRule<typename Shape::T> rule, BlockOrder order) {
  Ring<Shape, 2> ring(maps.scores.room());
  follow_predecessor();
  if (global_thread() < job.sequences.count) job.sequences(global_thread());
  const QueryBlock<Shape> block(job, rule, order);
  const auto& at = block.at;
  const Sequence& sequence = at.sequence;
  if (at.top >= sequence.query_rows) return;
  const auto fill = [&](int step) { block.fill(maps, ring, step); };
  ring.begin(
      block.steps(),
      [&](Barrier& barrier) {
        maps.q.start(ring.own(0), barrier, sequence.batch, sequence.start + at.top, at.head);
        maps.dy.start(ring.own(1), barrier, sequence.batch, sequence.start + at.top, at.head);
      },
      fill);
  std::array<QueryTerms<float>, 2> terms;
  each_own_row<1>([&](int m, int half) {
    terms[half] =
        find_terms<Shape>(job, sequence, at.top + Shape::warp_top() + own_row(m, half), at.head);
  });
  Sums<1, Shape::size> sums{};
  const auto add_keys = [&](int step) {
    GradTile<Shape, false> tile{ring, job, rule, maps.scores};
    tile.weigh(step, ring.extra(step), block.corner(step),
               [&](int /*piece*/, int i) { return terms[i / 2]; });
    block.seen.template hide_unseen<Shape::passing>(tile.pulls, block.first_of(step), 0);
    pin<Shape::size>(sums);
    Weights<typename Shape::T, Shape::passing>(tile.pulls).start_adding(sums, ring.other(step, 0));
    finish_products<0, Shape::size>(sums);
  };
  ring.run([&](int step) { return block.end - block.first_of(step); }, add_keys, fill);
  HeadMover<Shape>{static_cast<int>(job.size), true}.template store<Shape::size>(
      sums, [&](int /*m*/, int /*half*/) { return job.scale; }, ring.end(), block.rows(), 0,
      [&](int row) { return job.q_grad.at(sequence.batch, block.token_of(row), at.head); });
}

/// Each step has its queries' terms, before any bias and mask.
template <class Shape>
inline constexpr int terms_bytes = Shape::passing * sizeof(QueryTerms<float>);

/// A block that owns a tile of keys. The queries pass for each head of their group in turn.
template <class Shape>
struct KeyBlock {
  using T = typename Shape::T;

  __device__ __forceinline__ KeyBlock(const AttentionOperands<T>& job, const ScoreRule<T>& rule,
                                      const BlockOrder& order)
      : at(order, job.sequences, /*backwards=*/false),
        begin(at.sequence.first_query_for(at.top)),
        end(rule.queries_that_see(at.sequence, min(at.top + Shape::own, at.sequence.keys) - 1)),
        tiles((max(end - begin, 0) + Shape::passing - 1) / Shape::passing),
        seen([&](int row) {
          const int key = at.top + Shape::warp_top() + row;
          return int2{at.sequence.first_query_for(key), rule.queries_that_see(at.sequence, key)};
        }) {}

  __device__ __forceinline__ ScorePlace corner(int head, int first) const {
    return {at.sequence.batch, head, at.sequence.start + first, at.sequence.start + at.top};
  }

  __device__ __forceinline__ void fill(const GradMaps<Shape, true>& maps,
                                       const AttentionGradOperands<T>& job,
                                       const Ring<Shape, 2>& ring, int step) const {
    const int head = (at.head * static_cast<int>(job.group)) + (step / tiles),
              first = begin + (step % tiles * Shape::passing), token = at.sequence.start + first;
    Barrier& barrier = ring.barrier(step);
    if (lane_number() == 0) {
      maps.q.start(ring.other(step, 0), barrier, at.sequence.batch, token, head);
      maps.dy.start(ring.other(step, 1), barrier, at.sequence.batch, token, head);
    }
    // They need not start on 16 bytes, as a bulk copy would have to.
#pragma unroll
    for (int top = 0; top < Shape::passing; top += warp_threads) {
      const int row = top + lane_number();
      start_copy<sizeof(*job.terms)>(ring.extra(step) + (row * sizeof(*job.terms)),
                                     job.terms + job.line(at.sequence.batch, token + row, head),
                                     first + row < end);
    }
    cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<std::uint64_t*>(&barrier));
    __syncwarp();
    if (lane_number() != 0) return;
    barrier.arrive_and_expect_tx(
        (2 * Shape::Other::bytes) +
        maps.scores.start(ring.extra(step) + terms_bytes<Shape>, barrier, corner(head, first)));
  }

  BlockPlace<Shape::own> at;
  int begin, end, tiles;
  SeenColumns seen;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    key_grads(const __grid_constant__ GradMaps<Shape, true> maps,
              const __grid_constant__ AttentionGradOperands<typename Shape::T> job,
              const __grid_constant__ ScoreGradRule<typename Shape::T> rule, BlockOrder order) {
  using T = typename Shape::T;
  Ring<Shape, 2> ring(terms_bytes<Shape> + maps.scores.room());
  follow_predecessor();
  const KeyBlock<Shape> block(job, rule, order);
  const auto& at = block.at;
  const Sequence& sequence = at.sequence;
  if (at.top >= sequence.key_rows) return;
  const int steps = block.tiles * static_cast<int>(job.group);
  const auto fill = [&](int step) { block.fill(maps, job, ring, step); };
  ring.begin(
      steps,
      [&](Barrier& barrier) {
        maps.k.start(ring.own(0), barrier, sequence.batch, sequence.start + at.top, at.head);
        maps.v.start(ring.own(1), barrier, sequence.batch, sequence.start + at.top, at.head);
      },
      fill);

  Sums<1, Shape::size> of_keys{}, of_values{};
  int head = at.head * static_cast<int>(job.group), first = block.begin;
  const auto add_queries = [&](int step) {
    const std::byte* extra = ring.extra(step);
    GradTile<Shape, true> tile{ring, job, rule, maps.scores};
    tile.weigh(step, extra + terms_bytes<Shape>, block.corner(head, first), [&](int piece, int i) {
      return reinterpret_cast<const QueryTerms<float>*>(extra)[own_column(piece, i)];
    });
    block.seen.template hide_unseen<Shape::passing>(tile.scores, first, 0);
    block.seen.template hide_unseen<Shape::passing>(tile.pulls, first, 0);
    pin<Shape::size>(of_keys);
    pin<Shape::size>(of_values);
    const Weights<T, Shape::passing> weights(tile.scores), grads(tile.pulls);
    weights.start_adding(of_values, ring.other(step, 1));
    grads.start_adding(of_keys, ring.other(step, 0));
    first += Shape::passing;
    if (first >= block.end) {
      first = block.begin;
      ++head;
    }
    finish_products<0, Shape::size>(of_keys);
    pin<Shape::size>(of_values);
  };
  ring.run([&](int /*step*/) { return block.end - first; }, add_queries, fill);
  const int top = at.top + Shape::warp_top();
  const auto store = [&, stage = ring.end()](const auto& sums, float factor, const Heads<T>& to) {
    HeadMover<Shape>{static_cast<int>(job.size), true}.template store<Shape::size>(
        sums, [&](int /*m*/, int /*half*/) { return factor; }, stage, sequence.key_rows - top, 0,
        [&](int row) { return to.at(sequence.batch, sequence.start + top + row, at.head); });
  };
  store(of_keys, job.scale, job.k_grad);
  store(of_values, 1, job.v_grad);
}

}  // namespace troupe::detail::kernels::hopper
