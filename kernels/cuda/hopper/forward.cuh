// The forward pass, over tensors or over a cache of pages.
#pragma once

#include "kernels/cuda/hopper/scores.cuh"
#include "kernels/cuda/key_spans.cuh"

namespace troupe::detail::kernels::hopper {

/// A warp's sums.
template <class Shape>
struct Attending {
  using T = typename Shape::T;
  static constexpr int keys = Shape::passing;

  /// Takes in `count` keys. change(scores, step) gets their scaled scores, and drop(weights, step)
  /// their weights.
  template <class Fill, class Change, class Drop>
  __device__ __forceinline__ void run(const Ring<Shape, 1>& ring, int count, float scale,
                                      const Fill& fill, const Change& change, const Drop& drop) {
    const auto add_keys = [&](int step) {
      Sums<1, keys> scores;
      start_times_rows<T>(scores, ring.own(0), ring.other(step, 0));
      finish_products<0, keys>(scores);
      each_score<keys>([&](int piece, int i) { scores[0][piece][i] *= scale; });
      change(scores, step);
      softmax.template weigh<keys, Shape::size>(scores, y);
      drop(scores, step);
      pin<Shape::size>(y);
      Weights<T, keys>(scores).start_adding(y, ring.other(step, 1));
      finish_products<0, Shape::size>(y);
    };
    ring.run([&](int step) { return count - (step * keys); }, add_keys, fill);
    softmax.finish();
  }

  RunningSoftmax<1> softmax;
  Sums<1, Shape::size> y{};
};

template <class Shape>
struct ForwardMaps {
  explicit ForwardMaps(const op::ViewsOf<op::Attention>& views)
      : q(views.q, Shape::own),
        k(views.k, Shape::passing),
        v(views.v, Shape::passing),
        scores(views.mask.changes) {}

  HeadMap q, k, v;
  ScoreMaps<Shape> scores;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    attend(const __grid_constant__ ForwardMaps<Shape> maps,
           const __grid_constant__ AttentionOperands<typename Shape::T> job,
           const __grid_constant__ ScoreRule<typename Shape::T> rule, BlockOrder order) {
  constexpr int keys = Shape::passing;
  Ring<Shape, 1> ring(maps.scores.room());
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
      },
      fill);

  Attending<Shape> own;
  own.run(
      ring, block.end - block.begin, job.scale, fill,
      [&](Sums<1, keys>& scores, int step) {
        if constexpr (Shape::changes) {
          if (rule.cap != 0)
            each_score<keys>(
                [&](int piece, int i) { scores[0][piece][i] = rule.capped(scores[0][piece][i]); });
          maps.scores.apply(scores, ring.extra(step), rule.has_wide_bias);
        }
        block.seen.template hide_unseen<keys>(scores, block.first_of(step), least<float>());
      },
      [&](Sums<1, keys>& weights, int step) {
        if (!Shape::changes || rule.seeds.data == nullptr) return;
        each_score<keys>([&](int piece, int i) {
          weights[0][piece][i] *= rule.kept(place_of<Shape>(block.corner(step), piece, i));
        });
      });

  each_own_row<1>([&](int m, int half) {
    if (own_row(m, half) < block.rows() && lane_number() % 4 == 0)
      job.log_sums[job.line(sequence.batch, block.token_of(own_row(m, half)), at.head)] =
          own.softmax.log_sum(m, half);
  });
  HeadMover<Shape>{static_cast<int>(job.size), true}.template store<Shape::size>(
      own.y, [&](int m, int half) { return own.softmax.share(m, half); }, ring.end(), block.rows(),
      0, [&](int row) { return job.y.at(sequence.batch, block.token_of(row), at.head); });
}

/// The cache is seen as [pages, tokens of a page, each head's keys and then its values, size].
struct PageMaps {
  HeadMap q, cache;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::blocks_on_sm)
    attend_to_pages(const __grid_constant__ PageMaps maps,
                    const __grid_constant__ PagedHeads<typename Shape::T> job,
                    const __grid_constant__ SpanList list) {
  constexpr int keys = Shape::passing;
  const SpanWork<Shape> work(job, list, static_cast<int>(blockIdx.x));
  const op::KeySpan& span = work.span;
  if (span.tokens == 0) return follow_predecessor();
  Ring<Shape, 1> ring(0);
  // Each of a warp's first lanes copies one page. It looks that up well before.
  const int row = lane_number() * op::page_tokens;
  const auto page_for = [&](int step) { return work.page_of(span.begin + (step * keys) + row); };
  int page = page_for(static_cast<int>(threadIdx.x) / warp_threads);
  const auto fill = [&](int step) {
    Barrier& barrier = ring.barrier(step);
    if (row == 0) barrier.arrive_and_expect_tx(2 * Shape::Other::bytes);
    if (row >= keys) return;
    for (int i = 0; i < 2; ++i)
      maps.cache.start(ring.other(step, i), barrier, page, 0, (2 * work.key_head) + i, row);
  };
  follow_predecessor();
  ring.begin(
      (max(span.end - span.begin, 0) + keys - 1) / keys,
      [&](Barrier& barrier) { maps.q.start(ring.own(0), barrier, 0, span.token, work.head); },
      fill);
  const SeenColumns seen([&](int own) {
    const int query = Shape::warp_top() + own;
    return int2{work.first_key_of(query),
                query < work.rows ? min(span.position + query + 1, span.end) : 0};
  });
  Attending<Shape> own;
  own.run(
      ring, span.end - span.begin, job.scale, fill,
      [&](Sums<1, keys>& scores, int step) {
        page = page_for(step + Shape::stages);
        seen.hide_unseen<keys>(scores, span.begin + (step * keys), least<float>());
      },
      [](Sums<1, keys>& /*weights*/, int /*step*/) {});
  work.write(own.softmax, own.y, ring.end());
}

}  // namespace troupe::detail::kernels::hopper
