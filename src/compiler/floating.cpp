// One thread records its replicas one after another. So a collective among them is recorded long
// before most need it, or long after most are ready, and its tensors would live all that time.
// This lets all workers advance together instead.
#include <limits>
#include <numeric>
#include <queue>
#include <utility>

#include "compiler/compile.hpp"

namespace troupe::detail {
namespace {

using Timing = Collective::Timing;
using NodeNumbers = std::vector<std::size_t>;

// Any other place is greater.
constexpr std::int64_t no_place = std::numeric_limits<std::int64_t>::min();

Timing timing_of(const Node& node) {
  return node.collective ? node.collective->timing : Timing::fixed;
}

// Fixed nodes keep their order on each worker. So of those that use a storage, a floating one need
// only follow the one before it, and precede the next.
std::vector<NodeNumbers> find_predecessors(std::span<const Node> nodes) {
  struct Users {
    std::optional<std::size_t> last_fixed;
    std::vector<std::size_t> floating;
  };
  std::unordered_map<BufferId, Users> storages;
  std::unordered_map<int, std::size_t> last_on_worker;
  std::vector<NodeNumbers> all(nodes.size());
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    const bool floats = timing_of(nodes[i]) != Timing::fixed;
    for (const NodeOperand& slot : nodes[i].operands) {
      auto& [last_fixed, floating] = storages[slot.buffer.id];
      if (floats) {
        if (last_fixed) all[i].push_back(*last_fixed);
        floating.push_back(i);
      } else {
        std::ranges::copy(std::exchange(floating, {}), std::back_inserter(all[i]));
        last_fixed = i;
      }
    }
    for (const int worker : floats ? std::vector<int>() : nodes[i].workers()) {
      const auto [last, is_first] = last_on_worker.try_emplace(worker, i);
      if (!is_first) all[i].push_back(std::exchange(last->second, i));
    }
  }
  return all;
}

NodeNumbers floated(std::span<const Node> nodes, const std::vector<NodeNumbers>& before) {
  std::vector<NodeNumbers> after(nodes.size());
  std::vector<std::size_t> missing(nodes.size()), order;
  std::vector<bool> is_taken(nodes.size());
  const auto waits = [&](std::size_t i) {
    return timing_of(nodes[i]) == Timing::as_late_as_possible;
  };
  // Floating nodes go first, and then the earliest.
  using Turn = std::pair<bool, std::size_t>;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> ready;
  const auto offer = [&](std::size_t i) {
    if (missing[i] == 0 && !waits(i)) ready.emplace(timing_of(nodes[i]) == Timing::fixed, i);
  };
  const auto take = [&](std::size_t i) {
    if (is_taken[i]) return;
    is_taken[i] = true;
    order.push_back(i);
    for (const std::size_t next : after[i]) {
      --missing[next];
      offer(next);
    }
  };
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const std::size_t earlier : before[i]) after[earlier].push_back(i);
    missing[i] = before[i].size();
    offer(i);
  }

  // When nothing else can go on, the earliest node that is left lacks only those that wait.
  for (std::size_t first = 0; first < nodes.size();) {
    if (!ready.empty()) {
      const std::size_t next = ready.top().second;
      ready.pop();
      take(next);
    } else if (is_taken[first] || waits(first)) {
      ++first;
    } else {
      std::ranges::for_each(before[first], take);
    }
  }
  for (std::size_t i = 0; i < nodes.size(); ++i) take(i);
  return order;
}

// As close to `wanted` as the predecessors allow.
NodeNumbers kept_behind(const std::vector<NodeNumbers>& before, const NodeNumbers& wanted) {
  std::vector<NodeNumbers> after(wanted.size());
  NodeNumbers missing(wanted.size()), order;
  std::priority_queue<std::size_t, NodeNumbers, std::greater<>> ready;
  for (std::size_t turn = 0; turn < wanted.size(); ++turn) {
    for (const std::size_t earlier : before[wanted[turn]]) after[earlier].push_back(turn);
    missing[turn] = before[wanted[turn]].size();
    if (missing[turn] == 0) ready.push(turn);
  }
  while (!ready.empty()) {
    order.push_back(wanted[ready.top()]);
    ready.pop();
    for (const std::size_t turn : after[order.back()]) {
      if (--missing[turn] == 0) ready.push(turn);
    }
  }
  return order;
}

void put_in_order(std::span<Node> nodes, const NodeNumbers& order) {
  std::vector<Node> moved;
  moved.reserve(nodes.size());
  for (const std::size_t i : order) moved.push_back(std::move(nodes[i]));
  std::ranges::move(moved, nodes.begin());
}

NodeNumbers across_processes(std::span<const Node> nodes) {
  NodeNumbers all;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].collective && nodes[i].collective->crosses_processes()) all.push_back(i);
  }
  return all;
}

// By node.
std::vector<bool> find_unused_gathers(std::span<const Node> nodes,
                                      const IsTemporary& is_temporary) {
  std::unordered_set<BufferId> named_later;
  std::vector<bool> unused(nodes.size());
  for (std::size_t i = nodes.size(); i-- > 0;) {
    unused[i] = timing_of(nodes[i]) == Timing::as_late_as_possible &&
                std::ranges::all_of(nodes[i].operands, [&](const NodeOperand& slot) {
                  return slot.access == Access::read ||
                         (!named_later.contains(slot.buffer.id) && is_temporary(slot.buffer.id));
                });
    for (const NodeOperand& slot : nodes[i].operands) named_later.insert(slot.buffer.id);
  }
  return unused;
}

void erase_marked(std::vector<Node>& nodes, const std::vector<bool>& marks) {
  std::erase_if(nodes, [&](const Node& node) { return marks[&node - nodes.data()]; });
}

bool has_floating(std::span<const Node> nodes) {
  return std::ranges::count(nodes, Timing::fixed, timing_of) != std::ssize(nodes);
}

// Returns the places of the others.
std::vector<std::int64_t> drop_placeless(std::vector<Node>& all, std::size_t first,
                                         std::span<const std::int64_t> agreed) {
  const NodeNumbers crossing = across_processes(std::span(all).subspan(first));
  std::vector<bool> marks(all.size());
  std::vector<std::int64_t> places;
  for (std::size_t i = 0; i < agreed.size(); ++i) {
    if (agreed[i] == no_place && i < crossing.size()) {
      marks[first + crossing[i]] = true;
    } else {
      places.push_back(agreed[i]);
    }
  }
  erase_marked(all, marks);
  return places;
}

}  // namespace

void drop_unused_gathers(std::vector<Node>& nodes, const IsTemporary& is_temporary) {
  if (has_floating(nodes)) erase_marked(nodes, find_unused_gathers(nodes, is_temporary));
}

void float_collectives(std::vector<Node>& nodes) {
  if (has_floating(nodes)) put_in_order(nodes, floated(nodes, find_predecessors(nodes)));
}

// A gather's place is negative, so it goes to the earliest that any process needs, and all else to
// the latest. So whatever follows a gather in one process still does.
std::vector<std::int64_t> propose_places(std::span<const Node> nodes,
                                         const IsTemporary& is_temporary) {
  const NodeNumbers crossing = across_processes(nodes);
  const std::vector<bool> unused = find_unused_gathers(nodes, is_temporary);
  std::vector<std::int64_t> places(crossing.size(), no_place);
  std::int64_t next = 0;
  for (const std::size_t i : floated(nodes, find_predecessors(nodes))) {
    const auto found = std::ranges::lower_bound(crossing, i);
    if (found == crossing.end() || *found != i || unused[i]) continue;
    ++next;
    places[found - crossing.begin()] =
        timing_of(nodes[i]) == Timing::as_late_as_possible ? -next : next;
  }
  return places;
}

void settle_places(std::vector<Node>& all, std::size_t first,
                   std::span<const std::int64_t> agreed) {
  const std::vector<std::int64_t> places = drop_placeless(all, first, agreed);
  const std::span<Node> nodes = std::span(all).subspan(first);
  if (!places.empty()) {
    std::vector<NodeNumbers> before = find_predecessors(nodes);
    const NodeNumbers wanted = floated(nodes, before), crossing = across_processes(nodes);
    NodeNumbers turns(crossing.size());
    std::iota(turns.begin(), turns.end(), 0);
    std::ranges::sort(turns, {}, [&](std::size_t i) { return std::pair(std::abs(places[i]), i); });
    for (std::size_t i = 1; i < turns.size(); ++i)
      before[crossing[turns[i]]].push_back(crossing[turns[i - 1]]);
    const NodeNumbers order = kept_behind(before, wanted);
    if (places.size() != crossing.size() || order.size() != nodes.size())
      throw Error(ErrorCode::invalid_argument,
                  "the processes' models call different collectives; call the same in each");
    put_in_order(nodes, order);
  }
  for (Node& node : nodes) {
    if (timing_of(node) == Timing::fixed) continue;
    Collective fixed = *node.collective;
    fixed.timing = Timing::fixed;
    node.collective = std::make_shared<const Collective>(std::move(fixed));
  }
}

}  // namespace troupe::detail
