// Tables of a rotary embedding's angles, which all heads and layers share.
#pragma once

#include <map>

#include "compiler/graph/graph.hpp"
#include "core/digest.hpp"

namespace troupe::detail {

class RotaryTables {
 public:
  explicit RotaryTables(Graph& graph) : graph_(graph) {}

  /// For the node of an `op::Rotary`: f32 [batch, tokens, 1, size], with the cosines and then the
  /// sines. An axis along which the positions repeat has size 1. If there is no such table yet, the
  /// nodes that make it go before this one.
  NodeOperand table_for(NodeRef node);

 private:
  Graph& graph_;
  std::map<Digest, NodeOperand> tables_;
};

}  // namespace troupe::detail
