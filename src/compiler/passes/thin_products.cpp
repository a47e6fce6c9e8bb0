// Unlike larger products, these need not have their weights side by side.
#include "compiler/passes/thin_products.hpp"

#include <bit>

namespace troupe::detail {
namespace {

// The kernel's warps share out each sum, and its blocks the columns. So very short sums or very few
// columns suit it only where the matrix is small anyway.
// The host's back end does as Hopper does, and so tests that.
bool suits_thin_kernel(const NodeOperand& a, const NodeOperand& b, const CompileOptions& options) {
  const Index rows = a.layout.shape[1], length = b.layout.shape[1], columns = b.layout.shape[2];
  const bool has_tiles = (options.has_hopper_kernels || !options.is_on_gpu) && b.type == a.type &&
                         rows <= op::ThinProducts::most_rows_on_hopper && length >= 512;
  return a.layout.shape[0] == 1 && (op::ThinProducts::keeps_whole(rows, length) || has_tiles) &&
         is_half_type(a.type) && a.layout.strides[2] == 1 && b.layout.strides[1] == 1 &&
         length % 8 == 0 && (length >= 512 || columns <= 4096) &&
         (columns >= length / 8 || length <= 4096);
}

std::optional<NodeRef> try_replacing(Graph& graph, const std::vector<NodeRef>& members,
                                     const ThinNode& thin) {
  Node node = thin.node();
  return has_separate_outputs(node) ? graph.replace(members, std::move(node)) : std::nullopt;
}

OperandRef shared_input(NodeRef node, const ThinNode& thin) { return {node, thin.outs.size()}; }

std::optional<NodeRef> try_next_sibling(Graph& graph, NodeRef node, ThinNode thin,
                                        const CompileOptions& options) {
  const std::set<OperandRef>& uses = graph.uses_of(thin.a.buffer.id);
  auto use = uses.upper_bound({node, SIZE_MAX});
  for (std::size_t seen = 0; use != uses.end() && seen < Graph::reach; ++use, ++seen) {
    const std::optional<ThinNode> other = ThinNode::of(*use->node, options);
    if (other && thin.try_join(*other)) return try_replacing(graph, {node, use->node}, thin);
  }
  return std::nullopt;
}

// In f16, x times the gain could overflow, or lose its small values.
std::optional<NodeRef> try_norm(Graph& graph, NodeRef node, ThinNode thin,
                                const CompileOptions& /*options*/) {
  const std::optional<OperandRef> value = graph.producer(shared_input(node, thin));
  if (!value) return std::nullopt;
  const OperandRef made = *value;
  const auto* norm = made.node->as<op::Norm>();
  if (norm == nullptr || norm->centres || !norm->has_gain || norm->has_bias || thin.op.normalises)
    return std::nullopt;
  const auto own = named(*norm, made.node->operands);
  const Readers readers = graph.readers(made);
  const std::optional<Layout> rows = own.in.layout.reshaped(thin.a.layout.shape);
  if (readers.escapes || readers.all.size() != 1 || !rows || !same_elements(own.out, thin.a) ||
      own.in.layout.shape[1] != thin.a.layout.shape[2] || own.in.type != DType::bf16 ||
      own.gain->type != DType::bf16)
    return std::nullopt;
  thin.a = own.in;
  thin.a.layout = *rows;
  thin.last.insert(thin.last.begin(), *own.gain);
  thin.op.normalises = true;
  thin.op.epsilon = norm->epsilon;
  return try_replacing(graph, {made.node, node}, thin);
}

}  // namespace

std::optional<ThinNode> ThinNode::of(const Node& node, const CompileOptions& options) {
  const auto* product = node.as<op::Matmul>();
  const auto* thin = node.as<op::ThinProducts>();
  if (product != nullptr) {
    const auto own = named(*product, node.operands);
    if (product->alpha == 0 || product->beta != 0 || own.out.type != own.a.type ||
        !suits_thin_kernel(own.a, own.b, options))
      return std::nullopt;
  } else if (thin == nullptr) {
    return std::nullopt;
  }
  ThinNode result{node};
  result.op = product == nullptr ? *thin
                                 : op::ThinProducts{.biases = node.operands.size() > 3 ? 1U : 0U,
                                                    .epilogue = product->epilogue,
                                                    .alpha = product->alpha};
  const auto a = node.operands.begin() + result.op.outputs().count,
             last = a + 1 + result.op.count + std::popcount(result.op.biases);
  result.outs.assign(node.operands.begin(), a);
  result.a = *a;
  result.bs.assign(a + 1, last);
  result.last.assign(last, node.operands.end());
  return result;
}

bool ThinNode::try_join(const ThinNode& other) {
  const auto is_plain = [](const ThinNode& each) {
    return each.op.ending == Ending::apart && !each.op.normalises;
  };
  if (!is_plain(*this) || !is_plain(other) || op.epilogue != other.op.epilogue ||
      op.alpha != other.op.alpha || bs[0].type != other.bs[0].type ||
      op.count + other.op.count > op::ThinProducts::most || a.buffer.id != other.a.buffer.id ||
      !a.layout.same_places(other.a.layout))
    return false;
  op.biases |= other.op.biases << op.count;
  op.count += other.op.count;
  outs.insert(outs.end(), other.outs.begin(), other.outs.end());
  bs.insert(bs.end(), other.bs.begin(), other.bs.end());
  return true;
}

Node ThinNode::node() const {
  Node result = original;
  result.op = op;
  result.operands = outs;
  result.operands.push_back(a);
  for (const auto* more : {&bs, &last})
    result.operands.insert(result.operands.end(), more->begin(), more->end());
  return result;
}

void merge_thin_products(Graph& graph, const CompileOptions& options) {
  for (const auto attempt : {try_next_sibling, try_norm}) {
    for (auto node = graph.begin(); node != graph.end();) {
      const std::optional<ThinNode> thin = ThinNode::of(*node, options);
      const std::optional<NodeRef> merged =
          thin ? attempt(graph, node, *thin, options) : std::nullopt;
      node = merged ? *merged : std::next(node);
    }
  }
  for (auto node = graph.begin(); node != graph.end(); ++node) {
    std::optional<ThinNode> thin = ThinNode::of(*node, options);
    if (!thin) continue;
    // With nothing merged, cuBLASLt is as fast for short sums, and for more rows.
    const Index rows = thin->a.layout.shape[1], length = thin->a.layout.shape[2];
    if (node->as<op::Matmul>() != nullptr &&
        (length < 512 || !op::ThinProducts::keeps_whole(rows, length)))
      continue;
    thin->op.has_constant_weights =
        std::ranges::all_of(thin->bs, [&](const NodeOperand& b) { return graph.is_constant(b); });
    node->op = thin->op;
  }
}

}  // namespace troupe::detail
