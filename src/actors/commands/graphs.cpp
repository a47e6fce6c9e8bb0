// Capturing, updating and launching the graph of one piece of a program, or enqueueing its nodes
// without a graph.
#include "actors/commands/graphs.hpp"

#include <algorithm>

#include "actors/commands/node_task.hpp"
#include "core/lru_cache.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {
namespace {

// Enough for a caller that rotates its arguments through a few buffers.
constexpr std::size_t max_variants = 8;
// A capture fails if another thread synchronises the whole device, so one failure proves little.
constexpr int max_failed_captures = 3;

// Null if there is no graph.
GraphRun::Variant* find_or_capture(GraphRun& run, DeviceStream& stream) {
  GraphRun::Key key = run.addresses();
  if (GraphRun::Variant* known = run.find(key)) {
    run.update(*known);
    return known;
  }
  if (!run.may_capture()) return nullptr;
  GraphRun::Variant variant;
  try {
    variant.graph = run.capture(stream, [&](std::size_t node, DeviceStream& queue) {
      run.enqueue_node(node, queue, &variant.host_functions);
    });
  } catch (...) {  // NOLINT(bugprone-empty-catch): an op at fault throws again when enqueued alone.
  }
  return run.keep(std::move(key), std::move(variant));
}

}  // namespace

struct GraphRun::Kept {
  LruCache<Key, Variant> variants{max_variants};
  int failed_captures = 0;
};

GraphRun::GraphRun(Executor& executor, const RunContext& run, std::size_t index)
    : resources_(executor.resources()),
      executor_(executor),
      program_(*run.program),
      arguments_(run.arguments),
      index_(index),
      piece_(program_.schedule.pieces[executor.worker()][index]),
      flags_(piece_.varying.size()) {}

GraphRun::Key GraphRun::addresses() const {
  Key key;
  key.addresses.reserve(piece_.addressed.size());
  for (const int number : piece_.addressed) {
    const Binding& binding = arguments_.bindings[number];
    key.addresses.push_back(resources_.buffers()[binding.buffer.id].block.data + binding.shift);
  }
  return key;
}

VerdictPtr GraphRun::make_verdict(const Upstream& upstream,
                                  const std::function<bool(int)>& chosen) {
  Flags& flags = resources_.flags();
  std::vector<Verdict::Check> checks;
  FlagRefs taken;
  for (std::size_t i = 0; i < flags_.size(); ++i) {
    const Node& node = piece_.nodes[piece_.varying[i]];
    if (node.index_limit < 0 || !chosen(piece_.varying[i])) continue;
    flags_[i] = taken.emplace_back(flags.take());
    checks.push_back(
        flags.check_of(flags_[i], node.name, node.index_limit, executor_.is_private()));
  }
  if (!program_.functions.empty()) {
    if (!late_failure_) late_failure_ = std::make_shared<Verdict>(flags.take());
    checks.emplace_back([late = late_failure_] { return late->failure(); });
    taken.push_back(late_failure_->flags().at(0));
  }

  if (checks.empty()) return upstream.verdict();
  const auto first_failure = [checks = std::move(checks)]() -> FailurePtr {
    for (const Verdict::Check& check : checks) {
      if (FailurePtr failure = check()) return failure;
    }
    return nullptr;
  };
  return upstream.verdict(first_failure, std::move(taken));
}

void GraphRun::prepare_latches(const VerdictPtr& verdict, const FlagRefs& extra) {
  for (std::size_t i = 0; i < flags_.size(); ++i) {
    const Node& node = piece_.nodes[piece_.varying[i]];
    if (!node.is_latch()) continue;
    latches_.resize(flags_.size());
    const BufferId latch = resolve(node.operands[0], arguments_.bindings).buffer.id;
    latches_[i] = resources_.flags().latch_op(latch, verdict, extra);
  }
}

GraphRun::Kept& GraphRun::kept() const {
  const int worker = executor_.worker();
  std::shared_ptr<void>& all = resources_.program_state(program_.tokens[worker]);
  if (!all) all = std::make_shared<std::vector<Kept>>(program_.schedule.pieces[worker].size());
  return (*static_cast<std::vector<Kept>*>(all.get()))[index_];
}

GraphRun::Variant* GraphRun::find(const Key& key) { return kept().variants.find(key); }
std::vector<std::uint64_t> GraphRun::captures_for(const Key& key) const {
  std::vector<std::uint64_t> captures;
  kept().variants.for_each_key([&](const Key& known) {
    if (known.addresses == key.addresses) captures.push_back(known.capture);
  });
  return captures;
}

bool GraphRun::may_capture() const { return kept().failed_captures < max_failed_captures; }

std::unique_ptr<DeviceGraph> GraphRun::capture(DeviceStream& stream,
                                               const DeviceGraph::Enqueue& enqueue) {
  for (const Node& node : piece_.nodes) {
    if (node.region) resources_.device().prepare(*node.region, views_of(node));
  }
  return resources_.device().capture(
      stream, piece_.order, enqueue,
      &resources_.program_state(arguments_.arenas[executor_.worker()].turn.id));
}

void GraphRun::update(Variant& variant) {
  DeviceGraph& graph = *variant.graph;
  const auto again = [this](std::size_t node, DeviceStream& queue) {
    enqueue_node(node, queue, nullptr);
  };
  variant.updated_with.resize(piece_.varying.size());
  std::vector<const void*> addresses;
  for (std::size_t i = 0; i < piece_.varying.size(); ++i) {
    const Node& node = piece_.nodes[piece_.varying[i]];
    addresses.clear();
    if (node.index_limit >= 0 && node.draw < 0) {
      addresses.push_back(flags_[i].get());
      for (const View& view : views_of(node)) addresses.push_back(view.data);
      if (addresses == variant.updated_with[i]) continue;
    }
    variant.updated_with[i].clear();
    resources_.device().update_node(graph, piece_.varying[i], again);
    variant.updated_with[i] = addresses;
  }
  for (const int node : std::vector(graph.provisional))
    resources_.device().update_node(graph, node, again);
}

GraphRun::Variant* GraphRun::keep(Key key, Variant variant) {
  auto& [variants, failed_captures] = kept();
  failed_captures = variant.graph ? 0 : failed_captures + 1;
  if (!variant.graph) return nullptr;
  return &variants.insert(std::move(key), std::move(variant), [&](const Variant& evicted) {
    // Its last launch may still be running.
    resources_.completions().after_all(resources_.timeline().tails(),
                                       [evicted](const FailurePtr& /*fatal*/) {});
  });
}

std::span<const View> GraphRun::views_of(const Node& node) {
  views_.clear();
  for (const NodeOperand& slot : node.operands) add_view(slot);
  return views_;
}

void GraphRun::launch(Variant& variant, DeviceStream& stream) {
  for (const auto& errors : variant.host_functions) errors->expect(late_failure_);
  try {
    resources_.device().launch(*variant.graph, stream);
  } catch (...) {
    for (const auto& errors : variant.host_functions) errors->withdraw();
    throw;
  }
}

void GraphRun::enqueue_node(std::size_t number, DeviceStream& stream,
                            HostFunctions* host_functions) {
  const Node& node = piece_.nodes[number];
  views_.clear();
  resources_.device().set_label(node.name);
  if (node.kind == Node::Kind::argument) return enqueue_argument(node, stream);
  views_of(node);
  if (node.kind == Node::Kind::fused) return resources_.device().run(stream, *node.fused, views_);
  if (node.kind == Node::Kind::captured_launch) {
    return LaunchSite(executor_, *program_.functions[node.function], stream, views_,
                      node.blas_handle, {}, host_functions, late_failure_)
        .call();
  }
  if (!node.varies())
    return run_node(resources_.device(), stream, node, node.op, views_, {}, nullptr);
  const auto at =
      std::ranges::lower_bound(piece_.varying, static_cast<int>(number)) - piece_.varying.begin();
  run_node(resources_.device(), stream, node,
           node.is_latch() ? latches_[at] : arguments_.op_of(node), views_,
           arguments_.generator_for(node), flags_[at].get());
}

// One kernel, whether it copies or fills.
void GraphRun::enqueue_argument(const Node& node, DeviceStream& stream) {
  const Binding& binding = arguments_.bindings[node.operands[1].binding];
  add_view(node.operands[0]);
  if (!binding.is_number) add_view(node.operands[1]);
  resources_.device().run(
      stream,
      op::Map{.formula = kernels::Formulas::id<kernels::formula::Identity>(),
              .constant_mask = static_cast<std::uint8_t>(binding.is_number ? 1 : 0),
              .type = views_[0].type,
              .constants = {binding.number}},
      views_);
}

void GraphRun::add_view(const NodeOperand& slot) {
  const Operand operand = resolve(slot, arguments_.bindings);
  std::byte* data = resources_.buffers()[operand.buffer.id].block.data;
  views_.push_back({data != nullptr ? data + operand.range().begin : nullptr, operand.type,
                    operand.layout, resources_.device().owner(), operand.buffer.memory});
}

Step run_graph(Executor& executor, const Command& command, const RunContext& run,
               std::size_t piece) {
  return executor.launch(command, [&](DeviceStream& stream) {
    GraphRun graph(executor, run, piece);
    const std::vector<Node>& nodes = graph.piece().nodes;
    VerdictPtr verdict =
        graph.make_verdict(executor.claimed().upstream, [](int /*node*/) { return true; });
    graph.prepare_latches(verdict);
    // A lone kernel starts sooner without a graph.
    const bool lone = nodes.size() == 1 && nodes[0].function < 0;
    GraphRun::Variant* variant =
        executor.shared().options().graphs && !lone ? find_or_capture(graph, stream) : nullptr;
    if (variant != nullptr) {
      graph.launch(*variant, stream);
    } else {
      for (std::size_t node = 0; node < nodes.size(); ++node)
        graph.enqueue_node(node, stream, nullptr);
    }
    return verdict;
  });
}

}  // namespace troupe::detail
