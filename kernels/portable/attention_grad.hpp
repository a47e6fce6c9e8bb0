// Attention's gradients. Each pass works out the weights again, and owns what it writes.
#pragma once

#include "kernels/portable/attention.hpp"

namespace troupe::detail::kernels {

/// What the pass over the queries works out for the pass over the keys.
template <class W>
struct alignas(2 * sizeof(W)) QueryTerms {
  W log_sum;
  /// The output gradient's product with y. That much of each weight's gradient has no effect.
  W drift;
};

template <class T>
struct AttentionGradOperands : AttentionOperands<T> {
  AttentionGradOperands(const op::AttentionGrad& grad, const op::ViewsOf<op::AttentionGrad>& views,
                        Flag* flag)
      : AttentionOperands<T>(grad.scale, grad.mask, views.forward, flag),
        q_grad(views.of_q),
        k_grad(views.of_k),
        v_grad(views.of_v),
        dy(views.output_gradient) {}

  std::size_t scratch_bytes() const { return this->lines() * sizeof(*terms); }

  Heads<T> q_grad, k_grad, v_grad, dy;
  /// In scratch space, by `line`.
  QueryTerms<Wide<T>>* terms = nullptr;
};

/// What the backward pass makes of one score.
template <class W>
struct ScoreGrad {
  /// After dropout.
  W weight;
  /// The gradients of the bias, and of the scaled product.
  W of_bias, of_product;
};

template <class T>
struct ScoreGradRule : ScoreRule<T> {
  using W = Wide<T>;

  /// `product` is the query's with the key, scaled, and `pull` is the output gradient's with the
  /// value. `line` is the query's.
  TROUPE_SHARED ScoreGrad<W> weigh(const ScorePlace& place, W product, W added, W pull,
                                   QueryTerms<W> terms, Index line) const {
    const W capped = this->capped(product), kept = this->kept(place);
    W weight = std::exp(lesser_of(capped + added - terms.log_sum, W{0}));
    if (shares != nullptr) weight *= shares[line];
    const W of_bias = weight * ((pull * kept) - terms.drift);
    return {weight * kept, of_bias, of_bias * this->slope_at(capped)};
  }

  /// With a bias, a factor for each query's weights. See `RestoreShares`.
  W* shares = nullptr;
};

template <class T>
struct AttentionGradPass : AttentionGradOperands<T> {
  using W = Wide<T>;

  /// Takes its scratch space.
  template <class Machine>
  AttentionGradPass(Machine& machine, const op::AttentionGrad& grad,
                    const op::ViewsOf<op::AttentionGrad>& views, Flag* flag)
      : AttentionGradOperands<T>(grad, views, flag),
        rule{{grad.mask.changes, views.forward.mask.changes}} {
    const bool has_bias = grad.mask.changes.has_bias;
    std::byte* space =
        machine.scratch(this->scratch_bytes() + (has_bias ? this->lines() * sizeof(W) : 0));
    this->terms = reinterpret_cast<QueryTerms<W>*>(space);
    if (has_bias) rule.shares = reinterpret_cast<W*>(space + this->scratch_bytes());
  }

  TROUPE_SHARED const T* key_at(const ScorePlace& at) const {
    return this->k.at(at.batch, at.key, at.head / this->group);
  }
  TROUPE_SHARED W product_at(const ScorePlace& at) const {
    return dot(this->q.at(at.batch, at.query, at.head), key_at(at), this->size) * this->scale;
  }

  /// Calls `use` with the `ScoreGrad`, unless the bias or the mask hides the key.
  template <class Use>
  TROUPE_SHARED void weigh(const ScorePlace& at, QueryTerms<W> own, const Use& use) const {
    const W added = rule.added_to(at);
    if (added == least<W>()) return;
    const W pull = dot(this->dy.at(at.batch, at.query, at.head),
                       this->v.at(at.batch, at.key, at.head / this->group), this->size);
    use(rule.weigh(at, product_at(at), added, pull, own, this->line(at.batch, at.query, at.head)));
  }
  TROUPE_SHARED QueryTerms<W> terms_at(const ScorePlace& at) const {
    return this->terms[this->line(at.batch, at.query, at.head)];
  }

  ScoreGradRule<T> rule;
};

/// Where a bias such as -1e9 is on all of a query's keys, its log sum has rounded the number of
/// keys away. This finds the factor that makes its weights add up to 1 again.
template <class T>
struct RestoreShares : AttentionGradPass<T> {
  using W = Wide<T>;

  static TROUPE_SHARED bool is_for(W log_sum) { return std::abs(log_sum) > 256; }

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const HeadPlace at(this->sequences, job, this->sequences.query_rows, this->heads);
    const W log_sum = this->log_sums[job];
    const Index end = is_for(log_sum) ? at.keys_end() : 0;
    W total = 0;
    ScorePlace place = at.first_score(this->rule);
    for (place.key += team.lane; place.key < end; place.key += team.size) {
      if (const W added = this->rule.added_to(place); added != least<W>())
        total +=
            std::exp(lesser_of(this->rule.capped(this->product_at(place)) + added - log_sum, W{0}));
    }
    total = team.sum(total);
    if (team.lane == 0) this->rule.shares[job] = total > 0 ? 1 / total : 1;
  }
};

template <class T>
struct QueryGrad : AttentionGradPass<T> {
  using W = Wide<T>;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const HeadPlace at(this->sequences, job, this->sequences.query_rows, this->heads);
    const QueryTerms<W> own{this->log_sums[job],
                            dot(this->dy.at(at.batch, at.token, at.head),
                                this->y.at(at.batch, at.token, at.head), this->size)};
    if (team.lane == 0) this->terms[job] = own;
    for (Index first = 0; first < this->size; first += HeadSum<T>::most) {
      HeadSum<T> result(first, this->size);
      ScorePlace place = at.first_score(this->rule);
      for (place.key += team.lane; place.key < at.keys_end(); place.key += team.size) {
        this->weigh(place, own, [&](const ScoreGrad<W>& grad) {
          result.add(grad.of_product, this->key_at(place));
        });
      }
      result.write(team, this->scale, this->q_grad.at(at.batch, at.token, at.head));
    }
  }
};

template <class T>
struct KeyGrad : AttentionGradPass<T> {
  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const HeadPlace at(this->sequences, job, this->sequences.key_rows, this->key_heads);
    const Index begin = at.sequence.start + at.sequence.first_query_for(at.number),
                end = at.sequence.start + this->rule.queries_that_see(at.sequence, at.number);
    for (Index first = 0; first < this->size; first += HeadSum<T>::most) {
      HeadSum<T> of_key(first, this->size), of_value(first, this->size);
      for (Index head = at.head * this->group; head < (at.head + 1) * this->group; ++head) {
        for (Index query = begin + team.lane; query < end; query += team.size) {
          const ScorePlace place{at.batch, head, query, at.token};
          this->weigh(place, this->terms_at(place), [&](const ScoreGrad<Wide<T>>& grad) {
            of_value.add(grad.weight, this->dy.at(at.batch, query, head));
            of_key.add(grad.of_product, this->q.at(at.batch, query, head));
          });
        }
      }
      of_key.write(team, this->scale, this->k_grad.at(at.batch, at.token, at.head));
      of_value.write(team, 1, this->v_grad.at(at.batch, at.token, at.head));
    }
  }
};

/// A team, or one thread, adds up the scores that share one element of the bias.
template <class T>
struct BiasGrad : AttentionGradPass<T> {
  using W = Wide<T>;

  BiasGrad(const AttentionGradPass<T>& pass, const View& of_bias, const View& bias)
      : AttentionGradPass<T>(pass), result(&of_bias) {
    for (int axis = 0; axis < 4; ++axis) {
      kept[axis] = of_bias.size(axis);
      summed[axis] = bias.size(axis) / of_bias.size(axis);
    }
  }

  TROUPE_SHARED Index terms_each() const { return summed[0] * summed[1] * summed[2] * summed[3]; }

  TROUPE_SHARED void operator()(Index job) const { (*this)(LoneThread<false>{}, job); }

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const PlaneElement own(job, kept[1], kept[2], kept[3]);
    typename Team::template Total<W> total = 0;
    for (Index term = team.lane; term < terms_each(); term += team.size) {
      const PlaneElement more(term, summed[1], summed[2], summed[3]);
      const ScorePlace place{own.outer + more.outer, own.y + more.y, own.x + more.x,
                             own.inner + more.inner};
      const Sequence sequence = this->sequences.holding(place.batch, place.query);
      const auto query = static_cast<int>(place.query - sequence.start);
      const Index key = place.key - sequence.start;
      if (key < this->rule.first_key_for(sequence, query) || key >= sequence.keys_seen_by(query))
        continue;
      this->weigh(place, this->terms_at(place),
                  [&](const ScoreGrad<W>& grad) { total += grad.of_bias; });
    }
    total = team.sum(total);
    if (team.lane == 0) result.at<W>({own.outer, own.y, own.x, own.inner}) = static_cast<W>(total);
  }

  ByScore result;
  std::array<Index, 4> kept{}, summed{};
};

/// Before the passes.
template <class Machine, class T>
void restore_shares(Machine& machine, const AttentionGradPass<T>& job) {
  if (job.rule.shares != nullptr)
    machine.rows(job.lines(), attention_team_columns, RestoreShares<T>{job});
}

/// After them.
template <class Machine, class T>
void add_up_bias_grad(Machine& machine, const AttentionGradPass<T>& job,
                      const op::ViewsOf<op::AttentionGrad>& views) {
  const BiasGrad<T> of_bias(job, *views.of_bias, *views.forward.mask.changes.bias);
  const Index count = views.of_bias->layout.count();
  of_bias.terms_each() <= 64 ? machine.each(count, of_bias)
                             : machine.rows(count, of_bias.terms_each(), of_bias);
}

template <class Machine>
void run(Machine& machine, const op::AttentionGrad& grad, Views views, Flag* flag) {
  const op::ViewsOf<op::AttentionGrad> own = named(grad, views);
  with_floating(views[0].type, [&]<class T>(T) {
    const AttentionGradPass<T> job(machine, grad, own, flag);
    restore_shares(machine, job);
    if (job.sequences.has_lengths()) machine.each(job.sequences.count, job.sequences);
    machine.rows(job.lines(), attention_team_columns, QueryGrad<T>{job});
    machine.rows(job.batches * job.key_heads * job.sequences.key_rows, attention_team_columns,
                 KeyGrad<T>{job});
    if (own.of_bias != nullptr) add_up_bias_grad(machine, job, own);
  });
}

}  // namespace troupe::detail::kernels
