// A graph's edges and tracks, and what it touches as a whole.
#include <algorithm>
#include <map>
#include <tuple>

#include "schedule/hazards.hpp"
#include "schedule/marks.hpp"
#include "schedule/passes.hpp"

namespace troupe::detail {
namespace {

// Best is a track whose last node this one follows anyway, and of those the one that was used last.
// Then an unused one. Otherwise the one that was used least recently.
int choose_track(const Frontier& last, const Frontier& behind) {
  int best = -1;
  for (int track = 0; track < NodeOrder::max_tracks; ++track) {
    if (last[track] != 0 && last[track] <= behind[track] && (best < 0 || last[track] > last[best]))
      best = track;
  }
  return best >= 0 ? best : static_cast<int>(std::ranges::min_element(last) - last.begin());
}

// Each track keeps the largest scratch space that any of its nodes has needed.
bool needs_much_scratch(const Node& node) {
  return std::holds_alternative<op::AttentionGrad>(node.op) &&
         node.operands[0].layout.count() >= 1 << 20;
}

Slot as_bytes(Slot slot, Range range) {
  slot.type = DType::u8;
  slot.layout = Layout::row_major({static_cast<Index>(range.end - range.begin)},
                                  static_cast<Index>(range.begin));
  return slot;
}

/// What a graph has written so far of one storage.
class Written {
 public:
  /// It may say no where the answer is yes: of the views with gaps, it looks only at the latest.
  bool covers(const Slot& slot) const {
    const Range range = slot.range();
    const auto next = solid_.upper_bound(range.begin);
    return (next != solid_.begin() && std::prev(next)->second >= range.end) ||
           std::any_of(gapped_.end() - std::min<Index>(std::ssize(gapped_), 64), gapped_.end(),
                       [&](const Slot& other) {
                         return other.type == slot.type && other.layout.includes(slot.layout);
                       });
  }

  void add(Slot slot) {
    if (covers(slot)) return;
    slot.access = Access::write;
    if (!Footprint(slot.layout, slot.type).solid) return gapped_.push_back(slot);
    sample_ = slot;
    auto [begin, end] = slot.range();
    for (auto next = solid_.upper_bound(end);
         next != solid_.begin() && std::prev(next)->second >= begin;) {
      begin = std::min(begin, std::prev(next)->first);
      end = std::max(end, std::prev(next)->second);
      next = solid_.erase(std::prev(next));
    }
    solid_[begin] = end;
  }

  void list(std::vector<Slot>& slots) const {
    for (const auto& [begin, end] : solid_) slots.push_back(as_bytes(sample_, {begin, end}));
    slots.insert(slots.end(), gapped_.begin(), gapped_.end());
  }

 private:
  Slot sample_;
  /// From each range's beginning to its end.
  std::map<std::size_t, std::size_t> solid_;
  std::vector<Slot> gapped_;
};

auto storage_of(const Slot& slot) { return std::pair(slot.binding, slot.buffer.id); }

}  // namespace

Ordering order_nodes(std::span<const Node> nodes) {
  Ordering result;
  std::unordered_map<BufferId, AccessLog> logs;
  Frontier last{}, last_but_collectives{};
  Point last_collective;
  std::optional<int> roomy_track;
  for (const Node& node : nodes) {
    // Tracks are the lanes, and a node's tick is its number plus one.
    std::vector<Point> hazards;
    for (const Slot& slot : node.operands) {
      logs[slot.buffer.id].conflicts(slot.range(), slot.access != Access::read, hazards);
    }
    const bool is_collective = node.kind == Node::Kind::captured_collective;
    if (is_collective) hazards.push_back(last_collective);
    for (int track = 0; node.waits_its_turn && track < NodeOrder::max_tracks; ++track)
      hazards.push_back({static_cast<Lane>(track), last_but_collectives[track]});
    Frontier behind{};
    NodeOrder order;
    const auto follow = [&](Point point) {
      if (point.tick <= behind[point.lane]) return;
      order.after.push_back(static_cast<int>(point.tick) - 1);
      std::ranges::transform(behind, result.behind[point.tick - 1], behind.begin(),
                             [](auto a, auto b) { return std::max(a, b); });
      behind[point.lane] = point.tick;
    };
    std::ranges::sort(hazards, std::greater{}, &Point::tick);
    std::ranges::for_each(hazards, follow);
    order.track = choose_track(last, behind);
    if (needs_much_scratch(node)) order.track = *(roomy_track = roomy_track.value_or(order.track));
    const auto lane = static_cast<Lane>(order.track);
    follow({lane, last[lane]});

    last[lane] = result.order.size() + 1;
    if (is_collective) last_collective = {lane, last[lane]};
    if (!is_collective) last_but_collectives[lane] = last[lane];
    for (const Slot& slot : node.operands) {
      logs[slot.buffer.id].add(slot.range(), slot.access != Access::read, {lane, last[lane]});
    }
    result.order.push_back(std::move(order));
    result.behind.push_back(behind);
  }
  return result;
}

std::vector<Slot> joined_ranges(std::vector<Slot> slots) {
  std::ranges::sort(slots, {}, [](const Slot& slot) {
    return std::pair(storage_of(slot), slot.layout.range(slot.type).begin);
  });
  std::vector<Slot> joined;
  for (const Slot& slot : slots) {
    Range range = slot.range();
    if (range.empty()) continue;
    if (!joined.empty() && storage_of(joined.back()) == storage_of(slot) &&
        joined.back().range().end >= range.begin) {
      range = {joined.back().range().begin, std::max(range.end, joined.back().range().end)};
      joined.pop_back();
    }
    joined.push_back(as_bytes(slot, range));
  }
  return joined;
}

std::vector<Slot> summarise(std::span<const Node> nodes) {
  std::map<std::pair<int, BufferId>, Written> written;
  std::vector<Slot> reads;
  for (const Node& node : nodes) {
    for (const Slot& slot : node.operands) {
      if (slot.access == Access::write || written[storage_of(slot)].covers(slot)) continue;
      reads.push_back(slot);
      reads.back().access = Access::read;
    }
    for (const Slot& slot : node.operands) {
      if (slot.access != Access::read && !slot.range().empty()) written[storage_of(slot)].add(slot);
    }
  }
  std::vector<Slot> slots = joined_ranges(std::move(reads));
  for (const auto& [storage, writes] : written) writes.list(slots);
  return slots;
}

}  // namespace troupe::detail
