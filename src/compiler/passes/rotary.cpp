// The angles of a rotary embedding are costly, and the same for every head and every layer. With
// them in a table, the rest is element-wise, and joins the region of the norm or the copy beside
// it.
#include "compiler/passes/rotary.hpp"

#include "compiler/graph/op_words.hpp"
#include "compiler/passes/passes.hpp"
#include "kernels/formulas.hpp"
#include "kernels/map_plan.hpp"

namespace troupe::detail {
namespace {

constexpr Index least_tabulated = Index{1} << 18;

NodeOperand half_of(NodeOperand heads, int which) {
  heads.layout.shape[3] /= 2;
  heads.layout.offset += which * heads.layout.shape[3];
  return heads;
}

NodeOperand stretched(NodeOperand slot, const Shape& shape) {
  slot.layout = slot.layout.broadcast(shape).value_or(Layout{});
  return to_read(slot);
}

template <class Formula>
op::Map map_of() {
  return {.formula = kernels::Formulas::id<Formula>()};
}

/// Puts nodes before one, as parts of its work.
struct NodesBefore {
  NodeOperand make(const Shape& shape) const {
    return graph.recording().make_temporary(at->worker, shape, DType::f32);
  }
  void add(const Op& op, std::vector<NodeOperand> operands) const {
    for (NodeOperand& slot : std::span(operands).subspan(1)) slot.access = Access::read;
    graph.insert(at, {.name = at->name,
                      .worker = at->worker,
                      .stream = at->stream,
                      .op = op,
                      .operands = std::move(operands)});
  }

  Graph& graph;
  NodeRef at;
};

NodeOperand distinct_positions(const Node& rotary) {
  NodeOperand positions = named(op::Rotary{}, rotary.operands).positions;
  for (const int axis : {0, 1}) {
    if (positions.layout.strides[axis] == 0) positions.layout.shape[axis] = 1;
  }
  return positions;
}

// If it returns true, the nodes that it has put before this one do its work.
bool try_spell_out(Graph& graph, RotaryTables& tables, NodeRef node) {
  const auto* rotary = node->as<op::Rotary>();
  if (rotary == nullptr || rotary->interleaved) return false;
  const auto own = named(*rotary, node->operands);
  const Shape shape = own.in.layout.shape;
  if (!kernels::computes_in_float(own.in.type) || shape.count() < least_tabulated ||
      shape[3] % 16 != 0 || distinct_positions(*node).layout.count() * shape[3] * 4 > shape.count())
    return false;

  const NodesBefore nodes{graph, node};
  const NodeOperand table = tables.table_for(node), x = nodes.make(shape), y = nodes.make(shape);
  const Shape half = half_of(x, 0).layout.shape;
  const NodeOperand cosine = stretched(half_of(table, 0), half),
                    sine = stretched(half_of(table, 1), half), product = nodes.make(half);
  // The half that the sine is taken from, and the one that it is added to.
  const int less = rotary->backwards ? 1 : 0, more = 1 - less;
  using namespace kernels::formula;
  nodes.add(op::Copy{}, {x, own.in});
  nodes.add(map_of<Mul>(), {product, half_of(x, less), cosine});
  nodes.add(map_of<Descend>(), {half_of(y, less), half_of(x, more), sine, product});
  nodes.add(map_of<Axpby>(), {half_of(y, more), half_of(x, more), cosine, half_of(x, less), sine});
  nodes.add(op::Copy{}, {own.out, y});
  return true;
}

}  // namespace

// Turning the pair (1, 0) gives an angle's cosine and sine.
NodeOperand RotaryTables::table_for(NodeRef node) {
  const auto rotary = std::get<op::Rotary>(node->op);
  const auto own = named(rotary, node->operands);
  const Index size = own.in.layout.shape[3];
  std::vector inputs{distinct_positions(*node)};
  if (own.frequencies != nullptr) inputs.push_back(*own.frequencies);
  Words words;
  words.add_all(rotary.base, size);
  for (const NodeOperand& slot : inputs) {
    words.add_all(slot.buffer.id, slot.layout.offset);
    words.add_form(slot.layout);
  }
  if (const auto known = tables_.find(words.digest()); known != tables_.end()) {
    const auto maker = graph_.uses_of(known->second.buffer.id).begin()->node;
    if (maker->order < node->order && std::ranges::all_of(
                                          std::span(maker->operands).subspan(2),
                                          [&](const NodeOperand& slot) {
                                            return graph_.is_unchanged(operand_of(maker, slot),
                                                                       node);
                                          }))
      return known->second;
  }

  const NodesBefore nodes{graph_, node};
  const NodeOperand unit = nodes.make({1, 1, 1, size});
  for (const int half : {0, 1}) {
    op::Map fill = map_of<kernels::formula::Identity>();
    fill.constant_mask = 1;
    fill.constants[0].real = 1 - half;
    nodes.add(fill, {half_of(unit, half)});
  }
  const NodeOperand table =
      nodes.make({inputs[0].layout.shape[0], inputs[0].layout.shape[1], 1, size});
  inputs.insert(inputs.begin(), {table, stretched(unit, table.layout.shape)});
  nodes.add(op::Rotary{rotary.base}, std::move(inputs));
  return tables_[words.digest()] = table;
}

void tabulate_rotary(Graph& graph, const CompileOptions& /*options*/) {
  RotaryTables tables(graph);
  for (auto node = graph.begin(); node != graph.end();)
    node = try_spell_out(graph, tables, node) ? graph.erase(node) : std::next(node);
}

}  // namespace troupe::detail
