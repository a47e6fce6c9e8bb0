// How operands lie to each other, and which nodes must keep their order.
#pragma once

#include <algorithm>

#include "compiler/graph/node.hpp"

namespace troupe::detail {

/// They may share an element.
inline bool overlap(const Operand& a, const Operand& b) {
  return a.buffer.id == b.buffer.id && a.range().overlaps(b.range()) &&
         (a.type != b.type || !a.layout.interleaves(b.layout));
}

/// The same elements in the same order, under any shapes.
inline bool same_elements(const Operand& a, const Operand& b) {
  if (a.buffer.id != b.buffer.id || a.type != b.type || a.layout.count() != b.layout.count())
    return false;
  const std::optional<Layout> alike = a.layout.reshaped(b.layout.shape);
  return alike && alike->same_places(b.layout);
}

/// Each element of `inner` is one of `outer`. It may say no where the answer is yes.
inline bool covers(const Operand& outer, const Operand& inner) {
  return outer.buffer.id == inner.buffer.id && outer.type == inner.type &&
         outer.layout.includes(inner.layout);
}

/// All of its storage, in order.
inline bool is_whole(const Operand& operand) {
  return operand.layout.contiguous() && operand.range() == Range{0, operand.buffer.bytes};
}

inline bool writes(const Operand& operand) { return operand.access != Access::read; }
inline bool reads(const Operand& operand) { return operand.access != Access::write; }

/// Ops that were apart could share memory in ways that one kernel cannot.
inline bool has_separate_outputs(const Node& node) {
  return std::ranges::none_of(node.operands, [&](const NodeOperand& out) {
    return writes(out) && std::ranges::any_of(node.operands, [&](const NodeOperand& slot) {
             return &slot != &out && overlap(slot, out);
           });
  });
}

/// What some nodes touch, so that others can be moved past them.
class Obstacles {
 public:
  void add(const Node& node) {
    for (const NodeOperand& slot : node.operands) operands_.push_back(&slot);
    has_event_ = has_event_ || is_event(node);
  }

  bool block(const Node& node) const {
    return (has_event_ && is_event(node)) ||
           std::ranges::any_of(node.operands, [&](const NodeOperand& slot) {
             return std::ranges::any_of(operands_, [&](const NodeOperand* other) {
               return (writes(slot) || writes(*other)) && overlap(slot, *other);
             });
           });
  }

 private:
  /// Meetings and users' functions keep their order among themselves.
  static bool is_event(const Node& node) { return node.is_meeting() || node.function >= 0; }

  std::vector<const NodeOperand*> operands_;
  bool has_event_ = false;
};

/// Finds a way to bring some nodes together. Give it all from the first of them to the last.
class Gathering {
 public:
  /// False if it needs a node that must itself follow an earlier member.
  bool add_member(const Node& node) {
    members_.add(node);
    return !delayed_.block(node);
  }
  /// A node in between goes before the members, unless this says that it must follow them.
  bool must_follow(const Node& node) const { return members_.block(node) || delayed_.block(node); }
  void delay(const Node& node) { delayed_.add(node); }

 private:
  Obstacles members_, delayed_;
};

}  // namespace troupe::detail
