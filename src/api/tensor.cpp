// A tensor's description, and bringing its values to the host.

#include <troupe/ops/copy.hpp>
#include <troupe/tensor.hpp>

#include "actors/commands/tasks.hpp"
#include "api/internal.hpp"
#include "api/ops/group_rules.hpp"
#include "api/send/observer.hpp"
#include "api/send/trace_mark.hpp"
#include "core/physical_memory.hpp"

namespace troupe {

using detail::Call;
using detail::Handles;

namespace {

// It needs no `Call`, because a description can be read after the runtime has gone.
int checked_axis(const char* name, const Tensor& tensor, int axis) {
  const int rank = tensor.rank();
  if (axis >= -rank && axis < rank) return axis < 0 ? axis + rank : axis;
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: {} has no axis {}", name, detail::describe(tensor), axis));
}

void require_host_type(const Call& call, DType stored, DType asked) {
  if (asked != stored && (stored != DType::boolean || asked != DType::u8)) {
    call.reject("the tensor holds {}, not {}; convert it with cast first", to_string(stored),
                to_string(asked));
  }
}

void refuse_if_differentiated(const Call& call, const Tensor& tensor) {
  const auto is_constant = [](const Tensor& part) {
    const std::uint64_t mark = detail::TraceMark::of(Handles::of(part));
    return mark == 0 || (mark & detail::TraceMark::constant) != 0;
  };
  if (std::ranges::all_of(detail::parts_of(tensor), is_constant)) return;
  call.reject(
      "the tensor is being differentiated, and no gradient can come back from the host; "
      "give it a stop_gradient, or use with_gradient");
}

// A stretch at a time, through a worker that holds some of it.
detail::SignalPtr download_split(const Call& call, const Tensor& x, std::byte* to,
                                 const std::shared_ptr<void>& owner) {
  const auto stretches = detail::stretches_of(contiguous(x));
  detail::SignalPtr signal = call.runtime().shared.make_signal(static_cast<int>(stretches.size()));
  for (const auto& [first, stretch] : stretches) {
    const Tensor piece =
        stretch.to(std::ranges::max(detail::parts_of(stretch), {}, &Tensor::count).worker());
    Call(call.name(), {&piece})
        .send(detail::make_download(to + (first * size_of(x.dtype())), owner,
                                    detail::Signal::part_of(signal)),
              detail::reading(piece), call.bytes_of(piece.shape(), x.dtype()));
  }
  return signal;
}

}  // namespace

const Shape& Tensor::shape() const { return Handles::of_any(*this).layout.shape; }
std::int64_t Tensor::size(int axis) const { return shape()[checked_axis("size", *this, axis)]; }
std::int64_t Tensor::stride(int axis) const {
  return Handles::of(*this, "stride").layout.strides[checked_axis("stride", *this, axis)];
}
std::int64_t Tensor::offset() const { return Handles::of(*this, "offset").layout.offset; }
DType Tensor::dtype() const { return Handles::of_any(*this).type; }
bool Tensor::is_contiguous() const {
  return std::ranges::all_of(detail::parts_of(*this), [](const Tensor& part) {
    return detail::layout_of(part).contiguous();
  });
}
bool Tensor::is_pinned() const {
  return Handles::of(detail::parts_of(*this)[0]).storage->spec.memory == detail::Memory::pinned;
}

Tensor Tensor::as_read_only() const {
  return detail::read_only(*this,
                           "a read-only view, or a copy that stands for a view; write the tensor "
                           "that it comes from, or a clone");
}
bool Tensor::is_read_only() const {
  return Handles::of(detail::parts_of(*this)[0]).read_only != nullptr;
}

Worker Tensor::worker() const {
  if (is_on_group()) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("worker: {} has no one worker; use `group`, as in x.group().arange(8), "
                            "or bring it to one with `to`",
                            detail::describe(*this)));
  }
  const detail::TensorState& state = Handles::of(*this);
  return Handles::worker(state.storage->runtime, state.worker());
}

bool Tensor::is_on_group() const { return Handles::of_any(*this).storage == nullptr; }

Group Tensor::group() const {
  return is_on_group() ? detail::placement_of(*this).group : Group(worker());
}

std::optional<int> Tensor::split_axis() const {
  if (!is_on_group() || detail::is_replicated(*this)) return std::nullopt;
  return detail::placement_of(*this).axis;
}

Tensors Tensor::parts() const {
  Tensors all = detail::parts_of(Tensors{*this});
  if (!is_on_group() || split_axis() || is_read_only()) return all;
  for (Tensor& part : all)
    part = detail::read_only(part, "one copy of a replicated tensor; write that tensor itself");
  return all;
}

Tensor Tensor::as_constant() const { return detail::as_constant(*this); }

void Tensor::check_download(const char* name, DType type, std::int64_t count) const {
  const Call call(name, {this}, detail::or_on_group);
  refuse_if_differentiated(call, *this);
  require_host_type(call, dtype(), type);
  if (count != this->count()) {
    call.reject("the tensor has {} elements, but there is room for {}", this->count(), count);
  }
}

void Tensor::make_room_on_host(const std::function<void()>& allocate) const {
  try {
    if (count() * size_of(dtype()) > detail::physical_memory()) throw std::bad_alloc();
    allocate();
  } catch (const std::exception&) {
    throw Error(ErrorCode::out_of_memory,
                fmt::format("download: the host has no room for {}; download it in slices",
                            detail::describe(*this)));
  }
}

std::shared_ptr<detail::Signal> Tensor::send_download(void* to, std::shared_ptr<void> owner) const {
  const detail::TracingPause pause;
  if (split_axis() && count() != 0) {
    return download_split(Call("download", {this}, detail::or_on_group), *this,
                          static_cast<std::byte*>(to), owner);
  }
  const Tensor& own = detail::parts_of(*this)[0];
  const Call call("download", {&own});
  const Tensor source = call.input(own, own.shape(), Call::Form::contiguous);
  const std::size_t held = owner ? call.bytes_of(shape(), dtype()) : 0;
  detail::SignalPtr signal = call.runtime().shared.make_signal();
  call.send(detail::make_download(static_cast<std::byte*>(to), std::move(owner), signal),
            detail::reading(source), held);
  return signal;
}

std::shared_ptr<detail::Signal> Tensor::send_host_access(DType type,
                                                         std::function<void(void*)> use) const {
  const Call call("host_data", {this});
  refuse_if_differentiated(call, *this);
  if (!is_pinned()) call.reject("the tensor is not pinned; use download, or Worker::empty_pinned");
  if (!is_contiguous()) call.reject("the view is not contiguous; take it of the whole tensor");
  require_host_type(call, dtype(), type);
  detail::SignalPtr signal = call.runtime().shared.make_signal();
  call.send(detail::make_host_access(std::move(use), signal), detail::updating(*this));
  return signal;
}

Future<HostArray> Tensor::download() const {
  check_download("download", dtype(), count());
  const auto array = std::make_shared<HostArray>();
  make_room_on_host([&] { *array = HostArray(shape(), dtype()); });
  return detail::make_future(send_download(array->bytes().data(), array), array);
}

Future<std::span<std::byte>> Tensor::host_bytes() const {
  const auto data = std::make_shared<std::span<std::byte>>();
  const auto point = [data, size = count() * size_of(dtype())](void* first) {
    *data = {static_cast<std::byte*>(first), size};
  };
  return detail::make_future(send_host_access(dtype(), point), data);
}

Future<Tensors> when_ready(Tensors tensors) {
  if (tensors.empty()) throw Error(ErrorCode::invalid_argument, "when_ready: there are no tensors");
  const Tensors parts = detail::parts_of(tensors);
  for (const Tensor& tensor : parts) Handles::of(tensor, "when_ready");
  const detail::SignalPtr signal =
      Handles::of(parts[0]).storage->runtime->shared.make_signal(static_cast<int>(parts.size()));
  for (const Tensor& tensor : parts) {
    detail::SignalPtr part = parts.size() == 1 ? signal : detail::Signal::part_of(signal);
    const Tensor constant = detail::as_constant(tensor);
    Call("when_ready", {&constant})
        .send(detail::make_host_access(nullptr, std::move(part)), detail::reading(tensor));
  }
  return detail::make_future(signal, std::make_shared<Tensors>(std::move(tensors)));
}

Future<ClearedError> Tensor::clear_error() const {
  const Call call("clear_error", {this}, detail::or_on_group);
  struct Reports : ClearedError {
    std::mutex mutex;
  };
  const auto result = std::make_shared<Reports>();
  const auto report = [result](const Error* error, bool intact) {
    const std::lock_guard lock(result->mutex);
    if (error != nullptr && !result->error) result->error = *error;
    result->intact = result->intact && intact;
  };
  const std::span parts = detail::parts_of(*this);
  detail::SignalPtr signal = call.runtime().shared.make_signal(static_cast<int>(parts.size()));
  for (const Tensor& part : parts) {
    Call(call.name(), {&part})
        .send(detail::make_clear_error(report, detail::Signal::part_of(signal)),
              detail::reading(part));
  }
  return detail::make_future<ClearedError>(std::move(signal), result);
}

Into into(Tensor tensor) {
  Handles::of_any(tensor, "into");
  Into result;
  result.tensor_ = std::move(tensor);
  return result;
}

}  // namespace troupe
