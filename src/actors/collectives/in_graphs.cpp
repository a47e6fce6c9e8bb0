// Graphs that hold collectives between this process's GPUs. A graph's key holds the addresses of
// all members, and the communicators. So if anything changes for one, all capture again.
#include "actors/collectives/collective.hpp"
#include "actors/collectives/graph_meeting.hpp"
#include "actors/collectives/subgroups.hpp"

namespace troupe::detail {
namespace {

class GpuGraphs final : public GraphMeeting {
 public:
  GpuGraphs(const Piece& piece, const RunContext& run)
      : GraphMeeting(piece, run,
                     std::make_unique<LaunchWithSubgroups>(*piece.collective, piece.subgroups)),
        keys_(workers().size()) {}

  void abandon(Executor& executor, const FailurePtr& failure) override {
    groups().cancel_subgroups(failure);
    GraphMeeting::abandon(executor, failure);
  }

 private:
  LaunchWithSubgroups& groups() const { return static_cast<LaunchWithSubgroups&>(launch()); }
  JointLaunch& launch_of(const Collective& collective) const override {
    return groups().of(collective);
  }

  // What the others' results depend on is its inputs, and its nodes before the last collective.
  void before_offer(Executor& executor, const Command& command, GraphRun& graph) override {
    launch().prepare(executor, command, leader_rank(executor));
    groups().prepare_subgroups(executor, command);
    Upstream& upstream = executor.claimed().upstream;
    if (upstream.failure) return;
    try {
      keys_[place_of(executor.worker())] = graph.addresses();
      const VerdictPtr so_far = graph.make_verdict(
          upstream, [&](int node) { return graph.piece().next_collective[node] >= 0; });
      upstream = {};
      if (so_far) upstream.add(so_far);
    } catch (...) {
      upstream.failure = executor.current_failure(command, ErrorCode::device);
    }
  }

  VerdictPtr lead(const Leader& own) override {
    Executor& executor = own.executor;
    Connections& connections = executor.resources().connections();
    if (!connections.contains(plan().leaders)) together(own, [](Communicator&, const GiveUp&) {});
    // All have the connection now, or none has.
    if (!connections.contains(plan().leaders) ||
        !groups().connect_subgroups(executor, own.command, own.stream, own.rank))
      return nullptr;
    const std::vector<VerdictPtr>& statuses = groups().statuses();
    GraphRun::Key key{{connections[plan().leaders].communicator.get()}};
    for (const VerdictPtr& status : statuses) key.addresses.push_back(status.get());
    for (const GraphRun::Key& each : keys_)
      key.addresses.insert(key.addresses.end(), each.addresses.begin(), each.addresses.end());
    GraphRun::Variant* variant = own.graph.find(key);
    VerdictPtr verdict;
    launch().attempt(executor, own.command, [&] {
      Upstream upstream = executor.claimed().upstream;
      upstream.open.push_back(launch().verdict(executor));
      verdict = own.graph.make_verdict(
          upstream, [&](int node) { return own.graph.piece().next_collective[node] < 0; });
      own.graph.prepare_latches(verdict);
      if (variant != nullptr) own.graph.update(*variant);
    });
    if (variant == nullptr && own.graph.may_capture())
      variant = capture(own, std::move(key), {}, {{statuses.begin(), statuses.end()}});
    if (variant != nullptr) {
      together(own, [&](Communicator&, const GiveUp&) { own.graph.launch(*variant, own.stream); });
    } else {
      enqueue_one_by_one(own);
    }
    return verdict;
  }

  void enqueue_one_by_one(const Leader& own) {
    const std::vector<Node>& nodes = own.graph.piece().nodes;
    for (std::size_t node = 0; node < nodes.size(); ++node) {
      if (nodes[node].collective) {
        enqueue_collective(own, node);
      } else {
        launch().attempt(own.executor, own.command,
                         [&] { own.graph.enqueue_node(node, own.stream, nullptr); });
      }
    }
  }

  /// By worker, in order. Each is written only by its own, before that offers.
  std::vector<GraphRun::Key> keys_;
};

}  // namespace

TaskPtr make_graph_meeting(const Piece& piece, const RunContext& run) {
  return std::make_shared<GpuGraphs>(piece, run);
}

}  // namespace troupe::detail
