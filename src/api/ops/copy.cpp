// Copies within a worker and between workers.
#include <algorithm>

#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/channel_order.hpp"
#include "api/ops/float8.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/map.hpp"

namespace troupe {

using detail::Call;
using detail::Handles;
using detail::Index;
using detail::is_on_group;
using detail::map_parts;

namespace {

constexpr Index relay_bytes = Index{8} << 20;

// Without peer access the data goes down to pinned memory and up again. Two buffers take turns, so
// one piece goes up while the next comes down; the usual hazards keep them in step.
Tensor relay(const Call& receiver, const Tensor& from, const Tensor& flat_to) {
  const Call sender(receiver.name(), {&from});
  const Index count = from.count();
  const Tensor flat_from = sender.input(from, {count}, Call::Form::contiguous);
  const Index step = std::min(count, relay_bytes / static_cast<Index>(size_of(from.dtype())));
  const std::array buffers{sender.make({step}, from.dtype(), detail::Memory::pinned),
                           sender.make({step}, from.dtype(), detail::Memory::pinned)};
  for (Index begin = 0; begin < count; begin += step) {
    const Index end = std::min(count, begin + step);
    const Tensor buffer = slice(buffers[begin / step % 2], 0, 0, end - begin);
    sender.copy(buffer, slice(flat_from, 0, begin, end));
    receiver.copy(slice(flat_to, 0, begin, end), buffer);
  }
  return reshape(flat_to, from.shape());
}

// `call` runs on a worker that reaches `to`.
Tensor copy_any(const Call& call, const Tensor& to, Tensor from, bool to_is_new) {
  const detail::TensorState& source = Handles::of(from, call.name());
  if (source.storage->runtime.get() != &call.runtime()) {
    call.reject("the tensors belong to different runtimes; go through download and upload");
  }
  if (!source.layout.broadcast(to.shape())) {
    call.reject("{} does not broadcast to {}; reshape it first", detail::describe(from),
                to_string(to.shape()));
  }
  call.require_writable(to);
  if (to.count() == 0) return to;

  if (!from.is_pinned() && !call.runtime().peer_access(call.worker(), source.worker())) {
    // Pieces fail one by one, and a failed copy must leave what `to` held.
    const bool one_piece = from.count() * static_cast<Index>(size_of(from.dtype())) <= relay_bytes;
    if (to_is_new || (one_piece && to.is_contiguous() && to.dtype() == from.dtype() &&
                      to.count() == from.count())) {
      relay(call, from, reshape(to, {to.count()}));
      return to;
    }
    from = relay(call, from, call.make({from.count()}, from.dtype()));
  } else if (source.storage->closed_to_peers && from.worker().gpu() != to.worker().gpu() &&
             source.worker() != call.worker()) {
    // Its own worker moves it into troupe's memory, which peers can read.
    const Call owner(call.name(), {&from});
    const Tensor staged = owner.make(from.shape(), from.dtype());
    owner.copy(staged, from);
    from = staged;
  } else if (detail::may_overlap(to, from)) {
    const Tensor snapshot = call.make(from.shape(), from.dtype());
    call.copy(snapshot, from);
    from = snapshot;
  }
  call.copy(to, from.shape() == to.shape() ? from : broadcast_to(from, to.shape()));
  return to;
}

// The rule of every copy. The output gradient is converted, moved and summed as its input needs.
template <class Forward>
Tensor traced_copy(const char* name, const Tensor& to, const Tensor& from, const Forward& forward) {
  const bool has_gradient = from.defined() && detail::is_traced(from);
  detail::TracedOp op(name, {from}, {to});
  Tensor result = forward();
  if (has_gradient && is_float8(result.dtype())) detail::refuse_lost_gradient(Call(name, {&from}));
  op.finish({result}, {}, [is_alike = result.shape() == from.shape()](detail::Backward& back) {
    const std::optional<double> constant = back.constant();
    constant&& is_alike ? back.give(0, *constant) : back.give(0, back.output_gradient());
  });
  return result;
}

Tensor converted(const char* name, const Tensor& x, std::optional<DType> type) {
  if (is_on_group(x))
    return map_parts(x, [&](const Tensor& part) { return converted(name, part, type); });
  if (type && detail::has_channels_last(x))
    return detail::channels_to_front(converted(name, detail::channels_to_end(x), type));
  if (detail::is_tracing())
    return traced_copy(name, {}, x, [&] { return converted(name, x, type); });
  const Call call(name, {&x});
  Tensor result = call.make(x.shape(), type.value_or(x.dtype()));
  call.copy(result, x);
  return result;
}

Tensor copy_on_group(const Tensor& to, const Tensor& from) {
  const Call call("copy_", {&to, &from}, detail::or_on_group);
  if (detail::broadcast_shapes(from.shape(), to.shape()) != to.shape())
    call.reject("the source does not broadcast to {}; reshape it first", to_string(to.shape()));
  const Into out = into(to);
  return detail::PartsCall(call, {detail::Lineup::broadcast(&from, to.rank())}, {out})
      .run(out, [&](const auto& part) { return copy_(part(out).tensor(), part(from)); });
}

}  // namespace

Tensor copy_(const Tensor& to, const Tensor& from) {
  if (detail::any_on_group(to, from)) return copy_on_group(to, from);
  if (detail::is_tracing()) return traced_copy("copy_", to, from, [&] { return copy_(to, from); });
  // Every GPU reaches pinned memory, so the one that has the data sends it there.
  const bool push = to.defined() && from.defined() && to.is_pinned() && !from.is_pinned();
  return copy_any(push ? Call("copy_", {&from, &to}) : Call("copy_", {&to}), to, from, false);
}

Tensor Tensor::to(const Worker& worker) const {
  if (is_on_group()) return detail::bring_to(*this, worker);
  if (detail::is_tracing()) return traced_copy("to", {}, *this, [&] { return to(worker); });
  const Call call("to", worker);
  return copy_any(call, call.make(Handles::of(*this, "to").layout.shape, dtype()), *this, true);
}

Tensor clone(const Tensor& x) { return converted("clone", x, std::nullopt); }
Tensor cast(const Tensor& x, DType type) { return converted("cast", x, type); }

Tensor contiguous(const Tensor& x) {
  const Call call("contiguous", {&x}, detail::or_on_group);
  return x.is_contiguous() ? x : converted(call.name(), x, std::nullopt);
}

Tensor fill_(const Tensor& x, Scalar value) {
  if (is_on_group(x)) {
    for (const Tensor& part : detail::parts_of(x)) fill_(part, value);
    return x;
  }
  if (detail::is_tracing()) {
    detail::TracedOp op("fill_", {}, {x});
    op.finish({fill_(x, value)}, {}, nullptr);
    return x;
  }
  const Call call("fill_", {&x});
  call.require_writable(x);
  return detail::fill(call, x, value);
}

Tensor empty_like(const Tensor& x) {
  if (is_on_group(x)) return map_parts(x, empty_like);
  const Call call("empty_like", {&x});
  return call.make(x.shape(), x.dtype());
}

}  // namespace troupe
