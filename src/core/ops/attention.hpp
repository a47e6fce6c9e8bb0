// Attention, and the rotary embedding of its queries and keys.
#pragma once

#include "core/ops/operands.hpp"

namespace troupe::detail::op {

/// What an attention does to its scores and weights, beyond the usual.
struct ScoreChanges {
  /// For these, 0 stands for none.
  double soft_cap = 0, dropout = 0;
  std::int32_t window = 0;
  bool has_bias = false, has_mask = false;

  bool any() const { return soft_cap != 0 || dropout != 0 || window != 0 || has_bias || has_mask; }

  /// The bias and the mask are [batch, heads, queries, keys], with any strides. The bias has the
  /// type of q, or the wide one. The seeds of dropout are [batch, heads], with 64 bits each.
  template <class T>
  struct Operands {
    T *bias, *mask, *seeds;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(has_bias), next(has_mask), next(dropout != 0)};
  }
};

/// Which keys each query of an attention sees. Its own operands are vectors of integers: the
/// lengths that it has, or else the starts.
struct AttentionMask {
  bool causal = false;
  bool has_key_lengths = false;
  bool has_query_lengths = false;
  bool has_starts = false;
  ScoreChanges changes{};

  template <class T>
  struct Operands {
    T *key_lengths, *query_lengths, *starts;
    ScoreChanges::Operands<T> changes;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(has_key_lengths), next(has_query_lengths), next(has_starts), changes.name(next)};
  }
};

/// The log sums are contiguous [batch, heads, tokens], in the wide type. The others are [batch,
/// tokens, heads, size], with adjacent elements in each head. None is empty. With starts, there is
/// one batch.
struct Attention {
  double scale = 1;
  AttentionMask mask{};
  /// cuDNN may plan for a length that is no multiple of 128.
  bool plans_any_length = false;

  static Outputs outputs() { return {.count = 2}; }

  template <class T>
  struct Operands {
    T &y, &log_sums, &q, &k, &v;
    AttentionMask::Operands<T> mask;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(), next(), next(), next(), next(), mask.name(next)};
  }
};

/// The operands have the forms that `Attention` has.
struct AttentionGrad {
  double scale = 1;
  AttentionMask mask{};
  /// cuDNN may plan for a length that is no multiple of 128.
  bool plans_any_length = false;
  /// Then it also gives the bias's gradient, in the wide type. That has a size of 1 along the axes
  /// that it is summed over.
  bool of_bias = false;

  Outputs outputs() const { return {.count = of_bias ? 4 : 3}; }

  template <class T>
  struct Operands {
    T &of_q, &of_k, &of_v, *of_bias, &output_gradient;
    Attention::Operands<T> forward;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(), next(), next(), next(of_bias), next(), Attention{scale, mask}.name(next)};
  }
};

/// out and in are as `Attention` has q, and may be the same view. The positions are [batch,
/// tokens], and the frequencies [size / 2].
struct Rotary {
  double base = 0;
  bool interleaved = false;
  bool backwards = false;

  static Outputs outputs() { return {.count = 1}; }

  template <class T>
  struct Operands {
    T &out, &in, &positions, *frequencies;
  };
  template <class T>
  static Operands<T> name(Cursor<T> next) {
    return {next(), next(), next(), next(next.is_left())};
  }
};

}  // namespace troupe::detail::op
