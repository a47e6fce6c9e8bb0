// Putting together an `op::ThinProducts`, from products and from others of its kind.
#pragma once

#include "compiler/graph/graph.hpp"
#include "compiler/graph/options.hpp"

namespace troupe::detail {

struct ThinNode {
  using Ending = op::ThinProducts::Ending;

  /// Empty unless the node is such an op, or a product that suits one.
  static std::optional<ThinNode> of(const Node& node, const CompileOptions& options);
  /// Takes over the other's products, if both are `apart`, and they fit in one op.
  bool try_join(const ThinNode& other);
  Node node() const;

  /// Its operands and its op are left out.
  Node original;
  op::ThinProducts op{};
  NodeOperand a{};
  /// Each b is followed by its bias, if it has one. `last` are the gain and the tensor to add.
  std::vector<NodeOperand> outs{}, bs{}, last{};
};

/// Makes one op of those that share their input, with the RMS norm before them if nothing else
/// reads that. It also finds out which have constant weights.
void merge_thin_products(Graph& graph, const CompileOptions& options);

}  // namespace troupe::detail
