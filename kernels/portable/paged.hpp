// Storing tokens in a cache of pages, and attending to them there.
#pragma once

#include "kernels/pack.hpp"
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

  struct Place {
    const T *gain, *from;
    /// Null for a key of padding.
    T* to;
    const float* angles;
    /// Null for a query.
    const T* value = nullptr;
    T* value_to = nullptr;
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

  TROUPE_SHARED Place place_of_query(int token, int head, T* to) const {
    return {q_gain, q.at(0, token, head), to, angles_of(token)};
  }
  TROUPE_SHARED Place place_of_key(int token, int key_head, T* to, T* value_to) const {
    return {k_gain,           k.at(0, token, key_head), to,
            angles_of(token), v.at(0, token, key_head), value_to};
  }
  /// Queries go to y, and keys to the cache.
  TROUPE_SHARED Place place_of(int job) const {
    const int token = job / teams_per_token(), head = job % teams_per_token(),
              key_head = head - this->heads;
    if (key_head < 0) return place_of_query(token, head, this->y.at(0, token, head));
    const std::int32_t row = this->tokens.rows[token];
    T* key = this->key_at(greater_of(row, 0), key_head);
    return place_of_key(token, key_head, row >= 0 ? key : nullptr, key + this->to_values());
  }

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index job) const {
    prepare<1>(team, place_of(static_cast<int>(job)));
  }

  /// A thread takes N pairs at a time. All heads start on such a pack, and have an even number.
  template <int N, class Team>
  TROUPE_SHARED void prepare(const Team& team, const Place& at) const {
    if (at.to == nullptr) return;
    const W factor = at.gain != nullptr ? norm_factor<N>(team, at.from) : 0;
    TROUPE_ROLLED
    for (int pair = N * team.lane; pair < pairs(); pair += N * team.size) {
      const int first = is_interleaved ? 2 * pair : pair;
      const std::array starts{first,
                              lesser_of(first + (is_interleaved ? N : pairs()), this->size - N)};
      std::array<Pack<T, N>, 2> given, values{};
      std::array<Pack<float, N>, 2> turn{};
      std::array<W, 2 * N> x;
      TROUPE_UNROLL
      for (int half = 0; half < 2; ++half) {
        given[half] = load_pack<N>(at.from + starts[half]);
        if (at.value != nullptr) values[half] = load_pack<N>(at.value + starts[half]);
        if (at.angles != nullptr) turn[half] = load_pack<N>(at.angles + (half * pairs()) + pair);
      }
      TROUPE_UNROLL
      for (int i = 0; i < 2 * N; ++i) {
        x[i] = widen(given[i / N].at[i % N]);
        if (at.gain != nullptr) x[i] = x[i] * factor * widen(at.gain[starts[i / N] + (i % N)]);
      }
      if (at.angles != nullptr)
        is_interleaved ? turn_pairs<2, 1>(x, turn) : turn_pairs<1, N>(x, turn);
      TROUPE_UNROLL
      for (int half = 0; half < 2; ++half) store(at, starts[half], &x[half * N], values[half]);
    }
  }

  TROUPE_SHARED const float* angles_of(int token) const {
    return angles != nullptr ? angles + (Index{token} * this->size) : nullptr;
  }

  template <int N, class Team>
  TROUPE_SHARED W norm_factor(const Team& team, const T* head) const {
    W sum = 0;
    TROUPE_ROLLED
    for (int i = N * team.lane; i < this->size; i += N * team.size) {
      const Pack<T, N> some = load_pack<N>(head + i);
      TROUPE_UNROLL
      for (const T each : some.at) sum += widen(each) * widen(each);
    }
    return reciprocal_root((team.sum(sum) * share) + epsilon);
  }

  /// Pair i is x[Step * i], and the element `Apart` after it.
  template <int Step, int Apart, int N, class Elements>
  static TROUPE_SHARED void turn_pairs(Elements& x, const std::array<Pack<float, N>, 2>& turn) {
    TROUPE_UNROLL
    for (int i = 0; i < N; ++i) {
      const W a = x[Step * i], b = x[(Step * i) + Apart], cosine = turn[0].at[i],
              sine = turn[1].at[i];
      x[Step * i] = multiply_add(a, cosine, -b * sine);
      x[(Step * i) + Apart] = multiply_add(b, cosine, a * sine);
    }
  }

  // A value that is not finite spoils its key instead. Or a product with a weight of 0 could take
  // it to earlier tokens, whose pages other requests may share.
  template <int N>
  static TROUPE_SHARED void store(const Place& at, int start, const W* x, Pack<T, N> values) {
    Pack<W, N> elements;
    TROUPE_UNROLL
    for (int i = 0; i < N; ++i) {
      const bool is_finite = std::isfinite(widen(values.at[i]));
      elements.at[i] = is_finite ? x[i] : NAN;
      if (!is_finite) values.at[i] = T{};
    }
    store_pack(at.to + start, narrow_pack<T>(elements));
    if (at.value != nullptr) store_pack(at.value_to + start, values);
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
