// Checks and sends a rotary embedding, or its gradient, which turns the other way.
#include <cmath>

#include <troupe/ops/attention.hpp>
#include <troupe/ops/views.hpp>

#include "api/send/call.hpp"

namespace troupe {
namespace {

using detail::Call;

Tensor turn(const char* name, const Tensor& x, const Tensor& positions,
            const RotaryOptions& options, bool backwards, const Into& out) {
  const Call call(name, {&x, &positions, detail::if_defined(options.frequencies)}, {&out});
  call.require_floating(x);
  if (x.rank() < 2 || x.size(-1) % 2 != 0)
    call.reject("it needs [..., heads, size], with an even size");
  const Shape tokens = detail::axes_of(x.shape(), 0, x.rank() - 2);
  if (positions.dtype() == DType::boolean || !detail::layout_of(positions).broadcast(tokens))
    call.reject("the positions must be numbers that broadcast to {}, the axes before the heads",
                to_string(tokens));
  if (!std::isfinite(options.base) || options.base <= 0)
    call.reject("the base is {}; use more than 0", options.base);
  if (options.frequencies.defined()) {
    call.require_floating(options.frequencies);
    call.require_shape(options.frequencies, {x.size(-1) / 2}, "the frequencies");
  }
  Tensor result = call.result(out, x.shape(), x.dtype());
  if (x.count() == 0) return result;

  const Shape lines = tokens.rank() == 0 ? Shape{1, 1} : detail::as_rows(tokens);
  const Shape heads{lines[0], lines[1], x.size(-2), x.size(-1)};
  const Tensor given = call.input(x, heads, Call::Form::adjacent_columns);
  // A thread writes just what it has read.
  const bool in_place =
      detail::may_overlap(result, given) &&
      detail::layout_of(result).same_places(detail::layout_of(x)) &&
      !detail::may_overlap(result, positions) &&
      !(options.frequencies.defined() && detail::may_overlap(result, options.frequencies));
  const detail::Output turned = in_place ? detail::Output{result, given}
                                         : call.output(result, heads, Call::Form::adjacent_columns);
  const Tensor places = call.input(broadcast_to(positions, tokens), lines, Call::Form::strided);
  const std::array<detail::OpTensor, 4> tensors{turned.target, given, places, options.frequencies};
  call.run(detail::op::Rotary{options.base, options.interleaved, backwards},
           std::span(tensors).first(options.frequencies.defined() ? 4 : 3));
  return call.finish(turned);
}

}  // namespace

Tensor rotary(const Tensor& x, const Tensor& positions, const RotaryOptions& options,
              const Into& out) {
  return turn("rotary", x, positions, options, false, out);
}

Tensor rotary_grad(const Tensor& error, const Tensor& positions, const RotaryOptions& options,
                   const Into& out) {
  return turn("rotary_grad", error, positions, options, true, out);
}

}  // namespace troupe
