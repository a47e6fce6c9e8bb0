// Storing tokens in a cache of pages, and attending to them there.
#pragma once

#include "kernels/portable/attention.hpp"

#ifdef __CUDA_ARCH__
#define TROUPE_ROLLED _Pragma("unroll 1")
#else
#define TROUPE_ROLLED
#endif

namespace troupe::detail::kernels {

/// The cache's row for a position of the sequence that has these pages.
TROUPE_SHARED Index cache_row(const std::int32_t* pages, Index position) {
  return (Index{pages[position / op::page_tokens]} * op::page_tokens) +
         (position % op::page_tokens);
}

struct TokensInPages {
  explicit TokensInPages(const op::PagedTokens<const View>& views)
      : rows(views.rows.as<std::int32_t>()),
        positions(views.positions.as<std::int32_t>()),
        first_pages(views.first_pages.as<std::int32_t>()),
        pages(views.pages.as<std::int32_t>()) {}

  const std::int32_t *rows, *positions, *first_pages, *pages;
};

struct StoreToken {
  std::int32_t *ids, *cache;
  const std::int32_t *given, *rows;
  const op::ChooseTokens::Choice* choices;

  TROUPE_SHARED void operator()(Index token) const {
    const std::int32_t own = given[token], row = rows[token],
                       id = own < 0 ? choices[-1 - own].id : own;
    ids[token] = id;
    if (row >= 0) cache[row] = id;
  }
};

template <class Machine>
void run(Machine& machine, const op::StoreTokens& store, Views views, Flag* /*flag*/) {
  const op::ViewsOf<op::StoreTokens> own = named(store, views);
  machine.each(own.ids.size(0),
               StoreToken{own.ids.as<std::int32_t>(), own.cache.as<std::int32_t>(),
                          own.given.as<std::int32_t>(), own.rows.as<std::int32_t>(),
                          own.choices.as<op::ChooseTokens::Choice>()});
}

/// What both passes of an `op::PagedAttention` need. Between them, y holds the queries.
template <class T>
struct PagedHeads {
  PagedHeads(const op::PagedAttention& attention, const op::ViewsOf<op::PagedAttention>& views)
      : y(views.y),
        cache(views.cache.as<T>()),
        tokens(views.tokens),
        heads(static_cast<int>(views.q.size(2))),
        key_heads(static_cast<int>(views.k.size(2))),
        size(static_cast<int>(views.q.size(3))),
        scale(static_cast<Wide<T>>(attention.scale)) {}

  /// A page's keys of one head. Their values follow them.
  TROUPE_SHARED T* keys_in(Index page, int key_head) const {
    return cache + (((page * key_heads) + key_head) * 2 * to_values());
  }
  TROUPE_SHARED T* key_at(std::uint32_t row, int key_head) const {
    return keys_in(row / op::page_tokens, key_head) +
           (static_cast<int>(row % op::page_tokens) * size);
  }
  TROUPE_SHARED int to_values() const { return op::page_tokens * size; }

  Heads<T> y;
  T* cache;
  TokensInPages tokens;
  int heads, key_heads, size;
  Wide<T> scale;
};

/// The first pass. A team takes one of a token's heads of q, or of k and v.
template <class T>
struct PrepareHeads : PagedHeads<T> {
  using W = Wide<T>;

  /// All that a team can know before it reads memory.
  struct Place {
    int token, key_head;
    /// Null for a query.
    const T* value;
    const T *gain, *from;
    /// A key goes to the cache instead.
    T* to;
    const float* angles;
  };

  PrepareHeads(const op::PagedAttention& attention, const op::ViewsOf<op::PagedAttention>& views)
      : PagedHeads<T>(attention, views),
        q(views.q),
        k(views.k),
        v(views.v),
        q_gain(views.q_gain != nullptr ? views.q_gain->as<T>() : nullptr),
        k_gain(views.k_gain != nullptr ? views.k_gain->as<T>() : nullptr),
        angles(views.angles != nullptr ? views.angles->as<float>() : nullptr),
        epsilon(static_cast<W>(attention.preparation.epsilon)),
        share(1 / static_cast<W>(this->size)),
        is_interleaved(angles == nullptr || attention.preparation.interleaved) {}

  TROUPE_SHARED int pairs() const { return (this->size + 1) / 2; }
  TROUPE_SHARED int teams_per_token() const { return this->heads + this->key_heads; }

  TROUPE_SHARED Place place_of(int job) const {
    const int token = job / teams_per_token(), head = job % teams_per_token(),
              key_head = head - this->heads;
    const float* own = angles != nullptr ? angles + (Index{token} * this->size) : nullptr;
    if (key_head < 0)
      return {token, key_head, nullptr, q_gain, q.at(0, token, head), this->y.at(0, token, head),
              own};
    return {token,       key_head, v.at(0, token, key_head), k_gain, k.at(0, token, key_head),
            this->cache, own};
  }

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    prepare(team, place_of(static_cast<int>(job)));
  }

  template <class Team>
  TROUPE_SHARED void prepare(const Team& team, const Place& at) const {
    const std::int32_t row = this->tokens.rows[at.token];
    W factor = 0;
    if (at.gain != nullptr) {
      TROUPE_ROLLED
      for (int i = 2 * team.lane; i < this->size; i += 2 * team.size) {
        const W a = widen(at.from[i]), b = i + 1 < this->size ? widen(at.from[i + 1]) : 0;
        factor += (a * a) + (b * b);
      }
      factor = reciprocal_root((team.sum(factor) * share) + epsilon);
    }
    TROUPE_ROLLED
    for (int pair = team.lane; pair < pairs(); pair += team.size) {
      const int a = is_interleaved ? 2 * pair : pair,
                b = lesser_of(a + (is_interleaved ? 1 : pairs()), this->size - 1);
      std::array x{widen(at.from[a]), widen(at.from[b])};
      const std::array values =
          at.value != nullptr ? std::array{at.value[a], at.value[b]} : std::array<T, 2>{};
      const std::array<W, 2> turn =
          at.angles != nullptr ? std::array<W, 2>{at.angles[pair], at.angles[pairs() + pair]}
                               : std::array<W, 2>{1, 0};
      if (at.gain != nullptr)
        x = {x[0] * factor * widen(at.gain[a]), x[1] * factor * widen(at.gain[b])};
      if (at.value != nullptr && row < 0) return;
      T* to = at.value != nullptr ? this->key_at(row, at.key_head) : at.to;
      store(to + a, at, multiply_add(x[0], turn[0], -x[1] * turn[1]), values[0]);
      store(to + b, at, multiply_add(x[1], turn[0], x[0] * turn[1]), values[1]);
    }
  }

  // A value that is not finite spoils its key instead. Or a product with a weight of 0 could take
  // it to earlier tokens, whose pages other requests may share.
  TROUPE_SHARED void store(T* to, const Place& at, W element, T value) const {
    const bool is_finite = std::isfinite(widen(value));
    *to = narrow<T>(is_finite ? element : NAN);
    if (at.value != nullptr) to[this->to_values()] = is_finite ? value : T{};
  }

  Heads<T> q, k, v;
  const T *q_gain, *k_gain;
  const float* angles;
  W epsilon, share;
  bool is_interleaved;
};

/// The second pass. It needs no spans, but a copy of each query, in scratch space.
template <class T>
struct AttendInPages : PagedHeads<T> {
  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    const Index token = job / this->heads;
    if (this->tokens.rows[token] < 0) return;
    const auto head = static_cast<int>(job % this->heads);
    T *y = this->y.at(0, token, head), *query = queries + (job * this->size);
    for (int i = team.lane; i < this->size; i += team.size) query[i] = y[i];
    team.synchronize();
    const Index end = this->tokens.positions[token] + 1,
                begin = window != 0 ? greater_of<Index>(end - window, 0) : 0;
    attend_one(team, y, query, this->size, this->scale, {}, {0, 0, 0, begin}, end,
               [&](Index position) {
                 const T* key = this->key_at(
                     cache_row(this->tokens.pages + this->tokens.first_pages[token], position),
                     head / (this->heads / this->key_heads));
                 return std::array<const T*, 2>{key, key + this->to_values()};
               });
  }

  T* queries;
  int window;
};

template <class Machine>
void run(Machine& machine, const op::PagedAttention& attention, Views views, Flag* /*flag*/) {
  const auto own = named(attention, views);
  with_floating(own.q.type, [&]<class T>(T) {
    const PrepareHeads<T> prepare(attention, own);
    machine.rows(own.q.size(1) * prepare.teams_per_token(), prepare.pairs(), prepare);
    auto* queries = reinterpret_cast<T*>(machine.scratch(own.q.layout.count() * sizeof(T)));
    machine.rows(own.q.size(1) * own.q.size(2), attention_team_columns,
                 AttendInPages<T>{PagedHeads<T>(attention, own), queries, attention.window});
  });
}

}  // namespace troupe::detail::kernels

#undef TROUPE_ROLLED
