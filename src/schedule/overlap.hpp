// How two operands lie to each other.
#pragma once

#include "core/operand.hpp"

namespace troupe::detail {

inline bool overlap(const Operand& a, const Operand& b) {
  return a.buffer.id == b.buffer.id && a.range().overlaps(b.range());
}

/// The same elements in the same order, under any shapes.
inline bool same_run(const Operand& a, const Operand& b) {
  return a.buffer.id == b.buffer.id && a.range() == b.range() && a.layout.contiguous() &&
         b.layout.contiguous();
}

}  // namespace troupe::detail
