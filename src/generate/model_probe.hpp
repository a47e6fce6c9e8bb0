// Trying a model out before there is a cache for it.
#pragma once

#include <map>

#include <troupe/generation.hpp>

namespace troupe::detail {

/// One replica's copy of a model.
struct PlacedModel {
  /// Where its tokens go.
  Group group;
  Weights weights;
  const GenerationServer::Model& forward;
};

struct ModelOutline {
  struct Keys {
    bool operator==(const Keys&) const = default;

    std::int64_t query_heads, heads, size;
    DType type;
  };

  /// By layer and member, for the members that have heads.
  std::map<std::pair<std::int64_t, std::size_t>, Keys> keys;
  std::int64_t vocabulary = 0;
};

/// Calls the model with an `attend` that keeps each token to itself, and fills in the outline's
/// keys.
Tensor logits_of_rows(const PlacedModel& model, const Tensor& tokens, const Tensor& positions,
                      ModelOutline& outline);
/// It blocks, and throws if the model fails at the last position.
ModelOutline outline_of(const PlacedModel& model, std::int64_t max_length, const std::string& name);
/// Throws if anything but `attend` mixes the tokens, or for what else a `Server` refuses.
void require_separate_tokens(const PlacedModel& model, const std::string& name);

}  // namespace troupe::detail
