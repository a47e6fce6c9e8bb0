// A window, a soft cap, a bias, a mask and dropout, on a warp's tile of scores. The rule is the one
// that the portable kernels have.
#pragma once

#include "kernels/cuda/running_softmax.cuh"
#include "kernels/portable/attention_grad.hpp"

namespace troupe::detail::kernels {

/// A kernel's argument. Those with no changes get nothing.
template <class Shape, template <class> class Rule>
using RuleFor = std::conditional_t<Shape::changes, Rule<typename Shape::T>, std::monostate>;

/// The rows are queries from `top` on, and the columns are keys from `first` on, or the other way
/// round. Both count from the sequence's start.
template <class Shape, class Rule, bool RowsAreKeys = false>
struct ChangedScores {
  static constexpr int m_bands = Shape::m, columns = Shape::passing;
  using Scores = Sums<m_bands, columns>;

  /// No query sees any of the keys.
  __device__ __forceinline__ bool is_hidden() const {
    const int query = RowsAreKeys ? first : top, key = RowsAreKeys ? top : first;
    const int last_query =
        min(query + (RowsAreKeys ? columns : Shape::warp_rows), sequence.queries) - 1;
    return last_query < query || key >= sequence.keys_seen_by(last_query) ||
           key + (RowsAreKeys ? Shape::warp_rows : columns) <= rule.first_key_for(sequence, query);
  }

  /// Calls visit(m, piece, i, place) for each of this thread's scores.
  template <class Visit>
  __device__ __forceinline__ void each(const Visit& visit) const {
    each_own_row<m_bands>([&](int m, int half) {
      each_in_row<columns>(half, [&](int piece, int i) {
        const int row = sequence.start + top + own_row(m, half),
                  column = sequence.start + first + own_column(piece, i);
        visit(m, piece, i,
              ScorePlace{sequence.batch, head, RowsAreKeys ? column : row,
                         RowsAreKeys ? row : column});
      });
    });
  }

  /// As `ScoreRule::added_to`. It reads nothing for a key that the lengths or the window hide. The
  /// loads come before any use, so that they are in flight together.
  __device__ __forceinline__ Scores added() const {
    Scores all;
    each([&](int m, int piece, int i, const ScorePlace& place) {
      const int query = static_cast<int>(place.query) - sequence.start,
                key = static_cast<int>(place.key) - sequence.start;
      const bool is_seen =
          key < sequence.keys_seen_by(query) && key >= rule.first_key_for(sequence, query);
      all[m][piece][i] = is_seen ? 0 : least<float>();
    });
    if (rule.mask.data == nullptr && rule.bias.data == nullptr) return all;
    each([&](int m, int piece, int i, const ScorePlace& place) {
      if (all[m][piece][i] == 0) all[m][piece][i] = rule.added_to(place);
    });
    return all;
  }

  /// As `RunningSoftmax::add_keys`.
  template <class Rows>
  __device__ __forceinline__ void add_keys(RunningSoftmax<m_bands>& softmax,
                                           Sums<m_bands, Shape::size>& y, Rows q, Rows k, Rows v,
                                           float scale) const {
    if (is_hidden()) return;
    const Scores more = added();
    Scores scores = q.template times_rows<m_bands, columns>(k);
    each([&](int m, int piece, int i, const ScorePlace& /*place*/) {
      scores[m][piece][i] *= scale;
    });
    if (rule.cap != 0)
      each([&](int m, int piece, int i, const ScorePlace& /*place*/) {
        scores[m][piece][i] = rule.capped(scores[m][piece][i]);
      });
    each([&](int m, int piece, int i, const ScorePlace& /*place*/) {
      scores[m][piece][i] = more[m][piece][i] == least<float>()
                                ? least<float>()
                                : scores[m][piece][i] + more[m][piece][i];
    });
    softmax.template weigh<columns, Shape::size>(scores, y);
    if (rule.seeds.data != nullptr)
      each([&](int m, int piece, int i, const ScorePlace& place) {
        scores[m][piece][i] *= rule.kept(place);
      });
    v.template add_weighted<m_bands, columns, Shape::size>(y, scores, 0);
  }

  /// Turns products into weights, and the weights' gradients into the `wanted` ones. A query's
  /// terms are terms_of(m, piece, i).
  template <class TermsOf>
  __device__ __forceinline__ void weigh(const AttentionOperands<typename Shape::T>& job,
                                        Scores& scores, Scores& pulls, const TermsOf& terms_of,
                                        float ScoreGrad<float>::* wanted) const {
    const Scores more = added();
    each([&](int m, int piece, int i, const ScorePlace& place) {
      ScoreGrad<float> grad{};
      if (more[m][piece][i] != least<float>()) {
        grad = rule.weigh(place, scores[m][piece][i] * job.scale, more[m][piece][i],
                          pulls[m][piece][i], terms_of(m, piece, i),
                          job.line(place.batch, place.query, place.head));
      }
      scores[m][piece][i] = grad.weight;
      pulls[m][piece][i] = grad.*wanted;
    });
  }

  const Rule& rule;
  const Sequence& sequence;
  int head, top, first;
};

}  // namespace troupe::detail::kernels
