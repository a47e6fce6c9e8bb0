// cuDNN's attention, called directly, with a backward pass that repeats exactly.
#pragma once

#include <functional>

#include <troupe/troupe.hpp>

namespace bench {

/// Contiguous heads, in the order q, k, v, y, the error, and the three gradients.
struct RawAttentionProblem {
  std::array<void*, 8> heads;
  troupe::DType type;
  std::int64_t batch, query_tokens, key_tokens, query_heads, key_heads, size;
  bool causal;
  /// Empty unless the batch is packed. The tokens are then the most that one sequence has.
  std::vector<int> starts;
};

/// Each enqueues on a stream.
struct RawAttention {
  std::function<void(void* stream)> forward, backward;
};

/// Its functions are empty in a build without cuDNN.
RawAttention plan_raw_attention(const RawAttentionProblem& problem);

}  // namespace bench
