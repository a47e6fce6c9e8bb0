// A backward pass reads values that were made long before. One that is a few element-wise ops away
// from tensors that are kept anyway is made again instead, in the kernel that reads it.
#include <map>

#include "compiler/memory/lifetimes.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/region_domain.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_repeated_ops = 12;
// Reading more tensors again would cost more time than storing the value and reading that.
constexpr std::size_t most_large_inputs = 2;
// How far from a product the element-wise op may be that its operand is made again beside.
constexpr int neighbourhood = 8;
constexpr Index most_narrow = 64;

// Such as the gradient of an adapter, which hardly justifies keeping a whole activation.
bool is_in_narrow_product(OperandRef use) {
  const Shape& out = use.node->operands[0].layout.shape;
  return use.node->as<op::Matmul>() != nullptr && std::min(out[1], out[2]) <= most_narrow &&
         out.count() * 16 <= use->layout.count();
}

/// The ops that make a value again, and the tensors that they start from.
struct Recipe {
  std::set<const Node*> ops;
  std::map<BufferId, OperandRef> inputs;
  /// Of the inputs that would not be kept otherwise.
  std::size_t bytes = 0;
};

class Recomputer {
 public:
  Recomputer(Graph& graph, bool is_short_of_memory)
      : graph_(graph), is_short_of_memory_(is_short_of_memory) {
    std::size_t phase = 0;
    for (const Node& node : graph) {
      phases_[&node] = phase;
      if (region_elements(node) == 0 && node.as<op::Arange>() == nullptr) ++phase;
    }
  }

  void run() {
    for (auto node = graph_.begin(); node != graph_.end(); ++node) consider(node);
    for (const auto& [use, value] : late_uses_) {
      NodeOperand slot = *use;
      slot.buffer = make_again(value, *recipes_.at(&*value), use.node);
      graph_.set_operand(use, slot);
    }
  }

 private:
  bool is_cheap(NodeRef node) const {
    return is_elementwise(*node) && region_elements(*node) >= least_region_elements &&
           graph_.has_own_storage({node, 0});
  }

  // Its uses are *late* from the longest pause between them on.
  void consider(NodeRef node) {
    const bool is_norm = node->as<op::Norm>() != nullptr &&
                         region_elements(*node) >= least_region_elements &&
                         graph_.has_own_storage({node, 0});
    if (!is_norm && !is_cheap(node)) return;
    const BufferSpec& buffer = node->operands[0].buffer;
    const std::set<OperandRef>& all = graph_.uses_of(buffer.id);
    if (all.size() < 2 || all.size() > Graph::reach) return;
    const std::vector uses(all.begin(), all.end());
    const auto pause_before = [&](std::size_t i) {
      return phases_.at(&*uses[i].node) - phases_.at(&*uses[i - 1].node);
    };
    std::size_t first = 1;
    for (std::size_t i = 2; i < uses.size(); ++i)
      first = pause_before(i) > pause_before(first) ? i : first;
    const std::span late = std::span(uses).subspan(first);
    // A product ends a phase, so one that comes right after another is no later.
    const std::size_t least_pause = region_elements(*uses[first - 1].node) == 0 ? 2 : 1;
    if (pause_before(first) < least_pause ||
        !std::ranges::all_of(late, [](OperandRef use) { return use.node->is_plain(); }))
      return;

    const bool is_narrow = std::ranges::all_of(late, is_in_narrow_product);
    if (is_norm && !is_narrow) return;

    auto recipe = std::make_unique<Recipe>();
    if (!add_op(node, late[0].node, *recipe) || recipe->bytes >= buffer.bytes) return;
    const auto is_large = [&](const auto& input) {
      return input.second->layout.count() >= region_elements(*node) &&
             !input.second->layout.repeats();
    };
    if (std::cmp_greater(std::ranges::count_if(recipe->inputs, is_large), most_large_inputs) ||
        !(is_narrow || joins_a_kernel(late[0].node, *recipe, region_elements(*node))))
      return;
    for (const auto& [id, input] : recipe->inputs)
      kept_until_[id] = std::max(kept_until(*input), late[0].node->order);
    kept_until_[buffer.id] = uses[first - 1].node->order;
    for (const OperandRef use : late) late_uses_.emplace(use, node);
    recipes_[&*node] = std::move(recipe);
  }

  std::uint64_t kept_until(const Operand& tensor) const {
    if (!graph_.recording().is_temporary(tensor)) return UINT64_MAX;
    const auto known = kept_until_.find(tensor.buffer.id);
    return known != kept_until_.end() ? known->second
                                      : graph_.uses_of(tensor.buffer.id).rbegin()->node->order;
  }

  // Each of its inputs is kept or made again, whichever takes less memory.
  bool add_op(NodeRef node, NodeRef at, Recipe& recipe) const {
    if (!recipe.ops.insert(&*node).second) return true;
    if (recipe.ops.size() > most_repeated_ops) return false;
    for (std::size_t i = 1; i < node->operands.size(); ++i) {
      const OperandRef read{node, i};
      const bool is_there =
          recipe.inputs.contains(read->buffer.id) || kept_until(*read) >= at->order;
      const std::size_t bytes = recipe.bytes + (is_there ? 0 : read->buffer.bytes);
      if (const std::optional<OperandRef> value = graph_.producer(read);
          !is_there && value && is_cheap(value->node) && !read->layout.repeats()) {
        if (Recipe deeper = recipe; add_op(value->node, at, deeper) && deeper.bytes < bytes) {
          recipe = std::move(deeper);
          continue;
        }
      }
      if (!graph_.is_unchanged(read, at)) return false;
      recipe.inputs.emplace(read->buffer.id, read);
      recipe.bytes = bytes;
    }
    return true;
  }

  // A product needs the value stored. That costs the time of one more write, if a kernel close by
  // reads the same inputs.
  bool joins_a_kernel(NodeRef reader, const Recipe& recipe, Index elements) const {
    if (region_elements(*reader) != 0) return true;
    if (!is_short_of_memory_) return false;
    const auto reads_an_input = [&](const Node& node) {
      return region_elements(node) == elements &&
             std::ranges::any_of(node.operands, [&](const NodeOperand& slot) {
               return recipe.inputs.contains(slot.buffer.id) && !slot.layout.repeats();
             });
    };
    for (int i = 0; i < neighbourhood && ++reader != graph_.end(); ++i) {
      if (reads_an_input(*reader)) return true;
    }
    return false;
  }

  BufferSpec make_again(NodeRef original, const Recipe& recipe, NodeRef before) {
    const auto known = copies_.find(&*original);
    // One that is only a step towards another value is not kept from one kernel to the next.
    if (known != copies_.end() &&
        (&recipe == recipe_of(original) || known->second.phase + 1 >= phases_.at(&*before)))
      return known->second.buffer;
    Node copy = *original;
    copy.is_repeat = true;
    for (std::size_t i = 1; i < copy.operands.size(); ++i) {
      const std::optional<OperandRef> value = graph_.producer({original, i});
      if (value && recipe.ops.contains(&*value->node))
        copy.operands[i].buffer = make_again(value->node, recipe, before);
    }
    NodeOperand& out = copy.operands[0];
    out = graph_.recording().make_temporary(copy.worker, out.layout.shape, out.type);
    const BufferSpec buffer = out.buffer;
    copies_[&*original] = {buffer, phases_.at(&*before)};
    graph_.insert(before, std::move(copy));
    return buffer;
  }

  const Recipe* recipe_of(NodeRef node) const {
    const auto found = recipes_.find(&*node);
    return found != recipes_.end() ? found->second.get() : nullptr;
  }

  struct Copy {
    BufferSpec buffer;
    std::size_t phase;
  };

  Graph& graph_;
  bool is_short_of_memory_;
  /// How many nodes before each cannot be in a region.
  std::unordered_map<const Node*, std::size_t> phases_;
  /// The order of a storage's last use, where the decisions so far have changed that.
  std::unordered_map<BufferId, std::uint64_t> kept_until_;
  std::unordered_map<const Node*, std::unique_ptr<Recipe>> recipes_;
  /// In order, with the node that made each value at first.
  std::map<OperandRef, NodeRef> late_uses_;
  std::unordered_map<const Node*, Copy> copies_;
};

}  // namespace

void recompute_cheap_values(Graph& graph, const CompileOptions& options) {
  mark_exact_values(graph);
  Recomputer(graph, estimate_peak(graph.nodes(), graph.recording()) > options.memory_bytes / 8)
      .run();
  drop_dead_nodes(graph);
}

}  // namespace troupe::detail
