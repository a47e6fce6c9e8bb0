// Products that share an operand become one, on matrices that lie side by side. Temporaries are
// moved there. Weights have to lie so already, unless copying them costs little beside the gain.
#include "compiler/passes/passes.hpp"
#include "compiler/passes/thin_products.hpp"
#include "core/matrix.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_merged = 8;

/// Matrices that are to be one, along this axis of a product's operand.
struct Row {
  std::vector<OperandRef> parts;
  int axis;

  Index length() const {
    Index total = 0;
    for (const OperandRef part : parts) total += part->layout.shape[axis];
    return total;
  }
};

std::optional<NodeOperand> as_one_view(const Row& row) {
  NodeOperand whole = *row.parts[0];
  Layout& layout = whole.layout;
  for (const OperandRef part : std::span(row.parts).subspan(1)) {
    Layout expected = layout;
    expected.offset += layout.shape[row.axis] * layout.strides[row.axis];
    expected.shape[row.axis] = part->layout.shape[row.axis];
    if (part->buffer.id != whole.buffer.id || !expected.same_places(part->layout))
      return std::nullopt;
    layout.shape[row.axis] += part->layout.shape[row.axis];
  }
  if (layout.repeats() || (layout.rank() == 3 && !as_blas_matrix(layout))) return std::nullopt;
  return whole;
}

// Whether an op takes rows with gaps between them here.
bool takes_gaps(OperandRef use) {
  const Node& node = *use.node;
  const int rank = use->layout.rank();
  if (const auto* reduce = node.as<op::Reduce>()) return &named(*reduce, node.operands).in == &*use;
  if (node.as<op::Matmul>() != nullptr) return rank == 3;
  if (node.as<op::Attention>() != nullptr || node.as<op::AttentionGrad>() != nullptr ||
      node.as<op::Rotary>() != nullptr || node.as<op::PagedAttention>() != nullptr)
    return rank == 4;
  if (node.as<op::Norm>() != nullptr || node.as<op::NormGrad>() != nullptr) return rank == 2;
  return node.as<op::Map>() != nullptr || node.as<op::Copy>() != nullptr;
}

// A view of a matrix with rows of `length`, once those are `pitch` apart.
std::optional<Layout> widened(Layout layout, Index length, Index pitch) {
  if (std::cmp_greater(layout.within_period(length).end, length)) return std::nullopt;
  const auto widen = [&](Index& step) { step = (step / length * pitch) + (step % length); };
  widen(layout.offset);
  std::for_each_n(layout.strides.begin(), layout.rank(), widen);
  return layout;
}

/// Moves some temporaries into one, as its ranges of columns.
class SideBySide {
 public:
  SideBySide(Graph& graph, Row row) : graph_(graph), row_(std::move(row)) {}

  bool is_possible() const {
    std::set<BufferId> seen;
    const std::set<OperandRef>& first = graph_.uses_of(row_.parts[0]->buffer.id);
    return std::ranges::all_of(row_.parts, [&](OperandRef part) {
      const std::set<OperandRef>& uses = graph_.uses_of(part->buffer.id);
      const Layout& layout = part->layout;
      const Index length = layout.shape[row_.axis];
      // They will live and die together.
      return graph_.recording().is_temporary(*part) && seen.insert(part->buffer.id).second &&
             layout.count() * size_of(part->type) == part->buffer.bytes && !layout.repeats() &&
             layout.strides[row_.axis] == 1 && length % 8 == 0 && uses.size() <= Graph::reach &&
             Graph::distance(uses.begin()->node, first.begin()->node) <= Graph::reach &&
             Graph::distance(uses.rbegin()->node, first.rbegin()->node) <= Graph::reach &&
             std::ranges::all_of(uses, [&](OperandRef use) {
               return takes_gaps(use) && widened(use->layout, length, row_.length()).has_value();
             });
    });
  }

  void apply() const {
    const Index pitch = row_.length();
    const NodeOperand whole = graph_.recording().make_temporary(
        row_.parts[0]->buffer.worker, {row_.parts[0]->layout.shape[3 - row_.axis], pitch},
        row_.parts[0]->type);
    Index column = 0;
    for (const OperandRef part : row_.parts) {
      const Index length = part->layout.shape[row_.axis];
      for (const OperandRef use : std::set(graph_.uses_of(part->buffer.id))) {
        NodeOperand slot = whole;
        slot.layout = widened(use->layout, length, pitch).value_or(Layout{});
        slot.layout.offset += column;
        graph_.set_operand(use, slot);
      }
      column += length;
    }
  }

 private:
  Graph& graph_;
  Row row_;
};

/// One way to merge. It names operands by their place in `op::Matmul`.
struct Way {
  enum Operand : std::uint8_t { out, a, b, bias };

  /// The one that all products have in common.
  Operand shared;
  /// The one that is in weights, or in their gradients, and the one in temporaries.
  Operand weights;
  int weights_axis;
  Operand temporaries;
  int temporaries_axis;
};
// Several projections of one input, the sum that is that input's gradient, and their weights'
// gradients.
constexpr std::array ways{Way{Way::a, Way::b, 2, Way::out, 2}, Way{Way::out, Way::b, 1, Way::a, 2},
                          Way{Way::b, Way::out, 1, Way::a, 1}};

class Merger {
 public:
  Merger(Graph& graph, const Way& way, std::vector<NodeRef> products)
      : graph_(graph),
        way_(way),
        products_(std::move(products)),
        earliest_(std::ranges::min(products_, {}, [](NodeRef node) { return node->order; })) {}

  /// Returns the merged node.
  std::optional<NodeRef> try_merge() {
    const Row weights = row_of(way_.weights, way_.weights_axis),
              temporaries = row_of(way_.temporaries, way_.temporaries_axis);
    const SideBySide move(graph_, temporaries);
    const bool has_bias = earliest_->operands.size() > Way::bias;
    const bool copies = !as_one_view(weights);
    if ((copies && !is_worth_copying(weights)) ||
        (has_bias && !as_one_view(row_of(Way::bias, 0))) ||
        (!as_one_view(temporaries) && !move.is_possible()) || !are_independent() ||
        !Graph::can_gather(products_))
      return std::nullopt;
    if (!as_one_view(temporaries)) move.apply();
    if (copies) copy_together(weights);

    Node merged = *earliest_;
    const auto take = [&](Way::Operand operand, const Row& row) {
      merged.operands[operand] = as_one_view(row).value_or(NodeOperand{});
    };
    take(way_.temporaries, temporaries);
    if (has_bias) take(Way::bias, row_of(Way::bias, 0));
    take(way_.weights, weights);
    return graph_.replace(products_, std::move(merged));
  }

 private:
  Row row_of(Way::Operand operand, int axis) const {
    Row row{{}, axis};
    for (const auto product : products_) row.parts.push_back({product, operand});
    return row;
  }

  // Each further term of a sum reads and writes all of it once more.
  bool is_worth_copying(const Row& weights) const {
    return way_.shared == Way::out &&
           earliest_->operands[Way::out].layout.shape[1] >= 4 * weights.length();
  }

  bool are_independent() const {
    for (const auto writer : products_) {
      for (const auto other : products_) {
        const bool shares_output = way_.shared == Way::out || other == writer;
        if (std::ranges::any_of(
                std::span(other->operands).subspan(shares_output ? 1 : 0),
                [&](const NodeOperand& slot) { return overlap(slot, writer->operands[Way::out]); }))
          return false;
      }
    }
    return true;
  }

  void copy_together(const Row& row) {
    const NodeOperand& model = *row.parts[0];
    const Index other = model.layout.shape[2];
    const bool transposed = blas_matrix(model.layout).transposed;
    NodeOperand whole = graph_.recording().make_temporary(model.buffer.worker,
                                                          {1, row.length(), other}, model.type);
    if (transposed) whole.layout.strides = {0, 1, row.length()};
    NodeOperand place = whole;
    for (const OperandRef part : row.parts) {
      place.layout.shape = part->layout.shape;
      graph_.insert(
          part.node,
          {.name = "concatenate", .worker = model.buffer.worker, .operands = {place, *part}});
      graph_.set_operand(part, place);
      place.layout.offset += place.layout.shape[1] * place.layout.strides[1];
    }
  }

  Graph& graph_;
  const Way& way_;
  std::vector<NodeRef> products_;
  NodeRef earliest_;
};

bool is_sibling(const Node& first, const Node& next, const Way& way) {
  const auto *own = first.as<op::Matmul>(), *other = next.as<op::Matmul>();
  if (own == nullptr || other == nullptr || next.operands.size() != first.operands.size())
    return false;
  const NodeOperand &shared = first.operands[way.shared], &same = next.operands[way.shared];
  const bool is_plain = own->epilogue == op::Epilogue::none && first.operands.size() == Way::bias;
  return shared.layout.shape[0] == 1 && shared.buffer.id == same.buffer.id &&
         shared.layout.same_places(same.layout) && own->alpha == other->alpha &&
         own->tf32 == other->tf32 && own->epilogue == other->epilogue &&
         other->beta == (way.shared == Way::out ? 1 : own->beta) &&
         (is_plain || way.shared == Way::a) &&
         std::ranges::equal(first.operands, next.operands, {}, &NodeOperand::type,
                            &NodeOperand::type);
}

std::optional<NodeRef> try_way(Graph& graph, NodeRef first, const Way& way) {
  std::vector siblings{first};
  const std::set<OperandRef>& uses = graph.uses_of(first->operands[way.shared].buffer.id);
  auto use = uses.upper_bound({first, SIZE_MAX});
  for (std::size_t seen = 0;
       use != uses.end() && seen < Graph::reach && siblings.size() < most_merged; ++use, ++seen) {
    if (use->index == way.shared && is_sibling(*first, *use->node, way))
      siblings.push_back(use->node);
  }
  for (; siblings.size() > 1; siblings.pop_back()) {
    std::vector<NodeRef> sorted = siblings;
    std::ranges::sort(sorted, {}, [&](NodeRef node) {
      const NodeOperand& weights = node->operands[way.weights];
      return std::pair(weights.layout.offset, node->order);
    });
    if (const std::optional<NodeRef> merged = Merger(graph, way, std::move(sorted)).try_merge())
      return merged;
  }
  return std::nullopt;
}

}  // namespace

void merge_products(Graph& graph, const CompileOptions& options) {
  merge_thin_products(graph, options);
  for (const Way& way : ways) {
    for (auto node = graph.begin(); node != graph.end(); ++node) {
      if (node->as<op::Matmul>() == nullptr) continue;
      // The nodes between the merged ones now come before them.
      const bool is_first = node == graph.begin();
      const auto before = is_first ? node : std::prev(node);
      if (try_way(graph, node, way)) node = is_first ? graph.begin() : before;
    }
  }
}

}  // namespace troupe::detail
