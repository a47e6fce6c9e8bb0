// Each worker reports the captures that it has for this run's addresses. If all have one in common,
// they launch it. If not, all capture, and launch once all have confirmed that they did. Should one
// have failed to, all enqueue their nodes one by one.
#include "actors/collectives/in_process_graphs.hpp"

#include <algorithm>
#include <map>

#include "actors/collectives/graph_meeting.hpp"
#include "actors/collectives/process_launch.hpp"

namespace troupe::detail {
namespace {

/// A capture goes by the agreement of the run that made it, and by whether it has a relay.
std::uint64_t capture_number(std::uint64_t agreement, bool relays) {
  return (2 * agreement) + (relays ? 1 : 0);
}
bool has_relay(std::uint64_t capture) { return capture % 2 == 1; }

class ProcessGraphs final : public GraphMeeting {
 public:
  ProcessGraphs(const Piece& piece, const RunContext& run, const LocalAgreementPtr& agreement,
                int process)
      : GraphMeeting(piece, run,
                     std::make_unique<ProcessLaunch>(*piece.collective, agreement, 0, process)),
        has_functions_(!run.program->functions.empty()) {}

  void abandon(Executor& executor, const FailurePtr& failure) override {
    agreement().report_failure(executor, failure);
    GraphMeeting::abandon(executor, failure);
  }

 private:
  /// What one leader has made ready for a run.
  struct Checks {
    /// By the collective that follows them: the verdict of the checks so far.
    std::map<int, Upstream> before;
    std::optional<FailureRelay> relay;
    VerdictPtr verdict;
  };

  ProcessLaunch& own_launch() const { return static_cast<ProcessLaunch&>(launch()); }
  LocalAgreement& agreement() const { return own_launch().agreement(); }

  void before_offer(Executor& executor, const Command& command, GraphRun& graph) override {
    if (executor.claimed().upstream.failure) return agreement().report(executor, command);
    agreement().report(executor, command,
                       {.has_open_verdicts = has_functions_ || !graph.piece().after_checks.empty(),
                        .captures = graph.captures_for(graph.addresses()),
                        .may_capture = graph.may_capture()});
  }
  bool may_launch() const override { return own_launch().may_start(); }
  Upstream judgement(const Command& command) override { return {agreement().refusal(command), {}}; }
  void on_led(Executor& executor, const Launched& launched) override {
    own_launch().end(executor, launched);
  }

  VerdictPtr lead(const Leader& own) override {
    if (!own.executor.resources().connections().contains(plan().leaders))
      together(own, [](Communicator&, const GiveUp&) {});
    const Readiness& all = agreement().outcome();
    GraphRun::Key key = own.graph.addresses();
    for (const std::uint64_t number : all.captures) {
      if (has_relay(number) == all.has_open_verdicts) key.capture = std::max(key.capture, number);
    }
    GraphRun::Variant* variant = own.graph.find(key);
    Checks checks;
    launch().attempt(own.executor, own.command, [&] {
      checks = prepare(own, all.has_open_verdicts);
      if (variant != nullptr) own.graph.update(*variant);
    });
    if (variant == nullptr && all.may_capture)
      variant = capture_with_all(own, std::move(key), checks);

    FailurePtr failure;
    variant != nullptr ? launch_graph(own, *variant, checks)
                       : enqueue_one_by_one(own, checks, failure);
    launch().attempt(own.executor, own.command, [&] {
      if (checks.relay) checks.relay->finish(own.stream);
    });
    return failure ? std::make_shared<Verdict>(failure) : checks.verdict;
  }

  // Null unless it has succeeded in every process.
  GraphRun::Variant* capture_with_all(const Leader& own, GraphRun::Key key, const Checks& checks) {
    key.capture = capture_number(agreement().number(), checks.relay.has_value());
    GraphRun::Variant* variant =
        capture(own, std::move(key), [&](std::size_t node, Route& route, DeviceStream& queue) {
          if (!checks.relay) return;
          if (checks.before.contains(static_cast<int>(node))) checks.relay->enqueue_note(queue);
          add_relay(own, *checks.relay, node, route, queue);
        });
    together(own, [&](Communicator&, const GiveUp&) {
      if (own.executor.worker() == workers()[0])
        confirmed_ = agreement().confirm(variant != nullptr);
    });
    return confirmed_ ? variant : nullptr;
  }

  Checks prepare(const Leader& own, bool relays) {
    Checks checks;
    const Piece& piece = own.graph.piece();
    Upstream so_far = member_of(own.executor.worker()).upstream;
    VerdictPtr heard;
    if (relays) {
      heard = own_launch().heard(own.executor);
      checks.relay.emplace(own.executor, own.rank, heard).note(own.stream, so_far);
    }
    for (const int collective : piece.after_checks) {
      so_far.open = {own.graph.make_verdict(
          so_far, [&](int node) { return piece.next_collective[node] == collective; })};
      checks.before[collective] = so_far;
    }
    // With no relay, the inputs can fail only with the job.
    if (!relays) so_far = {};
    so_far.open.insert(so_far.open.begin(), launch().verdict(own.executor));
    if (heard) so_far.open.push_back(heard);
    checks.verdict =
        own.graph.make_verdict(so_far, [&](int node) { return piece.next_collective[node] < 0; });
    own.graph.prepare_latches(checks.verdict,
                              checks.relay ? FlagRefs{checks.relay->flag()} : FlagRefs{});
    return checks;
  }

  void launch_graph(const Leader& own, GraphRun::Variant& variant, const Checks& checks) {
    together(own, [&](Communicator&, const GiveUp&) {
      for (const auto& [collective, inputs] : checks.before) {
        if (checks.relay) checks.relay->expect_note(inputs);
      }
      own.graph.launch(variant, own.stream);
    });
  }

  // After a `failure` it enqueues only the collectives, which the other processes wait for.
  void enqueue_one_by_one(const Leader& own, Checks& checks, FailurePtr& failure) {
    // Any node may fail as it is enqueued.
    if (!checks.relay)
      launch().attempt(own.executor, own.command, [&] { checks = prepare(own, /*relays=*/true); });
    const Amend amend = [&](std::size_t node, Route& route, DeviceStream& stream) {
      if (!checks.relay) return;
      const auto inputs = checks.before.find(static_cast<int>(node));
      if (inputs != checks.before.end()) checks.relay->note(stream, inputs->second);
      if (failure) checks.relay->note(stream, {failure, {}});
      add_relay(own, *checks.relay, node, route, stream);
    };
    const std::vector<Node>& nodes = own.graph.piece().nodes;
    for (std::size_t node = 0; node < nodes.size(); ++node) {
      if (nodes[node].collective) {
        enqueue_collective(own, node, amend);
        continue;
      }
      try {
        if (!failure && !launch().failure()) own.graph.enqueue_node(node, own.stream, nullptr);
      } catch (...) {
        failure = own.executor.current_failure(own.command, ErrorCode::user_function);
      }
    }
  }

  static void add_relay(const Leader& own, const FailureRelay& relay, std::size_t node,
                        Route& route, DeviceStream& stream) {
    const Node& collective = own.graph.piece().nodes[node];
    relay.add_to(route, stream,
                 own.graph.views_of(collective).last(collective.collective->keeps_outputs ? 1 : 0));
  }

  /// A user's function is captured only once, so its graph always has a relay.
  bool has_functions_;
  bool confirmed_ = false;
};

}  // namespace

TaskPtr make_process_graphs(const Piece& piece, const RunContext& run,
                            const LocalAgreementPtr& agreement, int process) {
  return std::make_shared<ProcessGraphs>(piece, run, agreement, process);
}

}  // namespace troupe::detail
