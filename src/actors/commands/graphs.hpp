// The graphs that a worker keeps for recorded programs.
#pragma once

#include "actors/commands/run.hpp"
#include "actors/execution/executor.hpp"

namespace troupe::detail {

/// One worker's run of one graph piece, whose operands have been claimed. The first run with a set
/// of addresses captures a graph, and later ones update the few nodes that vary.
class GraphRun {
 public:
  struct Key {
    /// Those that a graph holds, and those of whatever else it depends on.
    std::vector<const void*> addresses;
    /// The number that several processes know a capture by.
    std::uint64_t capture = 0;

    auto operator<=>(const Key&) const = default;
  };
  /// A piece's graph for one key.
  struct Variant {
    /// The communicators of its collectives, which must outlive the graph, and all else that its
    /// key names.
    std::vector<std::shared_ptr<const void>> kept{};
    std::shared_ptr<DeviceGraph> graph{};
    HostFunctions host_functions{};
    /// For each varying node that only checks indices: the flag and the memory of its latest
    /// update.
    std::vector<std::vector<const void*>> updated_with{};
  };

  GraphRun(Executor& executor, const RunContext& run, std::size_t index);

  const Piece& piece() const { return piece_; }
  Key addresses() const;

  /// Takes flags for the nodes that check indices, of those that `chosen` accepts. Returns a
  /// verdict that covers those and `upstream`. Each node must be chosen once before it is
  /// enqueued.
  VerdictPtr make_verdict(const Upstream& upstream, const std::function<bool(int node)>& chosen);
  /// Call it with the verdict of the whole run, before any node is enqueued. The graph's latches
  /// also read `extra`.
  void prepare_latches(const VerdictPtr& verdict, const FlagRefs& extra = {});

  /// Null if there is none.
  Variant* find(const Key& key);
  /// The numbers of the graphs that it has for these addresses.
  std::vector<std::uint64_t> captures_for(const Key& key) const;
  /// Gives a graph that was found this run's arguments, flags and random counters.
  void update(Variant& variant);
  /// False once capturing has failed too often.
  bool may_capture() const;
  /// The graphs of one arena share their scratch space.
  std::unique_ptr<DeviceGraph> capture(DeviceStream& stream, const DeviceGraph::Enqueue& enqueue);
  /// Takes in the result of a capture. Returns null if it has failed, and so has no graph.
  Variant* keep(Key key, Variant variant);
  void launch(Variant& variant, DeviceStream& stream);

  /// For any node but a collective. `host_functions` is set while a graph is captured.
  void enqueue_node(std::size_t number, DeviceStream& stream, HostFunctions* host_functions);
  /// They last until the next node is enqueued.
  std::span<const View> views_of(const Node& node);

 private:
  struct Kept;

  Kept& kept() const;
  void enqueue_argument(const Node& node, DeviceStream& stream);
  void add_view(const NodeOperand& slot);

  WorkerResources& resources_;
  Executor& executor_;
  const CompiledProgram& program_;
  const RunArguments& arguments_;
  std::size_t index_;
  const Piece& piece_;
  /// For each node that varies: the flag that it raises, or those that it reads.
  FlagRefs flags_;
  std::vector<op::LatchFailure> latches_;
  /// Fails if a function that a captured `launch` has enqueued throws.
  VerdictPtr late_failure_;
  std::vector<View> views_;
};

/// Executes a graph piece that holds no collectives. `command` carries its operands.
Step run_graph(Executor& executor, const Command& command, const RunContext& run,
               std::size_t piece);

}  // namespace troupe::detail
