// What every op does: check its operands, make its outputs, and send commands.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include <fmt/core.h>

#include "api/send/group_tensor.hpp"

namespace troupe::detail {

/// A tensor as one command uses it.
struct Use {
  const Tensor* tensor = nullptr;
  Access access = Access::read;
  /// The tensor's own if null.
  const Layout* layout = nullptr;
};
inline Use reading(const Tensor& tensor) { return {&tensor, Access::read}; }
inline Use writing(const Tensor& tensor) { return {&tensor, Access::write}; }
inline Use updating(const Tensor& tensor) { return {&tensor, Access::update}; }

Operand operand_of(const Use& use);
/// See `Storage::is_held`.
void refuse_if_held(const char* name, const Tensor& tensor);

/// One of a built-in op's tensors. The op itself says whether it is read or written.
struct OpTensor {
  OpTensor() = default;
  OpTensor(const Tensor& tensor, const Layout* layout = nullptr)
      : tensor(&tensor), layout(layout) {}

  const Tensor* tensor = nullptr;
  /// The tensor's own if null.
  const Layout* layout = nullptr;
};

/// An op's result. A kernel writes `target`. That is a view of `result`, or if the kernel cannot
/// write that, a temporary, and then the output is `staged`.
struct Output {
  Tensor result;
  Tensor target;
  bool staged = false;
};

/// One call of a public op. It lives on the caller's stack and refers to the op's arguments.
class Call {
 public:
  /// For an op with no tensors.
  Call(const char* name, const Worker& worker);
  /// Null pointers are left out. The op runs on the worker of the first tensor that is not pinned.
  /// Throws if they are undefined or cannot be used together.
  Call(const char* name, std::initializer_list<const Tensor*> inputs,
       std::initializer_list<const Into*> outputs = {})
      : Call(name, std::span(inputs), outputs) {}
  Call(const char* name, std::span<const Tensor* const> inputs,
       std::initializer_list<const Into*> outputs = {});

  /// For checking arguments that may all be on one group, by their whole shapes. Throws if only
  /// some are. Its worker is then the first member.
  struct OrOnGroup {};
  Call(const char* name, std::initializer_list<const Tensor*> operands, OrOnGroup tag)
      : Call(name, std::span(operands), tag) {}
  Call(const char* name, std::span<const Tensor* const> given, OrOnGroup tag);

  const char* name() const { return name_; }
  int worker() const { return worker_; }
  RuntimeState& runtime() const { return **runtime_; }
  const RuntimePtr& runtime_handle() const { return *runtime_; }
  /// The calling thread's, checked against this runtime.
  const ThreadChoices& choices() const;
  /// Set if the op is to be recorded rather than sent.
  Recorder* recorder() const { return choices_.recorder; }
  /// See `RuntimeState::take_counters`. They are for the next op that is sent.
  Generator take_counters(Generator* generator, std::uint64_t counters) const;

  /// Throws `invalid_argument`, with the op's name before the message and its operands after.
  template <class... Arguments>
  [[noreturn]] void reject(fmt::format_string<Arguments...> why, Arguments&&... arguments) const {
    reject_with(fmt::format(why, std::forward<Arguments>(arguments)...));
  }
  /// Turns a negative axis into a plain one, and checks it.
  int axis(int axis, int rank) const;
  /// The same for several, which it sorts, greatest first.
  std::vector<int> distinct_axes(std::span<const int> axes, int rank) const;
  void require_floating(const Tensor& tensor) const;
  /// Refuses the 8-bit floats.
  void require_arithmetic(const Tensor& tensor) const;
  void require_indices(const Tensor& tensor) const;
  void require_same_type(const Tensor& a, const Tensor& b) const;
  void require_shape(const Tensor& tensor, const Shape& shape, const char* what) const;
  void require_writable(const Tensor& tensor) const;
  /// Throws unless the op may use this tensor where it runs.
  void require_nearby(const Tensor& tensor) const;
  /// The number of bytes, checked for overflow.
  std::size_t bytes_of(const Shape& shape, DType type) const;

  Tensor make(const Shape& shape, DType type, Memory memory = Memory::device) const;
  /// The tensor of `into`, checked, or else a new one.
  Tensor result(const Into& into, const Shape& shape, DType type) const;

  /// The same for a sum of many terms. For a half type, `into` may also be f32.
  Tensor total(const Into& into, const Shape& shape, DType type) const;
  /// [rows, columns] of a floating tensor. With an output gradient, it checks that this has its
  /// shape and type.
  Shape rows_of(const Tensor& x) const;
  Shape rows_of(const Tensor& dy, const Tensor& x) const;

  /// The forms in which kernels want their operands.
  enum class Form : std::uint8_t { contiguous, adjacent_columns, strided, matrices };
  /// `tensor` under `shape`, in that form: a view if it can be, or else a copy.
  Tensor input(const Tensor& tensor, const Shape& shape, Form form) const;
  /// Likewise for a result. It is also staged if it overlaps one of the op's inputs.
  Output output(const Tensor& result, const Shape& shape, Form form) const;
  bool overlaps_input(const Tensor& result) const;
  /// Copies a staged output to its result, and returns that.
  Tensor finish(const Output& output) const;

  /// Sends a built-in op, with its tensors in the order that core/op.hpp gives. `index_limit` is as
  /// in `Command`.
  void run(const Op& op, std::initializer_list<OpTensor> tensors, Index index_limit = -1) const {
    run(op, std::span(tensors), index_limit);
  }
  void run(const Op& op, std::span<const OpTensor> tensors, Index index_limit = -1) const;
  /// Sends a copy between tensors of one shape that do not overlap.
  void copy(const Tensor& to, const Tensor& from) const;

  /// A command on the calling thread's stream. See `leave_recording`.
  Command command(std::span<const Use> uses = {}) const;
  void send(Command&& command) const { runtime().shared.inbox(worker_).send(std::move(command)); }
  /// Sends a task, with one operand or none.
  void send(std::shared_ptr<Task> task, std::optional<Use> use = std::nullopt,
            std::size_t bytes = 0) const;

 private:
  void admit(const Tensor& tensor);
  void list(const Tensor& operand);
  /// Inputs first.
  std::span<const Tensor* const> operands() const {
    return many_.empty() ? std::span(few_).first(operand_count_) : std::span(many_);
  }
  [[noreturn]] void reject_with(const std::string& why) const;

  const char* name_;
  const ThreadChoices& choices_ = thread_choices();
  const RuntimePtr* runtime_ = nullptr;
  int worker_ = 0;
  /// A tensor in device memory has decided the worker.
  bool placed_ = false;
  /// The operands have several owners.
  bool scattered_ = false;
  /// `many_` holds all the operands once `few_` is too small, so a usual op allocates nothing.
  std::array<const Tensor*, 8> few_{};
  std::vector<const Tensor*> many_;
  std::size_t input_count_ = 0;
  std::size_t operand_count_ = 0;
};

inline constexpr Call::OrOnGroup or_on_group;

inline const Tensor* if_defined(const Tensor& tensor) {
  return tensor.defined() ? &tensor : nullptr;
}
inline const Tensor* if_defined(const Into& out) { return if_defined(out.tensor()); }
/// The type that statistics of a floating tensor have.
inline DType wide_type(const Tensor& x) {
  return x.dtype() == DType::f64 ? DType::f64 : DType::f32;
}
/// Whether sums of `terms` may be kept in `total`: the same type, or f32 for a half type.
inline bool holds_sums_of(DType total, DType terms) {
  return total == terms || (total == DType::f32 && (terms == DType::f16 || terms == DType::bf16));
}

/// "f32[2, 3] on worker 0".
std::string describe(const Tensor& tensor);
/// Whether their ranges in one storage meet.
bool may_overlap(const Tensor& a, const Tensor& b);
/// The shape without its last axis, and that axis's size, as [rows, columns].
Shape as_rows(const Shape& shape);
/// NumPy's rule.
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);
/// In rising order, without repeats.
std::vector<int> sorted_once(std::vector<int> workers);
/// The axes [first, last).
Shape axes_of(const Shape& shape, int first, int last);
/// [the axes before `axis`, that axis, those after it].
Shape around_axis(const Shape& shape, int axis);

}  // namespace troupe::detail
