// The stages in their order, and the names by which passes are turned off.
#include "compiler/compile.hpp"

#include <fmt/ranges.h>

#include <troupe/core/error.hpp>

#include "compiler/lower/lower.hpp"
#include "compiler/memory/plan.hpp"
#include "compiler/passes/passes.hpp"

namespace troupe::detail {
namespace {

void form_all_regions(Graph& graph, const CompileOptions& options) {
  if (options.has_regions) tabulate_rotary(graph, options);
  form_regions(graph, options);
}

struct Pass {
  std::string_view name;
  /// Null for those of `compile`.
  void (*run)(Graph&, const CompileOptions&) = nullptr;
  /// Its result may need more memory, and is then thrown away.
  bool is_on_trial = true;
};

constexpr std::array passes{
    Pass{"simplify", simplify},
    Pass{"patterns", match_patterns},
    Pass{"products", merge_products},
    Pass{"recompute", recompute_cheap_values},
    Pass{"regions", form_all_regions},
    Pass{"workspaces", give_workspaces, false},
    Pass{"fuse"},
    Pass{"collectives"},
    Pass{"memory"},
};

bool runs(std::string_view pass, const CompileOptions& options) {
  return std::ranges::count(options.skipped, pass) == 0;
}

void optimise_worker(std::vector<Node>& nodes, Recording& recording,
                     const CompileOptions& options) {
  const std::size_t allowed =
      recording.plain_peaks.emplace_back(estimate_peak(nodes, recording)) / 50 * 51;
  for (const Pass& pass : passes) {
    if (pass.run == nullptr || !runs(pass.name, options)) continue;
    Graph graph(nodes, recording);
    pass.run(graph, options);
    std::vector<Node> result = graph.nodes();
    if (!pass.is_on_trial ||
        Lifetimes(result, recording, {.expects_fusion = true, .borrows = false}).peak() <=
            allowed + (4 * arena_alignment))
      nodes = std::move(result);
  }
}

void note_births(std::vector<Node>& nodes, const Recording& recording) {
  std::unordered_set<BufferId> born;
  for (Node& node : nodes) {
    for (const NodeOperand& slot : node.operands) {
      if (recording.made.contains(slot.buffer.id) && born.insert(slot.buffer.id).second &&
          slot.access == Access::write)
        node.born.push_back(as_bytes(slot, {0, slot.buffer.bytes}));
    }
  }
}

void give_place(NodeOperand& slot, const Recording& recording,
                const std::vector<MemoryPlan>& plans) {
  const auto& homes = plans[slot.buffer.worker].homes;
  if (const auto home = homes.find(slot.buffer.id); home != homes.end()) {
    const auto& [lender, offset] = home->second;
    slot.binding = lender ? NodeOperand::fixed : slot.buffer.worker;
    slot.buffer = lender.value_or(BufferSpec{.worker = slot.buffer.worker});
    slot.layout.offset += static_cast<Index>(offset / size_of(slot.type));
  } else if (const auto parameter = recording.parameters.find(slot.buffer.id);
             parameter != recording.parameters.end()) {
    slot.binding = recording.workers + parameter->second;
  }
}

bool crosses_between_graphs(const Piece& piece) {
  return piece.order.empty() && piece.collective && piece.collective->crosses_processes();
}

std::optional<std::vector<NodeOperand>> operands_of(const std::vector<Piece>& pieces) {
  if (std::ranges::none_of(pieces, crosses_between_graphs)) return std::nullopt;
  std::vector<Node> nodes;
  for (const Piece& piece : pieces)
    nodes.insert(nodes.end(), piece.nodes.begin(), piece.nodes.end());
  return summarise(nodes);
}

}  // namespace

void check_pass_names(std::span<const std::string> names) {
  std::vector<std::string_view> known(passes.size());
  std::ranges::transform(passes, known.begin(), &Pass::name);
  for (const std::string& name : names) {
    if (std::ranges::count(known, name) == 0)
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("Runtime: the compiler has no pass \"{}\" to skip; it has {}", name,
                              fmt::join(known, ", ")));
  }
}

void optimise(Recording& recording, const CompileOptions& options) {
  drop_unused_gathers(recording.nodes,
                      [&](BufferId id) { return recording.temporaries.contains(id); });
  float_collectives(recording.nodes);
  if (!options.fuse) return;
  NodesByWorker nodes(std::move(recording.nodes), recording.workers);
  for (std::vector<Node>& own : nodes.own) optimise_worker(own, recording, options);
  recording.nodes = std::move(nodes).joined();
}

Schedule compile(Recording recording, const CompileOptions& options, bool collectives_in_graphs) {
  const std::vector<Crew> crews = collectives_in_graphs && fits_in_graphs(recording)
                                      ? form_crews(recording)
                                      : std::vector<Crew>();
  NodesByWorker nodes(std::move(recording.nodes), recording.workers);
  Schedule schedule;
  std::vector<MemoryPlan> plans;
  for (std::vector<Node>& own : nodes.own) {
    if (options.fuse && runs("fuse", options)) fuse_elementwise(own, recording);
    if (runs("collectives", options)) place_collectives(own, recording);
    schedule.arena_bytes.push_back(
        plans.emplace_back(plan_memory(own, recording, runs("memory", options))).arena_bytes);
    note_births(own, recording);
  }

  const auto place_operands = [&](std::vector<Node>& some) {
    for (Node& node : some) {
      for (NodeOperand& slot : node.operands) give_place(slot, recording, plans);
      for (NodeOperand& slot : node.born) give_place(slot, recording, plans);
    }
  };
  std::ranges::for_each(nodes.own, place_operands);
  place_operands(nodes.meetings);

  schedule.pieces = cut_into_pieces(std::move(nodes), crews);
  for (std::vector<Piece>& own : schedule.pieces) {
    for (Piece& piece : own) {
      if (piece.nodes[0].in_graph()) describe_graph(piece);
      piece.fresh = find_fresh(piece);
    }
    schedule.operands.push_back(operands_of(own));
  }
  return schedule;
}

}  // namespace troupe::detail
