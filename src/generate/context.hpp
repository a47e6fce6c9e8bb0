// What stands behind a `TokenContext`, and how a server calls a model with one.
#pragma once

#include <troupe/generation.hpp>

#include "api/ops/generation.hpp"

namespace troupe::detail {

class ContextState {
 public:
  virtual ~ContextState() = default;

  virtual Tensor positions() const = 0;
  virtual Tensor attend(std::int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                        const AttendOptions& options) = 0;
  virtual Tensor needed(const Tensor& x) = 0;
};

/// Packed tokens, as vectors.
struct PackedCall {
  Tensor tokens, positions;
  /// The places of those whose logits are needed. If it is undefined, all are.
  Tensor needed;
  /// As `AttendToShare`, for one of the model's layers.
  std::function<Tensor(std::int64_t layer, std::size_t member, const Tensor& q, const Tensor& k,
                       const Tensor& v, const AttendOptions& options)>
      attend;
};

/// Checks what the model does with its context. Returns [needed, vocabulary], which is not split.
Tensor call_packed(const GenerationServer::Model& model, const Weights& weights, PackedCall call);

}  // namespace troupe::detail
