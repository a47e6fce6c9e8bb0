// Each op starts as a group of its own. It then joins the recent groups that it shares a tensor
// with, if the nodes in between can get out of the way, and one kernel can do it all.
#include "compiler/passes/passes.hpp"
#include "compiler/passes/region_builder.hpp"
#include "schedule/fusion.hpp"

namespace troupe::detail {
namespace {

constexpr std::size_t most_members = 64;
// Groups that a new one looks back over.
constexpr std::size_t groups_in_sight = 16;
// With no reduction to save, a smaller one is not worth waiting for.
constexpr Index least_elementwise_region = Index{1} << 18;
constexpr std::ptrdiff_t least_roundings_worth_skipping = 4;

bool counts_from_zero(const Node& node) {
  const auto* arange = node.as<op::Arange>();
  return arange != nullptr && node.operands[0].type == DType::i64 && arange->start.integer == 0 &&
         arange->step.integer == 1;
}

// Whether f32 holds each of its integers: they are positions, as a maximum's gradient compares
// them.
bool holds_small_integers(const Graph& graph, OperandRef read) {
  constexpr Index limit = Index{1} << 24;
  const std::optional<OperandRef> value = graph.producer(read);
  if (!value) return false;
  const Node& node = *value->node;
  if (counts_from_zero(node)) return (*value)->layout.count() <= limit;
  const auto* reduce = node.as<op::Reduce>();
  if (reduce == nullptr) return false;
  const auto own = named(*reduce, node.operands);
  return own.positions == &**value && own.in.layout.shape[1] <= limit;
}

class RegionFormer {
 public:
  RegionFormer(Graph& graph, const CompileOptions& options) : graph_(graph), options_(options) {}

  void add(NodeRef node) {
    if (counts_from_zero(*node) && graph_.has_own_storage({node, 0}))
      counters_.insert(node->operands[0].buffer.id);
    groups_.push_back({{node}, elements_of(node)});
    if (groups_.back().elements == 0) return;
    std::vector<Readers>& of_outputs = readers_[&*node];
    for (std::size_t i = 0; i < node->operands.size() && writes(node->operands[i]); ++i)
      of_outputs.push_back(graph_.readers({node, i}));

    const std::size_t oldest = groups_.size() - std::min(groups_.size(), groups_in_sight + 1);
    std::size_t own = groups_.size() - 1;
    for (std::size_t earlier = own; earlier-- > oldest;)
      own = try_merge(earlier, own).value_or(own);
  }

  std::vector<Node> finish() const {
    std::vector<Node> nodes;
    for (const Group& group : groups_) {
      std::optional<Node> region = is_worth_a_region(group) ? build(group.members) : std::nullopt;
      if (!region) {
        for (const auto member : group.members) nodes.push_back(*member);
      } else if (!region->operands.empty()) {
        for (const auto member : group.members) region->absorb(*member);
        nodes.push_back(std::move(*region));
      }
    }
    return nodes;
  }

 private:
  struct Group {
    std::vector<NodeRef> members;
    /// Of its largest op. 0 if it cannot be in a region.
    Index elements;
  };

  Index elements_of(NodeRef node) const {
    if (!options_.has_regions && !is_elementwise(*node)) return 0;
    const auto* map = node->as<op::Map>();
    if (map != nullptr && map->type == DType::i64 &&
        (map->constant_mask != 0 || !holds_small_integers(graph_, {node, 1}) ||
         !holds_small_integers(graph_, {node, node->operands.size() - 1})))
      return 0;
    return region_elements(*node);
  }

  // One reads what the other writes, or both read a tensor that is no mere gain or scale.
  static bool are_related(const Group& first, const Group& second) {
    const Index large = std::max(first.elements, second.elements);
    const auto is_shared = [&](const NodeOperand& read, const NodeOperand& earlier) {
      return overlap(read, earlier) &&
             (writes(earlier) || (read.layout.count() == large && !read.layout.repeats()));
    };
    for (const auto reader : second.members) {
      for (const NodeOperand& read : reader->operands) {
        for (const auto other : first.members) {
          if (reads(read) && std::ranges::any_of(other->operands, [&](const NodeOperand& slot) {
                return is_shared(read, slot);
              }))
            return true;
        }
      }
    }
    return false;
  }

  // A large result that is made before a product which it need not precede is only stored for
  // longer. But a value that is made again for that product may as well come from the kernel after
  // it.
  static bool may_overtake_products(const Group& first, const Group& second) {
    const auto has_small_results = [&](NodeRef node) {
      return std::ranges::none_of(node->operands, [&](const NodeOperand& slot) {
        return writes(slot) && slot.layout.count() * 8 > first.elements;
      });
    };
    return std::ranges::all_of(second.members, has_small_results) ||
           std::ranges::any_of(first.members, [](NodeRef node) { return node->is_repeat; });
  }

  // Values that have been widened may be on their way to an op that needs the sums of columns, as
  // in a batch norm. Made beside those sums, they would have to be stored. So they wait until they
  // are narrow again, or summed.
  static bool would_store_wide_values(const Group& first, const Group& second) {
    const auto sums_columns = [](NodeRef node) {
      const auto* reduce = node->as<op::Reduce>();
      return reduce != nullptr && named(*reduce, node->operands).in.layout.shape[2] > 1;
    };
    const NodeOperand& last = second.members.back()->operands[0];
    return last.type == DType::f32 && last.layout.count() == first.elements &&
           std::ranges::any_of(second.members, [](NodeRef node) { return node->widens(); }) &&
           std::ranges::any_of(first.members, sums_columns);
  }

  // Returns the merged group's number.
  std::optional<std::size_t> try_merge(std::size_t first, std::size_t second) {
    const Group &a = groups_[first], &b = groups_[second];
    Group merged{a.members, std::max(a.elements, b.elements)};
    if (a.elements == 0 || merged.elements < least_region_elements ||
        a.members.size() + b.members.size() > most_members || !are_related(a, b) ||
        would_store_wide_values(a, b))
      return std::nullopt;
    Gathering gathering;
    const auto add_members = [&](const Group& group) {
      return std::ranges::all_of(group.members,
                                 [&](NodeRef node) { return gathering.add_member(*node); });
    };
    add_members(a);
    std::vector<Group> before, after;
    for (const Group& between : std::span(groups_).first(second).subspan(first + 1)) {
      const bool follows = std::ranges::any_of(
          between.members, [&](NodeRef node) { return gathering.must_follow(*node); });
      if (follows && between.elements == 0 && !may_overtake_products(a, b)) return std::nullopt;
      (follows ? after : before).push_back(between);
      for (std::size_t i = 0; follows && i < between.members.size(); ++i)
        gathering.delay(*between.members[i]);
    }
    merged.members.insert(merged.members.end(), b.members.begin(), b.members.end());
    if (!add_members(b) || !build(merged.members)) return std::nullopt;

    const std::size_t number = first + before.size();
    before.push_back(std::move(merged));
    before.insert(before.end(), after.begin(), after.end());
    groups_.erase(groups_.begin() + static_cast<Index>(second));
    std::ranges::move(before, groups_.begin() + static_cast<Index>(first));
    return number;
  }

  std::optional<Node> build(const std::vector<NodeRef>& members) const {
    std::vector<const Node*> nodes;
    nodes.reserve(members.size());
    for (const auto member : members) nodes.push_back(&*member);
    const std::optional<Domain> domain = Domain::of(nodes);
    if (!domain) return std::nullopt;
    RegionBuilder builder(*domain, counters_);
    Node node{.kind = Node::Kind::region,
              .name = nodes[0]->name,
              .worker = nodes[0]->worker,
              .stream = nodes[0]->stream};
    const auto is_inside = [&](OperandRef use) {
      return std::ranges::count(members, use.node) != 0;
    };
    for (const Node* member : nodes) {
      unsigned needed = 0, bit = 1;
      for (const Readers& readers : readers_.at(member)) {
        needed |= readers.escapes || !std::ranges::all_of(readers.all, is_inside) ? bit : 0;
        bit <<= 1;
      }
      add_steps(builder, *member, needed, readers_.at(member)[0].all.size() > 1);
      if (member->draw < 0) continue;
      node.draw = member->draw;
      node.draw_offset = member->draw_offset;
    }
    return builder.finish(node) ? std::optional(std::move(node)) : std::nullopt;
  }

  // What `fuse_elementwise` can make one kernel of needs no wait for the compiler. But rounding
  // after each of many steps would take that longer than its memory does.
  bool is_worth_a_region(const Group& group) const {
    if (group.members.size() < 2 || !options_.has_regions) return false;
    if (!std::ranges::all_of(group.members, [](NodeRef node) { return is_elementwise(*node); }))
      return true;
    const auto skips_rounding = [](NodeRef node) {
      return node->as<op::Map>() != nullptr && !node->is_exact &&
             is_half_type(node->operands[0].type);
    };
    if (group.elements < least_elementwise_region) return false;
    if (std::ranges::count_if(group.members, skips_rounding) >= least_roundings_worth_skipping)
      return true;
    Fusion fusion;
    return !std::ranges::all_of(group.members, [&](NodeRef node) {
      return fusion.add(node->op,
                        std::vector<Operand>(node->operands.begin(), node->operands.end()));
    });
  }

  Graph& graph_;
  const CompileOptions& options_;
  std::vector<Group> groups_;
  std::unordered_set<BufferId> counters_;
  /// By node and output.
  std::unordered_map<const Node*, std::vector<Readers>> readers_;
};

}  // namespace

void form_regions(Graph& graph, const CompileOptions& options) {
  mark_exact_values(graph);
  RegionFormer former(graph, options);
  for (auto node = graph.begin(); node != graph.end(); ++node) former.add(node);
  graph.assign(former.finish());
  drop_dead_nodes(graph);
}

}  // namespace troupe::detail
