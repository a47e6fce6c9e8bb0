// Which attentions go to cuDNN, in how many calls, and with how much memory. The compiler plans
// with these rules, and the CUDA back end follows them.
#pragma once

#include <algorithm>
#include <optional>

#include "core/op.hpp"

namespace troupe::detail {

/// What a backward pass may always have.
inline constexpr std::size_t usual_attention_workspace = std::size_t{248} << 20;
/// Planning takes most of a second, and a plan serves one length. So other lengths, of which a
/// program may have any number, go to troupe's own kernels.
inline constexpr Index cudnn_token_multiple = 128;

/// `q` and `k` are shapes as `op::Attention` has them. cuDNN's kernels read the padding, so a NaN
/// there would spoil results. They get no lengths.
inline bool suits_cudnn(const op::AttentionMask& mask, bool plans_any_length, DType type,
                        const Shape& q, const Shape& k) {
  // With fewer scores, cuDNN saves too little to be worth planning.
  constexpr Index least_scores = Index{1} << 22;
  const auto is_planned = [&](Index tokens) {
    return plans_any_length ? tokens >= cudnn_token_multiple : tokens % cudnn_token_multiple == 0;
  };
  return is_half_type(type) && !mask.has_key_lengths && !mask.has_query_lengths &&
         !mask.has_starts && !mask.changes.any() && is_planned(q[1]) && is_planned(k[1]) &&
         (!mask.causal || q[1] <= k[1]) && q[0] * q[2] >= divide_up(least_scores, q[1] * k[1]) &&
         q[3] <= 256;
}

/// Where troupe has its kernels for sm_90, their backward pass is faster than the one of cuDNN's
/// that repeats exactly, and needs no workspace.
inline bool suits_hopper_backward(const Shape& q) { return q[3] > 32 && q[3] <= 128; }

struct CudnnCalls {
  /// How many batches, and heads of keys, go into one call, and how many calls run side by side.
  Index batches, key_heads, branches = 1;
  /// At most what those need together.
  std::size_t workspace = 0;
};

/// For a backward pass. Empty if troupe's own kernels are faster with so little room.
inline std::optional<CudnnCalls> backward_calls(const Shape& q, const Shape& k, std::size_t room,
                                                int sm_count) {
  // A call ends with its SMs half idle, unless others are there to fill them.
  constexpr Index wanted_branches = 3, most_branches = 4;
  const auto padded = [](Index tokens) {
    return divide_up(tokens, cudnn_token_multiple) * cudnn_token_multiple;
  };
  const Index heads = k[2], group = q[2] / heads, keys = padded(k[1]);
  // To repeat exactly, it stores each score's gradient, a sum for each query, and if heads share
  // keys, the keys' gradients for each.
  const Index of_key_head =
      group * ((((2 * keys) + 16) * padded(q[1])) + (group > 1 ? 4 * keys * k[3] : 0));
  const Index fitting = static_cast<Index>(room) / of_key_head;
  CudnnCalls calls{q[0], heads};
  if (fitting < q[0] * heads) {
    // Only divisors, so that one plan serves all calls.
    const auto divisor_of = [](Index whole, Index most) {
      for (most = std::clamp<Index>(most, 1, whole); whole % most != 0;) --most;
      return most;
    };
    calls = {divisor_of(q[0], fitting / wanted_branches / heads),
             divisor_of(heads, fitting / wanted_branches)};
    calls.branches = std::min(most_branches, fitting / (calls.batches * calls.key_heads));
    // A block takes so many keys of one head.
    const Index blocks =
        calls.branches * calls.batches * calls.key_heads * group * (keys / cudnn_token_multiple);
    if (blocks < std::max(sm_count * 3 / 2, 1)) return std::nullopt;
  }
  calls.workspace = calls.branches * calls.batches * calls.key_heads * of_key_head;
  return calls;
}

}  // namespace troupe::detail
