// One worker's nodes as a graph of values.
//
// A *value* is what one operand of a node writes. Ops may write in place and through views, so a
// storage may hold many values, side by side and one after another. The graph keeps each storage's
// uses in order, and answers from those. It looks at a bounded number of them, and beyond that
// gives the answer that allows no rewrite.
#pragma once

#include <list>
#include <set>

#include "compiler/graph/overlap.hpp"

namespace troupe::detail {

struct Vertex : Node {
  /// It rises along the graph.
  std::uint64_t order = 0;
};
using NodeRef = std::list<Vertex>::iterator;

/// One operand of one node.
struct OperandRef {
  const NodeOperand& operator*() const { return node->operands[index]; }
  const NodeOperand* operator->() const { return &**this; }
  bool operator==(const OperandRef&) const = default;
  bool operator<(const OperandRef& other) const {
    return std::pair(node->order, index) < std::pair(other.node->order, other.index);
  }

  NodeRef node{};
  std::size_t index = 0;
};
/// `slot` is one of the node's own.
inline OperandRef operand_of(NodeRef node, const NodeOperand& slot) {
  return {node, static_cast<std::size_t>(&slot - node->operands.data())};
}

struct Readers {
  /// In order.
  std::vector<OperandRef> all;
  /// The value may be seen by others too, as after the run.
  bool escapes = false;
};

class Graph {
 public:
  /// Passes move a node past at most this many others.
  static constexpr std::size_t reach = 48;

  Graph(std::vector<Node> nodes, Recording& recording);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() = default;

  NodeRef begin() { return nodes_.begin(); }
  NodeRef end() { return nodes_.end(); }
  std::vector<Node> nodes() const { return {nodes_.begin(), nodes_.end()}; }
  Recording& recording() const { return recording_; }

  /// The value that holds all that the operand reads, if one does.
  std::optional<OperandRef> producer(OperandRef read) const;
  Readers readers(OperandRef value) const;
  /// Nothing writes what the operand reads, from its node up to but not including `end`.
  bool is_unchanged(OperandRef read, NodeRef end) const;
  /// No node writes its storage, and it is the same one in every run.
  bool is_constant(const Operand& operand) const {
    return storages_.at(operand.buffer.id).writes.empty() &&
           !recording_.parameters.contains(operand.buffer.id);
  }
  /// The value is all of a temporary, which holds no other.
  bool has_own_storage(OperandRef value) const;
  /// In order.
  const std::set<OperandRef>& uses_of(BufferId id) const { return storages_.at(id).uses; }
  /// About how many nodes lie from one to the other.
  static std::size_t distance(NodeRef first, NodeRef last);

  /// Starts again with these.
  void assign(std::vector<Node> nodes);
  NodeRef insert(NodeRef before, Node node);
  /// Returns the node after it.
  NodeRef erase(NodeRef node);
  /// The operand keeps its `Access`.
  void set_operand(OperandRef operand, NodeOperand slot);
  /// Whether `replace` would succeed.
  static bool can_gather(std::vector<NodeRef> members) { return find_delayed(members).has_value(); }
  /// Puts `merged` in the place of `members`, after moving the nodes between them out of the way.
  /// Changes nothing if one of those must stay between them.
  std::optional<NodeRef> replace(std::vector<NodeRef> members, Node merged);

 private:
  struct Uses {
    std::set<OperandRef> uses, writes;
  };

  /// Sorts the members, and returns the nodes between them that have to follow them.
  static std::optional<std::vector<NodeRef>> find_delayed(std::vector<NodeRef>& members);
  void index(OperandRef operand);
  void forget(OperandRef operand);
  void renumber();

  std::list<Vertex> nodes_;
  Recording& recording_;
  std::unordered_map<BufferId, Uses> storages_;
};

}  // namespace troupe::detail
