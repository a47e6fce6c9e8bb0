// Checks, staging and sending, shared by all ops.
#include "api/send/call.hpp"

#include <algorithm>

#include "actors/commands/tasks.hpp"
#include "api/send/model_watch.hpp"
#include "api/send/observer.hpp"
#include "api/send/recorder.hpp"
#include "api/send/trace_mark.hpp"
#include "core/matrix.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {
namespace {

// Far beyond any memory, and far enough below 2^63 that sums and roundings of sizes cannot wrap.
constexpr Index max_bytes = Index{1} << 56;
// In an error message.
constexpr std::size_t most_described = 10;

std::optional<Layout> in_form(const Tensor& tensor, const Shape& shape, Call::Form form) {
  std::optional<Layout> layout = layout_of(tensor).reshaped(shape);
  if (!layout) return std::nullopt;
  const int last = shape.rank() - 1;
  bool fits = true;
  if (form == Call::Form::contiguous) {
    fits = layout->contiguous();
  } else if (form == Call::Form::adjacent_columns) {
    fits = shape[last] <= 1 || layout->strides[last] == 1;
  } else if (form == Call::Form::matrices) {
    // A product reads its operands many times, which host memory is too slow for.
    fits = as_blas_matrix(*layout).has_value() && !tensor.is_pinned();
  }
  return fits ? layout : std::nullopt;
}

[[noreturn]] void refuse_stand_in() {
  throw Error(ErrorCode::invalid_argument,
              "GenerationServer: with fp8, a weight that one token only multiplies by is kept in 8 "
              "bits, so nothing else can read it; use each in one way for any number of tokens");
}

void add_operand(Command& command, const Use& use) {
  const TensorState& state = Handles::of(*use.tensor);
  if (state.storage->narrowed) refuse_stand_in();
  if (state.storage->is_held.load(std::memory_order_relaxed))
    refuse_if_held(command.name, *use.tensor);
  state.storage->note_named();
  if (use.access != Access::read) count_write(*state.storage);
  command.operands.push_back(state.storage->spec, state.type, use.access,
                             use.layout != nullptr ? *use.layout : state.layout);
}

// Any other kernel would take them for integers. The identity is how a tensor is filled.
bool takes_float8(const Op& op) {
  const auto is = [&]<class... Kinds>(Kinds... /*kinds*/) {
    return (std::holds_alternative<Kinds>(op) || ...);
  };
  const auto* map = std::get_if<op::Map>(&op);
  return map != nullptr ? map->formula == kernels::Formulas::id<kernels::formula::Identity>()
                        : is(op::Copy{}, op::GatherRows{}, op::GatherAlong{}, op::Float8Cast{},
                             op::Quantize{}, op::ScaledMatmul{}, op::Matmul{});
}

}  // namespace

Call::Call(const char* name, const Worker& worker)
    : name_(name), runtime_(&Handles::of(worker)), worker_(worker.index()) {
  runtime().check_running(name);
}

Call::Call(const char* name, std::span<const Tensor* const> inputs,
           std::initializer_list<const Into*> outputs)
    : name_(name) {
  for (const Tensor* input : inputs) {
    if (input != nullptr) admit(*input);
  }
  input_count_ = operand_count_;
  for (const Into* output : outputs) {
    if (output->tensor().defined()) admit(output->tensor());
  }
  if (runtime_ == nullptr) reject("at least one operand must be a tensor");
  runtime().check_running(name);
  if (!scattered_) return;
  for (const Tensor* operand : operands()) require_nearby(*operand);
}

Call::Call(const char* name, std::span<const Tensor* const> given, OrOnGroup /*tag*/)
    : name_(name) {
  const auto found = std::ranges::find_if(given, [](const Tensor* x) { return is_on_group(x); });
  for (const Tensor* operand : given) {
    if (operand == nullptr) continue;
    Handles::of_any(*operand, name);
    found != given.end() ? list(*operand) : admit(*operand);
  }
  input_count_ = operand_count_;
  if (found != given.end()) {
    const TensorState& first = Handles::of(parts_of(**found)[0]);
    runtime_ = &first.storage->runtime;
    worker_ = first.worker();
  }
  runtime().check_running(name);
  if (found == given.end()) return;
  for (const Tensor* operand : operands()) {
    if (!is_on_group(operand)) {
      reject(
          "{} is beside a tensor on a group; put it there with replicate or distribute, or make it "
          "there, as in x.group().arange(8)",
          describe(*operand));
    }
    if (placement_of(*operand).group != placement_of(**found).group)
      reject("the operands are on different groups; move one with replicate or distribute");
  }
}

void Call::admit(const Tensor& tensor) {
  const TensorState& state = Handles::of(tensor, name_);
  if (TraceMark::is_of_another(state, choices_.trace)) {
    reject(
        "another thread is differentiating {}, and would not see this op; send it from that "
        "thread, or give it a stop_gradient",
        describe(tensor));
  }
  scattered_ = scattered_ || (runtime_ != nullptr &&
                              (*runtime_ != state.storage->runtime || worker_ != state.worker()));
  const bool on_device = state.storage->spec.memory == Memory::device;
  if (runtime_ == nullptr || (on_device && !placed_)) {
    runtime_ = &state.storage->runtime;
    worker_ = state.worker();
    placed_ = on_device;
  }
  list(tensor);
}

void Call::list(const Tensor& operand) {
  if (operand_count_ == few_.size()) many_.assign(few_.begin(), few_.end());
  (operand_count_ < few_.size() ? few_[operand_count_] : many_.emplace_back()) = &operand;
  ++operand_count_;
}

void Call::reject_with(const std::string& why) const {
  std::string message = fmt::format("{}: {}", name_, why);
  for (std::size_t i = 0; i < std::min(operand_count_, most_described); ++i) {
    message += (i == 0 ? " (operands: " : ", ") + describe(*operands()[i]);
  }
  if (operand_count_ > most_described)
    message += fmt::format(", and {} more", operand_count_ - most_described);
  throw Error(ErrorCode::invalid_argument, operand_count_ == 0 ? message : message + ")");
}

int Call::axis(int axis, int rank) const {
  if (rank == 0) reject("a scalar has no axis {}", axis);
  if (axis < -rank || axis >= rank)
    reject("there is no axis {}; use {} to {}", axis, -rank, rank - 1);
  return axis < 0 ? axis + rank : axis;
}

std::vector<int> Call::distinct_axes(std::span<const int> axes, int rank) const {
  std::vector<int> plain;
  for (const int each : axes) plain.push_back(axis(each, rank));
  std::ranges::sort(plain, std::greater());
  if (const auto twice = std::ranges::adjacent_find(plain); twice != plain.end())
    reject("list axis {} only once", *twice);
  return plain;
}

void Call::require_floating(const Tensor& tensor) const {
  require_arithmetic(tensor);
  if (!is_floating(tensor.dtype())) {
    reject("it needs a floating type, not {}; convert with cast", to_string(tensor.dtype()));
  }
}

void Call::require_arithmetic(const Tensor& tensor) const {
  if (is_float8(tensor.dtype())) {
    reject("{} is only for storage and scaled_matmul; convert with cast",
           to_string(tensor.dtype()));
  }
}

void Call::require_indices(const Tensor& tensor) const {
  if (!is_integer(tensor.dtype())) {
    reject("indices need an integer type, not {}; convert with cast", to_string(tensor.dtype()));
  }
}

void Call::require_same_type(const Tensor& a, const Tensor& b) const {
  if (a.dtype() != b.dtype()) {
    reject("the types {} and {} differ; convert one with cast", to_string(a.dtype()),
           to_string(b.dtype()));
  }
}

void Call::require_shape(const Tensor& tensor, const Shape& shape, const char* what) const {
  if (tensor.shape() != shape) {
    reject("{} must have shape {}, not {}", what, to_string(shape), to_string(tensor.shape()));
  }
}

void Call::require_writable(const Tensor& tensor) const {
  if (const char* why = Handles::of(tensor).read_only) reject("the output is {}", why);
  if (const auto& wrapped = Handles::of(tensor).storage->wrapped;
      wrapped && wrapped->overlaps_another()) {
    reject(
        "the output's memory is wrapped twice, and ops on the two tensors would have no order; "
        "drop the other tensor, or wrap the memory once and take views");
  }
  if (layout_of(tensor).repeats()) {
    reject("the output is a broadcast view, whose elements share memory; write to a clone");
  }
}

void Call::require_nearby(const Tensor& tensor) const {
  const TensorState& state = Handles::of(tensor, name_);
  if (state.storage->runtime != *runtime_) reject("the operands belong to different runtimes");
  const int owner = state.worker();
  if (owner == worker_ || tensor.is_pinned()) return;
  if (!runtime().peer_kernels) {
    reject("the operands are on workers {} and {}; move one with Tensor::to", worker_, owner);
  }
  if (!runtime().peer_access(worker_, owner)) {
    reject("worker {} has no peer access to worker {}; move the operand with Tensor::to", worker_,
           owner);
  }
}

std::size_t Call::bytes_of(const Shape& shape, DType type) const {
  if (type > last_type) reject("{} is not a DType", static_cast<int>(type));
  auto bytes = static_cast<Index>(size_of(type));
  for (const Index size : shape) {
    if (size < 0) reject("the shape {} has a negative size", to_string(shape));
    // The other sizes of an empty shape still make strides.
    if (__builtin_mul_overflow(bytes, std::max<Index>(size, 1), &bytes) || bytes > max_bytes) {
      reject("the shape {} is too large: its size overflows", to_string(shape));
    }
  }
  return shape.count() == 0 ? 0 : bytes;
}

Tensor Call::make(const Shape& shape, DType type, Memory memory) const {
  const BufferSpec spec{runtime().next_buffer.fetch_add(1, std::memory_order_relaxed),
                        bytes_of(shape, type), worker_, memory};
  if (recorder() != nullptr) recorder()->recording.made.insert(spec.id);
  Tensor made = Handles::tensor(*runtime_, spec, type, shape);
  if (choices_.observer != nullptr) choices_.observer->note_made(made);
  return made;
}

Tensor Call::result(const Into& into, const Shape& shape, DType type) const {
  const Tensor& given = into.tensor();
  if (!given.defined()) return make(shape, type);
  require_shape(given, shape, "the output");
  if (given.dtype() != type) {
    reject("the output must have type {}, not {}; convert afterwards with copy_", to_string(type),
           to_string(given.dtype()));
  }
  require_writable(given);
  for (const Tensor* other : operands().subspan(input_count_)) {
    if (other != &given && may_overlap(*other, given) &&
        !layout_of(*other).interleaves(layout_of(given)))
      reject("the outputs must not overlap");
  }
  return given;
}

Tensor Call::total(const Into& into, const Shape& shape, DType type) const {
  const bool widens = into.tensor().defined() && holds_sums_of(into.tensor().dtype(), type);
  return result(into, shape, widens ? into.tensor().dtype() : type);
}

Shape Call::rows_of(const Tensor& x) const {
  require_floating(x);
  axis(-1, x.rank());
  return as_rows(x.shape());
}

Shape Call::rows_of(const Tensor& dy, const Tensor& x) const {
  require_same_type(dy, x);
  require_shape(dy, x.shape(), "the output gradient");
  return rows_of(x);
}

Tensor Call::input(const Tensor& tensor, const Shape& shape, Form form) const {
  if (const auto layout = in_form(tensor, shape, form)) {
    return shape == tensor.shape() ? tensor : view_of(tensor, *layout);
  }
  const Tensor packed = make(tensor.shape(), tensor.dtype());
  copy(packed, tensor);
  return view_of(packed, Layout::row_major(shape));
}

bool Call::overlaps_input(const Tensor& result) const {
  return std::ranges::any_of(operands().first(input_count_),
                             [&](const Tensor* input) { return may_overlap(*input, result); });
}

Output Call::output(const Tensor& result, const Shape& shape, Form form) const {
  const auto layout = in_form(result, shape, form);
  if (!layout || overlaps_input(result)) return {result, make(shape, result.dtype()), true};
  return {result, shape == result.shape() ? result : view_of(result, *layout)};
}

Tensor Call::finish(const Output& output) const {
  if (output.staged) {
    copy(output.result, view_of(output.target, Layout::row_major(output.result.shape())));
  }
  return output.result;
}

const ThreadChoices& Call::choices() const {
  // The guards checked these against some runtime, which may have been another.
  if (choices_.stream >= runtime().streams.load(std::memory_order_relaxed)) {
    reject("the current stream, {}, does not exist here; call reserve_streams", choices_.stream);
  }
  if (choices_.blas_handle >= runtime().blas_handles.load(std::memory_order_relaxed)) {
    reject("the current BLAS handle, {}, does not exist here; call reserve_blas_handles",
           choices_.blas_handle);
  }
  return choices_;
}

Generator Call::take_counters(Generator* generator, std::uint64_t counters) const {
  const bool holds = recorder() != nullptr && recorder()->holds();
  if (recorder() != nullptr && !holds && choices_.model == nullptr) {
    recorder()->add_draw(worker_, generator, counters);
    return {};
  }
  DrawSource source{.worker = worker_, .end = static_cast<Index>(counters)};
  if (generator != nullptr) {
    if (choices_.model != nullptr) {
      choices_.model->note_draw(*generator);
    } else {
      source.worker = -1;
    }
    source.start = runtime().take_counters(worker_, generator, counters);
  }
  const Generator taken = recorder() == nullptr || holds ? source.take(runtime(), 0) : Generator{};
  if (recorder() != nullptr) recorder()->add_draw(source, taken);
  return taken;
}

Command Call::command(std::span<const Use> uses) const {
  if (recorder() != nullptr) leave_recording(name_);
  if (choices_.observer != nullptr) choices_.observer->note_task(name_, uses);
  Command command;
  command.name = name_;
  command.stream = choices().stream;
  command.blas_handle = choices_.blas_handle;
  command.is_private = choices_.is_private;
  for (const Use& use : uses) add_operand(command, use);
  return command;
}

void Call::run(const Op& op, std::span<const OpTensor> tensors, Index index_limit) const {
  for (const OpTensor& each : tensors) {
    if (is_float8(Handles::of(*each.tensor).type) && !takes_float8(op))
      require_arithmetic(*each.tensor);
  }
  const auto owner = [](const OpTensor& each) { return Handles::of(*each.tensor).worker(); };
  const bool local =
      std::ranges::all_of(tensors, [&](const OpTensor& each) { return owner(each) == worker_; });
  const auto use = [&, outputs = outputs_of(op)](std::size_t i) {
    return Use{tensors[i].tensor, access_of(outputs, i), tensors[i].layout};
  };
  if (recorder() != nullptr || choices_.observer != nullptr) {
    std::vector<Use> uses(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) uses[i] = use(i);
    if (choices_.observer != nullptr) choices_.observer->note_op(*this, op, uses, index_limit);
    const Node::Kind kind = local ? Node::Kind::op : Node::Kind::cross_worker;
    if (recorder() != nullptr)
      return recorder()->add(*this, {.kind = kind, .index_limit = index_limit, .op = op}, uses);
  }
  Command built = command();
  for (std::size_t i = 0; i < tensors.size(); ++i) add_operand(built, use(i));
  built.op = op;
  built.index_limit = index_limit;
  if (local) return send(std::move(built));
  std::vector<int> workers{worker_};
  for (const OpTensor& each : tensors) workers.push_back(owner(each));
  workers = sorted_once(std::move(workers));
  built.task = make_cross_worker_op(workers, worker_);
  runtime().shared.send_to_all(workers, built);
}

void Call::copy(const Tensor& to, const Tensor& from) const {
  if (to.count() == 0) return;
  const DType out = Handles::of(to).type, in = Handles::of(from).type;
  if (out == in || (!is_float8(out) && !is_float8(in))) return run(op::Copy{}, {to, from});
  const Output converted = output(to, to.shape(), Form::contiguous);
  run(op::Float8Cast{}, {converted.target, input(from, to.shape(), Form::contiguous)});
  finish(converted);
}

void Call::send(std::shared_ptr<Task> task, std::optional<Use> use, std::size_t bytes) const {
  Command built = use ? command({&*use, 1}) : command();
  built.task = std::move(task);
  built.bytes = bytes;
  send(std::move(built));
}

void refuse_if_held(const char* name, const Tensor& tensor) {
  if (!Handles::of(tensor).storage->is_held) return;
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format("{}: {} has no values yet, since another thread is recording the function "
                  "that makes it; use it on that thread, or after the call",
                  name, describe(tensor)));
}

Operand operand_of(const Use& use) {
  const TensorState& state = Handles::of(*use.tensor);
  if (state.storage->narrowed) refuse_stand_in();
  return {state.storage->spec, state.type, use.access,
          use.layout != nullptr ? *use.layout : state.layout};
}

std::string describe(const Tensor& tensor) {
  if (is_on_group(tensor)) {
    return fmt::format("{}{} {}", to_string(tensor.dtype()), to_string(tensor.shape()),
                       describe(placement_of(tensor)));
  }
  return fmt::format("{}{}{} on worker {}", tensor.is_pinned() ? "pinned " : "",
                     to_string(tensor.dtype()), to_string(tensor.shape()),
                     Handles::of(tensor).worker());
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const TensorState& first = Handles::of(a);
  const TensorState& second = Handles::of(b);
  return first.storage == second.storage &&
         first.layout.range(first.type).overlaps(second.layout.range(second.type));
}

std::vector<int> sorted_once(std::vector<int> workers) {
  std::ranges::sort(workers);
  workers.erase(std::unique(workers.begin(), workers.end()), workers.end());
  return workers;
}

Shape axes_of(const Shape& shape, int first, int last) {
  return Shape(std::span(shape.begin() + first, shape.begin() + last));
}

Shape around_axis(const Shape& shape, int axis) {
  return {axes_of(shape, 0, axis).count(), shape[axis],
          axes_of(shape, axis + 1, shape.rank()).count()};
}

Shape as_rows(const Shape& shape) {
  const int last = shape.rank() - 1;
  return {axes_of(shape, 0, last).count(), shape[last]};
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.rank() >= b.rank() ? a : b;
  const Shape& shorter = a.rank() >= b.rank() ? b : a;
  const int added = result.rank() - shorter.rank();
  for (int axis = 0; axis < shorter.rank(); ++axis) {
    Index& size = result[added + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) return std::nullopt;
  }
  return result;
}

}  // namespace troupe::detail
