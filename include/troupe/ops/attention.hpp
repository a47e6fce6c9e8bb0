// Attention, and rotary position embeddings, in the floating types.
//
// Their tensors are [batch, tokens, heads, size]. They may have any strides, so the parts of one
// projection need no copies.
#pragma once

#include <cstdint>
#include <optional>

#include <troupe/core/generator.hpp>
#include <troupe/tensor.hpp>

namespace troupe {

/// Lengths and starts are vectors of integers. A bad one fails the op's results, with
/// `ErrorCode::bad_index`. What they leave out is padding: it reaches no result, and its own
/// results are zeros.
struct AttentionOptions {
  /// A query sees no later key. The last query is aligned with the last key, so keys may begin with
  /// a cache.
  bool causal = false;
  /// Multiplies the scores. By default, 1 / sqrt(size).
  std::optional<double> scale{};
  /// For each of the batch, how many of its first keys count, and how many of its first queries.
  /// For a causal mask, those end with the last key and the last query. If such a mask has as many
  /// queries as keys, one of the two holds for both.
  Tensor key_lengths{};
  Tensor query_lengths{};
  /// For sequences that are packed end to end, as [tokens, heads, size]: each one's first token,
  /// from 0 on, and then the last one's end. Each attends only to itself.
  Tensor starts{};
  /// With `causal`, a query sees only so many keys, its own included.
  std::optional<std::int64_t> window{};
  /// A scaled score s becomes cap tanh(s / cap).
  std::optional<double> soft_cap{};
  /// These two broadcast to [batch, heads, queries, keys]. The bias has any floating type, and is
  /// added to the scores last. A query sees a key only where the mask is true, and the bias is not
  /// minus infinity.
  Tensor bias{};
  Tensor mask{};
  /// Zeroes each weight with this probability, and divides the rest by 1 minus it. See `random_`
  /// for the generator.
  double dropout = 0;
  Generator* generator = nullptr;
};

/// softmax(scale q kᵀ) v for each head, in memory that is linear in the tokens. `k` and `v` have
/// one shape. With fewer heads than `q`, each serves a group of adjacent ones. A query that sees no
/// key gives zeros.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options = {}, const Into& out = {});

struct Attended {
  Tensor y;
  /// The logarithm of each softmax's denominator: [batch, heads, tokens], or if packed, [heads,
  /// tokens]. f32 for the half types.
  Tensor log_sums;
};

/// `attention`, with what its gradient needs.
Attended attention_with_log_sums(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options = {}, const Into& y = {},
                                 const Into& log_sums = {});

struct AttentionGrad {
  Tensor q, k, v;
};

/// From the *output gradient*, which is the loss's gradient with respect to y, and the forward
/// pass's arguments and results. The outputs may be the parts of one projection's gradient. For
/// dropout, or the gradient of a bias, use `value_and_grad`.
AttentionGrad attention_grad(const Tensor& output_gradient, const Tensor& q, const Tensor& k,
                             const Tensor& v, const Attended& forward,
                             const AttentionOptions& options = {}, const Into& q_out = {},
                             const Into& k_out = {}, const Into& v_out = {});

struct RotaryOptions {
  /// Pair i has the frequency base^(-2 i / size).
  double base = 10'000;
  /// Pairs are neighbours. Otherwise they are half a head apart, as in Hugging Face's Llama.
  bool interleaved = false;
  /// A floating vector with one for each pair, in place of those from `base`.
  Tensor frequencies{};
};

/// Turns each pair of a head's elements by its token's position times its frequency. `x` is [...,
/// heads, size], and `positions`, of any type of number, broadcast to its other axes. To turn a
/// part of each head, pass a `slice`, also as `out`.
Tensor rotary(const Tensor& x, const Tensor& positions, const RotaryOptions& options = {},
              const Into& out = {});
Tensor rotary_grad(const Tensor& output_gradient, const Tensor& positions,
                   const RotaryOptions& options = {}, const Into& out = {});

}  // namespace troupe
