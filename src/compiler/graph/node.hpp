// A recording: its ops as nodes, and what is known of their storages.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/collective.hpp"
#include "core/fused.hpp"
#include "core/operand.hpp"
#include "core/region.hpp"

namespace troupe::detail {

/// An operand whose storage may be chosen for each run.
struct NodeOperand : Operand {
  static constexpr int fixed = -1;
  /// A worker's number stands for its arena. The parameters follow.
  int binding = fixed;
};

/// What a binding stands for in one run.
struct Binding {
  BufferSpec buffer{};
  /// Added to the recorded offsets, in bytes.
  Index shift = 0;
  /// A number is given instead of a tensor.
  bool is_number = false;
  op::Constant number{};
};

inline NodeOperand to_read(NodeOperand slot) {
  slot.access = Access::read;
  return slot;
}
/// These bytes of the same storage.
NodeOperand as_bytes(NodeOperand slot, Range range);

Operand resolve(const NodeOperand& slot, std::span<const Binding> bindings);

struct Node {
  enum class Kind : std::uint8_t {
    // These go into graphs.
    op,
    fused,
    region,
    /// Copies a small argument to where the other nodes read it, so that they need not change.
    argument,
    captured_launch,
    /// One worker's part of a collective, with only that worker's operands.
    captured_collective,
    // These run between graphs.
    launch,
    cross_worker,
    collective,
  };

  bool in_graph() const { return kind <= Kind::captured_collective; }
  bool is_meeting() const { return kind >= Kind::cross_worker; }
  /// A built-in op on device memory. The compiler rewrites no other node.
  bool is_plain() const;
  /// Null unless it is plain, and such an op.
  template <class Wanted>
  const Wanted* as() const {
    const Wanted* wanted = std::get_if<Wanted>(&op);
    return wanted != nullptr && is_plain() ? wanted : nullptr;
  }
  /// It now does the other one's work too.
  void absorb(const Node& other);
  /// Its kernels' parameters differ from run to run.
  bool varies() const {
    return kind == Kind::argument || draw >= 0 || index_limit >= 0 || is_latch();
  }
  /// It is a cast to a larger type.
  bool widens() const {
    return as<op::Copy>() != nullptr && size_of(operands[0].type) > size_of(operands[1].type);
  }
  bool is_latch() const { return std::holds_alternative<op::LatchFailure>(op); }
  /// What it draws from, in a run with these generators.
  Generator generator(std::span<const Generator> generators) const {
    if (draw < 0) return {};
    Generator own = generators[draw];
    own.offset += draw_offset;
    return own;
  }
  /// Those that take part, rising.
  std::vector<int> workers() const;

  Kind kind = Kind::op;
  const char* name = nullptr;
  /// The one that runs it.
  int worker = 0;
  /// The stream that it takes between graphs, if that is not the run's.
  std::optional<int> stream{};
  int blas_handle = 0;
  Index index_limit = -1;
  Op op{};
  std::shared_ptr<const op::Fused> fused{};
  std::shared_ptr<const op::Region> region{};
  CollectivePtr collective{};
  /// Which of the program's user functions it is.
  int function = -1;
  /// Which of the run's generators it draws from, and how far past its start.
  int draw = -1;
  std::uint64_t draw_offset = 0;
  std::vector<NodeOperand> operands{};
  /// The last operand is not the op's, but memory for a library to work in.
  bool has_workspace = false;
  /// It makes a value again, for a reader that comes right after it.
  bool is_repeat = false;
  /// Its result decides a comparison or a maximum, so it has to have the very bits of the op alone.
  bool is_exact = false;
  /// Which of the recording's meetings it is.
  int meeting = -1;
  /// If it stands for several recorded ops, their names.
  std::vector<const char*> parts{};
  /// The whole of each tensor that begins its life here.
  std::vector<NodeOperand> born{};
};

struct Recording {
  bool is_temporary(const Operand& operand) const {
    return temporaries.contains(operand.buffer.id);
  }
  /// All of a new temporary, to be written.
  NodeOperand make_temporary(int worker, const Shape& shape, DType type);

  int workers = 0;
  std::vector<Node> nodes{};
  /// The storages that the function made, and those of them that nothing else can reach.
  std::unordered_set<BufferId> made{}, temporaries{};
  /// Nobody needs what these held before a run, even if that fails. Until it overwrites a part of
  /// one, it may keep temporaries there.
  std::unordered_set<BufferId> lenders{};
  /// Each parameter's uses name a storage of their own. From its id to the parameter's number.
  std::unordered_map<BufferId, int> parameters{};
  std::function<BufferId()> new_id{};
  /// By worker: the memory that the nodes would have needed one by one, as they were recorded.
  /// Empty if they still are so.
  std::vector<std::size_t> plain_peaks{};
};

/// Each worker's nodes in order. A meeting is among them with only that worker's operands.
struct NodesByWorker {
  NodesByWorker(std::vector<Node> nodes, int workers);
  /// In one list again.
  std::vector<Node> joined() &&;

  std::vector<std::vector<Node>> own;
  /// By `Node::meeting`.
  std::vector<Node> meetings;
};

}  // namespace troupe::detail
