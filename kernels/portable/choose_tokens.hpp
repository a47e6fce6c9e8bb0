// Sampling with a setting for each row, and no sort.
//
// The greatest of score / temperature + Gumbel noise has the softmax's distribution. Top-k and
// top-p both keep the scores from some floor up. So if the winner turns out to be below top-p's
// floor, those above it compete again, with the same noise.
#pragma once

#include "kernels/portable/paged.hpp"
#include "kernels/portable/random.hpp"

namespace troupe::detail::kernels {

/// One row of logits, as a team sees it. Each thread takes every so many packs of them.
template <class T, class Team>
struct ScoredRow {
  static constexpr int n = 8;
  using Scores = Pack<float, n>;
  struct Best {
    float value;
    int id;
  };

  /// Orders floats as their values are ordered.
  static TROUPE_SHARED std::uint32_t key_of(float score) {
    std::uint32_t bits = 0;
    score += 0;
    memcpy(&bits, &score, sizeof(bits));
    return bits >> 31 != 0 ? ~bits : bits | 0x8000'0000;
  }

  TROUPE_SHARED float score_of(T stored, int id) const {
    const auto logit = static_cast<float>(widen(stored));
    if (is_seen == nullptr || !is_seen[id]) return logit;
    return logit < 0 ? logit * penalty : logit / penalty;
  }
  TROUPE_SHARED float score(int id) const { return score_of(logits[id], id); }

  /// Calls visit(first id, scores). Those past the end are the least. So many packs load together.
  template <int Together = 1, class Visit>
  TROUPE_SHARED void each_pack(const Visit& visit) const {
    const int step = team.size * n;
    for (int first = team.lane * n; first < columns; first += Together * step) {
      std::array<Pack<T, n>, Together> stored;
      TROUPE_UNROLL
      for (int i = 0; i < Together; ++i) {
        const int at = lesser_of(first + (i * step), (columns - 1) / n * n);
        stored[i] = load_some<n>(logits + at, columns - at);
      }
      TROUPE_UNROLL
      for (int i = 0; i < Together; ++i) {
        if (const int at = first + (i * step); at < columns) visit(at, scores_of(stored[i], at));
      }
    }
  }

  TROUPE_SHARED Scores scores_of(const Pack<T, n>& stored, int first) const {
    Scores scores;
    TROUPE_UNROLL
    for (int i = 0; i < n; ++i) scores.at[i] = static_cast<float>(widen(stored.at[i]));
    if (is_seen == nullptr && first + n <= columns) return scores;
    TROUPE_UNROLL
    for (int i = 0; i < n; ++i)
      scores.at[i] = first + i < columns ? score_of(stored.at[i], first + i) : least<float>();
    return scores;
  }

  /// A NaN beats all else. Of equal values, the lowest id wins.
  TROUPE_SHARED Best best_of_team(Best own) const {
    return team.reduce(own, [](Best a, Best b) {
      if (std::isnan(a.value) || std::isnan(b.value)) return Best{NAN, 0};
      return a.value > b.value || (a.value == b.value && a.id < b.id) ? a : b;
    });
  }

  /// The methods after it need this to have been called.
  TROUPE_SHARED Best find_greatest() {
    Best own{least<float>(), columns};
    bool has_nan = false;
    each_pack<pack_size<T> / 2>([&](int first, const Scores& scores) {
      float most = scores.at[0];
      TROUPE_UNROLL
      for (const float x : scores.at) {
        has_nan |= std::isnan(x);
        most = std::fmax(most, x);
      }
      if (most > own.value) own = {most, first};
    });
    while (own.id < columns && score(own.id) != own.value) ++own.id;
    own_key = key_of(own.value);
    return best_of_team(has_nan ? Best{NAN, 0} : own);
  }

  /// Over the scores that reach this key.
  template <class TermOf>
  TROUPE_SHARED float sum_from(std::uint32_t key, const TermOf& term_of) const {
    typename Team::template Total<float> own = 0;
    if (own_key >= key) {
      each_pack([&](int /*first*/, const Scores& scores) {
        TROUPE_UNROLL
        for (const float x : scores.at) own += key_of(x) >= key ? term_of(x) : 0;
      });
    }
    return static_cast<float>(team.sum(own));
  }

  /// The highest key that at least `k` scores reach. Mostly the threads' greatest scores decide a
  /// bit, with no pass over the row.
  TROUPE_SHARED std::uint32_t floor_of_top(int k) const {
    const int unused_bits = !is_half<T> || is_seen != nullptr ? 0
                            : std::is_same_v<T, Half>         ? 13
                                                              : 16;
    std::uint32_t floor = 0;
    for (std::uint32_t bit = 0x8000'0000; bit >> unused_bits != 0; bit >>= 1) {
      float count = team.sum(own_key >= (floor | bit) ? 1.0F : 0.0F);
      if (count > 0 && count < static_cast<float>(k)) {
        count = sum_from(floor | bit, [](float /*score*/) { return 1.0F; });
        if (count == static_cast<float>(k)) return floor | bit;
      }
      if (count >= static_cast<float>(k)) floor |= bit;
    }
    return floor;
  }

  /// Among the scores from `floor` up.
  TROUPE_SHARED int noisy_winner(const Generator& generator, float temperature, float peak,
                                 std::uint32_t floor) const {
    // The noise spans less than this, so lower scores cannot beat the peak.
    constexpr float reach = 20;
    floor = greater_of(floor, key_of(peak - (reach * temperature)));
    Best own{least<float>(), columns};
    const auto compete = [&](int first, const Scores& scores) {
      bool has_any = false;
      TROUPE_UNROLL
      for (const float x : scores.at) has_any |= key_of(x) >= floor;
      if (!has_any) return;
      const Scores draws = uniform_draws<float, n>(generator, first / n);
      TROUPE_UNROLL
      for (int i = 0; i < n; ++i) {
        const float noisy = ((scores.at[i] - peak) / temperature) - std::log(surprise(draws.at[i]));
        if (key_of(scores.at[i]) >= floor && noisy > own.value) own = {noisy, first + i};
      }
    };
    if (own_key >= floor) each_pack(compete);
    return best_of_team(own).id;
  }

  TROUPE_SHARED int draw(const op::ChooseTokens::Settings& how, float peak) const {
    const Generator generator{(std::uint64_t{how.seed_high} << 32) | how.seed_low,
                              how.chosen_before};
    std::uint32_t floor = how.top_k > 0 && how.top_k < columns ? floor_of_top(how.top_k) : 0;
    const auto mass_from = [&](std::uint32_t key) {
      return sum_from(key, [&](float x) { return exponential((x - peak) / how.temperature); });
    };
    const float kept = how.top_p < 1 ? how.top_p * mass_from(floor) : 0;
    while (true) {
      const int winner = noisy_winner(generator, how.temperature, peak, floor);
      floor = key_of(score(winner)) + 1;
      if (how.top_p >= 1 || score(winner) == peak || mass_from(floor) < kept) return winner;
    }
  }

  const Team& team;
  const T* logits;
  int columns;
  /// Null with no penalty.
  const bool* is_seen = nullptr;
  float penalty = 1;
  /// That of this thread's greatest score.
  std::uint32_t own_key = 0;
};

template <class T>
struct ChooseToken {
  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const op::ChooseTokens::Choice choice =
        settings[row].length != 0 ? choose(team, row) : op::ChooseTokens::Choice{};
    if (team.lane == 0) choices[row] = choice;
  }

  template <class Team>
  TROUPE_SHARED op::ChooseTokens::Choice choose(const Team& team, Index row) const {
    const op::ChooseTokens::Settings how = settings[row];
    ScoredRow<T, Team> plain{team, logits[row], static_cast<int>(logits.columns)};
    ScoredRow<T, Team> scored = plain;
    if (how.repetition_penalty != 1) {
      bool* own = is_seen + (row * logits.columns);
      for (Index id = team.lane; id < logits.columns; id += team.size) own[id] = false;
      team.synchronize();
      for (Index position = team.lane; position < how.length; position += team.size)
        own[ids[cache_row(pages + how.first_page, position)]] = true;
      team.synchronize();
      scored.is_seen = own;
      scored.penalty = how.repetition_penalty;
    }
    const auto greatest = scored.find_greatest();
    if (!std::isfinite(greatest.value)) return {};
    const int id = how.temperature == 0 ? greatest.id : scored.draw(how, greatest.value);
    if (how.wants_log_probability == 0) return {id, 0, 1};
    const float peak = plain.find_greatest().value;
    const float total = plain.sum_from(0, [&](float x) { return exponential(x - peak); });
    return {id, plain.score(id) - peak - std::log(total), 1};
  }

  op::ChooseTokens::Choice* choices;
  Rows<T> logits;
  const op::ChooseTokens::Settings* settings;
  const std::int32_t *ids, *pages;
  /// In scratch space, for each logit.
  bool* is_seen;
};

template <class Machine>
void run(Machine& machine, const op::ChooseTokens& choose, Views views, Flag* /*flag*/) {
  const auto own = named(choose, views);
  auto* is_seen = reinterpret_cast<bool*>(machine.scratch(own.logits.layout.count()));
  with_floating(own.logits.type, [&]<class T>(T) {
    machine.rows(
        own.logits.size(0), own.logits.size(1),
        ChooseToken<T>{own.choices.template as<op::ChooseTokens::Choice>(), Rows<T>(own.logits),
                       own.settings.template as<op::ChooseTokens::Settings>(),
                       own.ids.template as<std::int32_t>(), own.pages.template as<std::int32_t>(),
                       is_seen});
  });
}

}  // namespace troupe::detail::kernels
