// What an attention's window, soft cap, bias, mask and dropout do to one score.
#pragma once

#include "kernels/portable/sequences.hpp"

namespace troupe::detail::kernels {

/// Queries and keys are numbered as in their tensors.
struct ScorePlace {
  Index batch, head, query, key;
};

/// A tensor with an element for each score.
struct ByScore {
  ByScore() = default;
  explicit ByScore(const View* view) {
    if (view == nullptr) return;
    data = view->data;
    std::copy_n(view->layout.strides.begin(), view->layout.rank(), strides.begin());
  }

  template <class T>
  TROUPE_SHARED T& at(const ScorePlace& place) const {
    return reinterpret_cast<T*>(data)[(place.batch * strides[0]) + (place.head * strides[1]) +
                                      (place.query * strides[2]) + (place.key * strides[3])];
  }

  std::byte* data = nullptr;
  std::array<Index, 4> strides{};
};

template <class T>
struct ScoreRule {
  using W = Wide<T>;

  /// It changes nothing.
  ScoreRule() = default;
  ScoreRule(const op::ScoreChanges& changes, const op::ScoreChanges::Operands<const View>& views)
      : bias(views.bias),
        mask(views.mask),
        seeds(views.seeds),
        has_wide_bias(views.bias != nullptr && size_of(views.bias->type) > sizeof(T)),
        window(changes.window != 0 ? changes.window : no_window),
        cap(static_cast<W>(changes.soft_cap)),
        dropped_below(static_cast<std::uint64_t>(changes.dropout * 0x1p53)),
        kept_scale(static_cast<W>(changes.dropout < 1 ? 1 / (1 - changes.dropout) : 0)) {}

  // These two count from the sequence's start.
  TROUPE_SHARED int first_key_for(const Sequence& sequence, int query) const {
    return greater_of(query + 1 + sequence.keys - sequence.queries - window, 0);
  }
  /// It is seen only by the queries below this.
  TROUPE_SHARED int queries_that_see(const Sequence& sequence, int key) const {
    return greater_of(lesser_of(key - sequence.keys + window, 0) + sequence.queries, 0);
  }

  /// Minus infinity for a key that the query does not see.
  TROUPE_SHARED W added_to(const ScorePlace& place) const {
    if (mask.data != nullptr && !mask.at<bool>(place)) return least<W>();
    if (bias.data == nullptr) return 0;
    return has_wide_bias ? bias.at<W>(place) : widen(bias.at<T>(place));
  }
  TROUPE_SHARED W capped(W score) const { return cap == 0 ? score : cap * std::tanh(score / cap); }
  /// Of the cap, from its result.
  TROUPE_SHARED W slope_at(W result) const {
    return cap == 0 ? 1 : 1 - (result / cap * (result / cap));
  }

  /// What dropout multiplies the weight by. Each head has a SplitMix64 stream (Steele et al.,
  /// 2014), in which a draw needs no other, whichever way a kernel goes through the scores.
  TROUPE_SHARED W kept(const ScorePlace& place) const {
    if (seeds.data == nullptr) return 1;
    std::uint64_t x =
        seeds.at<std::uint64_t>(place) +
        (static_cast<std::uint64_t>((place.query << 30) + place.key + 1) * 0x9E3779B97F4A7C15ULL);
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return (x ^ (x >> 31)) >> 11 < dropped_below ? 0 : kept_scale;
  }

  static constexpr int no_window = 1 << 30;

  ByScore bias, mask, seeds;
  bool has_wide_bias = false;
  int window = no_window;
  W cap = 0;
  std::uint64_t dropped_below = 0;
  W kept_scale = 1;
};

}  // namespace troupe::detail::kernels
