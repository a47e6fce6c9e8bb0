// Dead values, common values and copies.
#include <map>

#include "compiler/graph/op_words.hpp"
#include "compiler/memory/lifetimes.hpp"
#include "compiler/passes/passes.hpp"

namespace troupe::detail {
namespace {

bool is_dead(const Graph& graph, NodeRef node) {
  if (!node->is_plain() || node->index_limit >= 0 || node->is_latch()) return false;
  return std::ranges::none_of(node->operands, [&](const NodeOperand& slot) {
    if (!writes(slot)) return false;
    const Readers readers = graph.readers(operand_of(node, slot));
    return readers.escapes || !readers.all.empty();
  });
}

NodeRef last_use_of(const Graph& graph, const Operand& operand) {
  return graph.uses_of(operand.buffer.id).rbegin()->node;
}

bool can_be_renamed(const Graph& graph, OperandRef value) {
  return graph.has_own_storage(value) &&
         std::ranges::all_of(graph.uses_of(value->buffer.id),
                             [](OperandRef use) { return use.node->is_plain(); });
}

// The other uses of `value`'s storage get the same elements of `source`, which is contiguous.
void redirect(Graph& graph, OperandRef value, const NodeOperand& source) {
  for (const OperandRef use : std::set(graph.uses_of(value->buffer.id))) {
    if (use == value) continue;
    NodeOperand slot = *use;
    slot.buffer = source.buffer;
    slot.layout.offset += source.layout.offset;
    graph.set_operand(use, slot);
  }
}

bool try_skip_copy(Graph& graph, NodeRef node) {
  const auto* copy = node->as<op::Copy>();
  if (copy == nullptr) return false;
  const auto [out, in] = named(*copy, node->operands);
  // Kernels are faster on aligned memory, and a part of a temporary would keep all of it alive.
  if (in.type != out.type || !in.layout.contiguous() || in.range().begin % 256 != 0 ||
      (graph.recording().is_temporary(in) && !is_whole(in)) || !can_be_renamed(graph, {node, 0}) ||
      !graph.is_unchanged(operand_of(node, in), std::next(last_use_of(graph, out))))
    return false;
  redirect(graph, {node, 0}, in);
  return true;
}

// Products that are added up apart, and then copied to a trainer's gradient, can be added up there.
bool try_write_directly(Graph& graph, NodeRef node) {
  constexpr int most_uses_between = 256;
  const auto* copy = node->as<op::Copy>();
  if (copy == nullptr) return false;
  const NodeOperand out = node->operands[0], in = node->operands[1];
  if (in.type != out.type || !out.layout.contiguous() ||
      !graph.recording().lenders.contains(out.buffer.id) || !graph.recording().is_temporary(in) ||
      !is_whole(in) || last_use_of(graph, in) != node)
    return false;
  const std::set<OperandRef> own = graph.uses_of(in.buffer.id);
  if (std::ranges::any_of(own, [&](OperandRef use) {
        return use.node != node && use.node->as<op::Matmul>() == nullptr &&
               use.node->as<op::ScaledMatmul>() == nullptr;
      }))
    return false;
  auto use = graph.uses_of(out.buffer.id).lower_bound({own.begin()->node, 0});
  for (int seen = 0; use->node != node; ++use) {
    if (++seen > most_uses_between || overlap(**use, out)) return false;
  }
  redirect(graph, {node, 1}, out);
  return true;
}

class CommonValues {
 public:
  explicit CommonValues(Graph& graph)
      : graph_(graph), spare_bytes_(estimate_peak(graph.nodes(), graph.recording()) / 100) {}

  /// If an earlier node has the same results, this one's readers get those.
  bool try_reuse(NodeRef node) {
    if (!node->is_plain() || node->draw >= 0 || node->is_latch()) return false;
    Words words;
    words.add_work_of(*node);
    for (const NodeOperand& slot : node->operands) {
      if (writes(slot) && !can_be_renamed(graph_, operand_of(node, slot))) return false;
      if (!writes(slot)) words.add_all(slot.buffer.id, slot.layout.offset);
      words.add(slot.type);
      words.add_form(slot.layout);
    }
    const auto [known, is_new] = latest_.try_emplace(words.digest(), Earlier{node});
    if (is_new) return false;
    if (!can_reuse(known->second, node)) {
      known->second = {node};
      return false;
    }
    for (std::size_t i = 0; i < node->operands.size() && writes(node->operands[i]); ++i)
      redirect(graph_, {node, i}, known->second.node->operands[i]);
    return true;
  }

 private:
  struct Earlier {
    NodeRef node;
    /// Its results have been counted against the spare bytes.
    bool is_kept = false;
  };

  bool can_reuse(Earlier& earlier, NodeRef node) {
    std::size_t kept_longer = 0;
    for (const NodeOperand& slot : earlier.node->operands) {
      if (reads(slot) && !graph_.is_unchanged(operand_of(earlier.node, slot), node)) return false;
      if (writes(slot) && last_use_of(graph_, slot)->order < node->order)
        kept_longer += slot.buffer.bytes;
    }
    if (earlier.is_kept || kept_longer == 0) return true;
    // To convert again reads no more than to read the wider copy.
    if (node->widens() || kept_longer > spare_bytes_) return false;
    spare_bytes_ -= kept_longer;
    earlier.is_kept = true;
    return true;
  }

  Graph& graph_;
  /// For values that would otherwise have been dropped before they are made again.
  std::size_t spare_bytes_;
  std::map<Digest, Earlier> latest_;
};

}  // namespace

void drop_dead_nodes(Graph& graph) {
  for (auto node = graph.end(); node != graph.begin();) {
    if (is_dead(graph, --node)) node = graph.erase(node);
  }
}

void simplify(Graph& graph, const CompileOptions& /*options*/) {
  drop_dead_nodes(graph);
  CommonValues common(graph);
  for (auto node = graph.begin(); node != graph.end();)
    node = try_skip_copy(graph, node) || try_write_directly(graph, node) || common.try_reuse(node)
               ? graph.erase(node)
               : std::next(node);
}

}  // namespace troupe::detail
