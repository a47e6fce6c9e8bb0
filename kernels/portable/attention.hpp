// Attention, one head of one token at a time. It takes any type and size, and holds no scores.
#pragma once

#include "kernels/portable/score_rule.hpp"

namespace troupe::detail::kernels {

template <class T>
struct AttentionOperands {
  using W = Wide<T>;

  AttentionOperands(double scale, const op::AttentionMask& mask,
                    const op::ViewsOf<op::Attention>& views, Flag* flag)
      : y(views.y),
        q(views.q),
        k(views.k),
        v(views.v),
        log_sums(views.log_sums.as<W>()),
        sequences(mask.causal, views, flag),
        batches(views.q.size(0)),
        heads(views.q.size(2)),
        key_heads(views.k.size(2)),
        group(heads / key_heads),
        size(views.q.size(3)),
        scale(static_cast<W>(scale)) {}

  /// A query's place in `log_sums`.
  TROUPE_SHARED Index line(Index batch, Index token, Index head) const {
    return (((batch * heads) + head) * sequences.query_rows) + token;
  }
  Index lines() const { return batches * heads * sequences.query_rows; }

  Heads<T> y, q, k, v;
  W* log_sums;
  Sequences sequences;
  /// `group` heads of queries share one of keys.
  Index batches, heads, key_heads, group, size;
  W scale;
};

/// Several sums at once, which lets the host use its vectors.
template <class T>
TROUPE_SHARED Wide<T> dot(const T* a, const T* b, Index size) {
  constexpr int ways = 8;
  std::array<Wide<T>, ways> sums{};
  Index i = 0;
  for (; i + ways <= size; i += ways) {
    for (int j = 0; j < ways; ++j) sums[j] += widen(a[i + j]) * widen(b[i + j]);
  }
  Wide<T> total =
      ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  for (; i < size; ++i) total += widen(a[i]) * widen(b[i]);
  return total;
}

/// One thread's part of a weighted sum of heads, over as many of their elements as it can hold.
template <class T>
struct HeadSum {
  using W = Wide<T>;
  static constexpr Index most = 128;

  TROUPE_SHARED HeadSum(Index first, Index size)
      : first(first), count(size - first < most ? size - first : most) {}

  TROUPE_SHARED void add(W weight, const T* head) {
    for (Index i = 0; i < count; ++i) sums[i] += weight * widen(head[first + i]);
  }
  TROUPE_SHARED void rescale(W factor) {
    for (Index i = 0; i < count; ++i) sums[i] *= factor;
  }
  template <class Team>
  TROUPE_SHARED void write(const Team& team, W factor, T* head) const {
    for (Index i = 0; i < count; ++i) {
      const W total = team.sum(sums[i]);
      if (team.lane == 0) head[first + i] = narrow<T>(total * factor);
    }
  }

  Index first, count;
  std::array<W, most> sums{};
};

/// The token and head that a team works on.
struct HeadPlace {
  TROUPE_SHARED HeadPlace(const Sequences& sequences, Index job, Index tokens, Index heads)
      : batch(job / tokens / heads),
        head(job / tokens % heads),
        token(job % tokens),
        sequence(sequences.holding(batch, token)),
        number(static_cast<int>(token - sequence.start)) {}

  // For a query.
  template <class T>
  TROUPE_SHARED ScorePlace first_score(const ScoreRule<T>& rule) const {
    return {batch, head, token, sequence.start + rule.first_key_for(sequence, number)};
  }
  TROUPE_SHARED Index keys_end() const { return sequence.start + sequence.keys_seen_by(number); }

  Index batch, head, token;
  Sequence sequence;
  /// Within the sequence.
  int number;
};

/// Writes one head of one query's result, and returns its log sum. It sees the keys from
/// `place.key` up to `end`, and `pair(i)` points to a key and its value. A thread's sums are
/// relative to the greatest score that it has seen.
template <class T, class Team, class Pair>
TROUPE_SHARED Wide<T> attend_one(const Team& team, T* y, const T* query, Index size, Wide<T> scale,
                                 const ScoreRule<T>& rule, ScorePlace place, Index end,
                                 const Pair& pair) {
  using W = Wide<T>;
  const Index begin = place.key;
  W log_sum = 0;
  for (Index first = 0; first < size; first += HeadSum<T>::most) {
    HeadSum<T> result(first, size);
    W peak = std::numeric_limits<W>::lowest();
    typename Team::template Total<W> sum = 0;
    const auto raise_peak = [&](W higher) {
      const W factor = std::exp(peak - higher);
      result.rescale(factor);
      sum *= factor;
      peak = higher;
    };
    for (place.key = begin + team.lane; place.key < end; place.key += team.size) {
      const W added = rule.added_to(place);
      if (added == least<W>()) continue;
      const std::array<const T*, 2> key_and_value = pair(place.key);
      const W score = rule.capped(dot(query, key_and_value[0], size) * scale) + added;
      if (score > peak) raise_peak(score);
      const W weight = std::exp(score - peak);
      sum += weight;
      result.add(weight * rule.kept(place), key_and_value[1]);
    }
    raise_peak(team.max(peak));
    const auto total = static_cast<W>(team.sum(sum));
    result.write(team, total == 0 ? 0 : 1 / total, y);
    log_sum = peak + std::log(total);
  }
  return log_sum;
}

template <class T>
struct AttendQuery : AttentionOperands<T> {
  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const HeadPlace at(this->sequences, job, this->sequences.query_rows, this->heads);
    const Index key_head = at.head / this->group;
    const Wide<T> log_sum = attend_one(
        team, this->y.at(at.batch, at.token, at.head), this->q.at(at.batch, at.token, at.head),
        this->size, this->scale, rule, at.first_score(rule), at.keys_end(), [&](Index key) {
          return std::array<const T*, 2>{this->k.at(at.batch, key, key_head),
                                         this->v.at(at.batch, key, key_head)};
        });
    if (team.lane == 0) this->log_sums[job] = log_sum;
  }

  ScoreRule<T> rule;
};

/// Given for a row's length, it gets a team of a warp or less.
inline constexpr Index attention_team_columns = 32;

template <class Machine>
void run(Machine& machine, const op::Attention& attention, Views views, Flag* flag) {
  with_floating(views[0].type, [&]<class T>(T) {
    const auto own = named(attention, views);
    const AttentionOperands<T> job(attention.scale, attention.mask, own, flag);
    if (job.sequences.has_lengths()) machine.each(job.sequences.count, job.sequences);
    machine.rows(job.lines(), attention_team_columns,
                 AttendQuery<T>{job, {attention.mask.changes, own.mask.changes}});
  });
}

}  // namespace troupe::detail::kernels
