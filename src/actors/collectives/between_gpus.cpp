// Each leader combines its GPU's buffers, exchanges with the other leaders, and hands out results.
#include "actors/collectives/between_gpus.hpp"

namespace troupe::detail {
namespace {

// Smaller collectives in a row share an event, which would cost a good part of each.
constexpr Index least_bytes_for_own_event = Index{256} << 10;

bool is_large(const Route& route) {
  Index bytes = 0;
  for (const Exchange& step : route.exchanges)
    bytes += step.block().layout.count() * static_cast<Index>(size_of(step.block().type));
  return bytes >= least_bytes_for_own_event;
}

}  // namespace

Step GpuCollective::advance(Executor& executor, const Command& command) {
  const Lane lane = executor.timeline().lane_of(collective_stream);
  if (!executor.claim(command, lane)) return Step::needs_device;
  const int rank = rank_of(executor);
  const Collective::Member& own = plan().members[rank];
  if (!member_of(executor.worker()).offered) {
    before_offer(executor, command, rank);
    own.leader == rank ? offer_as_runner(executor) : offer_claim(executor);
  }
  if (own.leader != rank)
    return follow(executor, command, plan().members[own.leader].address.worker);
  if (!everyone_offered()) return await_offers(executor, command);
  if (!may_launch()) return Step::needs_peer;
  const FailurePtr failure = judge_inputs(executor, command).failure;
  const Launched launched =
      failure ? executor.skip(command, failure) : lead(executor, command, lane, rank);
  on_led(executor, launched);
  conclude_for_followers(executor, rank, launched);
  return Step::done;
}

void GpuCollective::abandon(Executor& executor, const FailurePtr& failure) {
  const int rank = rank_of(executor);
  if (plan().members[rank].leader == rank) launch_->cancel(failure);
  Meeting::abandon(executor, failure);
}

void GpuCollective::before_offer(Executor& executor, const Command& command, int rank) {
  const Collective::Member& own = plan().members[rank];
  if (own.leader == rank) launch_->prepare(executor, command, own.leader_rank);
}

Launched GpuCollective::lead(Executor& executor, const Command& command, Lane lane, int rank) {
  // A leader that only sends may finish before the others' inputs have, and must not close their
  // verdicts.
  if (plan().kind == Collective::Kind::reduce && plan().members[plan().root].leader != rank)
    executor.claimed().upstream = {};

  Timeline& timeline = executor.timeline();
  Connections& connections = executor.resources().connections();
  const std::vector<View> views = borrow(executor, lane, rank);
  Route route = plan_route(plan(), rank, views);
  const bool large = is_large(route);
  if (large) timeline.watch_collectives();
  timeline.order(lane, connections.last_launch());
  Launched launched = executor.launch_claimed(command, lane, [&](DeviceStream& stream) {
    return enqueue({executor, command, stream, rank, views}, route);
  });
  connections.set_last_launch(launched.end);
  if (large) timeline.watch_collectives();
  return launched;
}

void GpuCollective::exchange(const Leader& own, const Route& route) {
  Device& device = own.executor.resources().device();
  launch_->attempt(own.executor, own.command,
                   [&] { run_kernels(device, own.stream, route.before); });
  const auto work = [&](Communicator& communicator, const GiveUp& give_up) {
    device.exchange(communicator, own.stream, route.exchanges, give_up);
  };
  launch_->together(own.executor, own.command, own.stream, plan().members[own.rank].leader_rank,
                    std::ref(work));
}

VerdictPtr GpuCollective::enqueue(const Leader& own, Route& route) {
  exchange(own, route);
  if (FailurePtr failure = launch_->failure()) return std::make_shared<Verdict>(std::move(failure));
  run_kernels(own.executor.resources().device(), own.stream, route.after);
  Upstream& upstream = own.executor.claimed().upstream;
  if (upstream.open.empty()) return launch_->verdict(own.executor);
  upstream.open.push_back(launch_->verdict(own.executor));
  return upstream.verdict();
}

}  // namespace troupe::detail
