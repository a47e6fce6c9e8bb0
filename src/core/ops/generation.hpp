// The ops of a step of generation. They trust their indices, which the host has worked out: a check
// on the device would fail the whole cache, and with it every request.
#pragma once

#include "core/ops/operands.hpp"

namespace troupe::detail::op {

/// A cache has a row for each token, in pages of this many.
inline constexpr int page_tokens = 16;

/// Where each of a step's tokens lies in a cache. All are contiguous vectors of i32. `pages` lists
/// each sequence's pages in turn. A token's *first page* is where its sequence begins in that list.
/// Its row is -1 for padding.
template <class T>
struct PagedTokens {
  T &rows, &positions, &first_pages, &pages;
};

/// Works out each token's id, and copies it to its row of the cache too. One that is given as -1 -
/// n is the id of choice n of a `ChooseTokens`. All are contiguous i32.
struct StoreTokens {
  static Outputs outputs() { return {.count = 2, .read = true, .fresh = 1}; }

  template <class T>
  struct Operands {
    T &ids, &cache, &given, &choices, &rows;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next(), next(), next(), next()};
  }
};

/// A share of the work of attending: some of one sequence's tokens, and a range of its keys.
struct alignas(16) KeySpan {
  static constexpr int most_tokens = 128, most_parts = 64;

  /// The first of them in the step, and their number. A span that has none ends its list.
  std::int32_t token = 0, tokens = 0;
  std::int32_t first_page = 0, position = 0;
  std::int32_t begin = 0, end = 0;
  /// The parts of one token's keys follow each other.
  std::int32_t part = 0, parts = 0;
};

/// Stores each token's key and value, and then lets it attend to its sequence up to itself. y, q, k
/// and v are as in `Attention`, with one batch. The cache is contiguous [pages, key heads, keys and
/// values, tokens of a page, size].
///
/// Two lists of `KeySpan` cover all that is attended, as rows of i32. One is for *lone* tokens,
/// each its sequence's only one in the step. The other is for *runs* of tokens, and may be left
/// out. A sequence may share rows that a run stores in the same step, but none of a lone token's.
///
/// `arrivals` has an i32 for each head of each span that can be a part, in either list. They are
/// zeros before and after the op. A GPU reads the lists, the tokens' places and the cache's older
/// rows while earlier kernels still run, so no other op of the program writes those.
struct PagedAttention {
  /// What a recorded program has merged of the ops on q and k: an RMS norm of each head, with a
  /// gain, and then a `Rotary`. That takes a contiguous f32 table, which has each token's cosines
  /// and then its sines.
  struct Preparation {
    bool normalises = false;
    double epsilon = 0;
    bool turns = false, interleaved = false;
  };

  double scale = 1;
  bool has_runs = true;
  /// Only the first so many spans of runs can be parts.
  int split_runs = 0;
  /// There are at most so many.
  int lone_tokens = 1;
  /// A token sees only so many keys. 0 stands for all.
  int window = 0;
  Preparation preparation{};

  static Outputs outputs() { return {.count = 3, .read = true, .fresh = 1}; }

  template <class T>
  struct Operands {
    T &y, &cache, &arrivals, &q, &k, &v;
    PagedTokens<T> tokens;
    T &lone_spans, *run_spans;
    T *angles, *q_gain, *k_gain;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(),
            next(),
            next(),
            next(),
            next(),
            next(),
            {next(), next(), next(), next()},
            next(),
            next(has_runs),
            next(preparation.turns),
            next(preparation.normalises),
            next(preparation.normalises)};
  }
};

/// Chooses a token from each row of logits. The settings and the choices are contiguous i32, with
/// one of these structs in each row. `ids` is a cache of the tokens themselves.
struct ChooseTokens {
  struct Settings {
    /// The sequence so far. A row that has no length is padding.
    std::int32_t first_page = 0, length = 0;
    float temperature = 0, top_p = 1, repetition_penalty = 1;
    /// 0 keeps all.
    std::int32_t top_k = 0;
    /// The draws depend only on the seed, and on how many tokens have been chosen before.
    std::uint32_t seed_low = 0, seed_high = 0, chosen_before = 0;
    std::int32_t wants_log_probability = 0;
  };
  struct Choice {
    std::int32_t id = 0;
    float log_probability = 0;
    /// 0 if a logit is NaN, or the greatest is not finite.
    std::int32_t is_valid = 0;
  };

  static Outputs outputs() { return {.count = 1}; }

  template <class T>
  struct Operands {
    T &choices, &logits, &settings, &ids, &pages;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next(), next(), next(), next()};
  }
};

}  // namespace troupe::detail::op
