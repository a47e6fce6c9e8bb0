// Which bytes of which storages some operands read and write.
#pragma once

#include <unordered_map>

#include "core/operand.hpp"
#include "schedule/hazards.hpp"

namespace troupe::detail {

class Touched {
 public:
  void add(BufferId id, Range range, bool writes) {
    (writes ? written_ : read_)[id].add(range, /*writes=*/true, {});
  }
  void add(const Operand& operand) {
    add(operand.buffer.id, operand.range(), operand.access != Access::read);
  }

  bool reads(BufferId id, Range range) const { return meets(read_, id, range); }
  bool writes(BufferId id, Range range) const { return meets(written_, id, range); }
  bool conflicts(const Operand& operand) const {
    return writes(operand.buffer.id, operand.range()) ||
           (operand.access != Access::read && reads(operand.buffer.id, operand.range()));
  }

 private:
  using Logs = std::unordered_map<BufferId, AccessLog>;

  static bool meets(const Logs& logs, BufferId id, Range range) {
    const auto log = logs.find(id);
    return log != logs.end() && log->second.touches(range);
  }

  Logs read_, written_;
};

}  // namespace troupe::detail
