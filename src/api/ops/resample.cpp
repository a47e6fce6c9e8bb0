// Checks and sends pooling and resizing, which are one op with several kinds of window.
#include <cmath>

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/channel_order.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/images.hpp"

namespace troupe {
namespace detail {
namespace {

using op::Resample;

/// `in` and `shape` have the height and the width at `first` and after it. `winners` is as in the
/// op, or undefined.
Tensor send_resampling(const char* name, Resample resample, const Tensor& in, const Shape& shape,
                       int first, const Tensor& winners, const Into& out) {
  const Call call(name, {&in, if_defined(winners)}, {&out});
  const auto folded = [first](const Shape& of) {
    return Shape{axes_of(of, 0, first).count(), of[first], of[first + 1],
                 axes_of(of, first + 2, of.rank()).count()};
  };
  const Output y =
      call.output(call.result(out, shape, in.dtype()), folded(shape), Call::Form::contiguous);
  if (shape.count() == 0) return y.result;
  const Tensor given = call.input(in, folded(in.shape()), Call::Form::contiguous);
  resample.has_winners = winners.defined();
  winners.defined()
      ? call.run(resample, {y.target, reshape(winners, folded(winners.shape())), given})
      : call.run(resample, {y.target, given});
  return call.finish(y);
}

Tensor traced_resampling(const char* name, const Resample& resample, const Tensor& in,
                         const Shape& shape, int first) {
  if (!is_tracing()) return send_resampling(name, resample, in, shape, first, {}, {});
  TracedOp op(name, {in}, {});
  const Tensor winners = op.is_traced() && resample.total == Resample::Total::max
                             ? Call(name, {&in}).make(shape, DType::i32)
                             : Tensor();
  Tensor y = send_resampling(name, resample, in, shape, first, winners, {});
  op.finish({y}, {winners}, [=](Backward& back) {
    Resample backward = resample;
    backward.backwards = true;
    send_resampling(name, backward, back.output_gradient(), back.shape(0), first, back.nearby(0),
                    back.into(0));
  });
  return y;
}

/// Works out an axis's windows from its length, and returns their number.
using PlanWindows = std::function<Index(const Call& call, int axis, Index length, Resample::Axis&)>;

Tensor resampled(const char* name, const Tensor& x, int axes, Resample resample,
                 const PlanWindows& plan, const Into& out) {
  const Call call(name, {&x, if_defined(out)}, or_on_group);
  const ImageInput input(call, x, axes);
  std::array<Index, 2> counts{1, 1};
  for (int axis = 2 - axes; axis < 2; ++axis) {
    counts.at(axis) =
        window_number(call, "the result's size",
                      plan(call, axis, input.images.size(axis + 2), resample.axes.at(axis)), 1);
  }
  const Tensor y =
      on_parts(Lineup(input.images).needing(2).needing(3), name, [&](const Tensor& part) {
        const Index batch = part.size(0), channels = part.size(1);
        // One thread for each channel would be too few.
        if (counts[0] * counts[1] == 1 && resample.windows == Resample::Windows::adaptive &&
            resample.total == Resample::Total::mean) {
          const Tensor planes =
              reshape_or_copy(part, {batch, channels, part.size(2) * part.size(3)});
          return reshape(mean(planes, 2), {batch, channels, 1, 1});
        }
        if (!has_channels_last(part))
          return traced_resampling(name, resample, part, {batch, channels, counts[0], counts[1]},
                                   2);
        return channels_to_front(traced_resampling(name, resample, channels_to_end(part),
                                                   {batch, counts[0], counts[1], channels}, 1));
      });
  return deliver(call, input.as_given(y), out);
}

struct SlidingPool {
  Size2d size;
  std::optional<Size2d> stride;
  Size2d padding, dilation;
  bool ceil_mode;

  Index operator()(const Call& call, int axis, Index length, Resample::Axis& own) const {
    own.size = window_number(call, "the kernel's size", as_array(size)[axis], 1);
    own.slide = slide_of(call, as_array(stride.value_or(size))[axis], as_array(padding)[axis],
                         as_array(dilation)[axis]);
    if (own.slide.padding > own.size / 2)
      call.reject("the padding is {}; use at most half of the kernel's size", own.slide.padding);
    return count_windows(call, length, own.size, own.slide, ceil_mode);
  }
};

Tensor averaged(const char* name, const Tensor& x, int axes, const SlidingPool& pool,
                bool counts_padding, std::optional<Index> divisor, const Into& out) {
  using Total = Resample::Total;
  if (!divisor)
    return resampled(name, x, axes, {.total = counts_padding ? Total::padded_mean : Total::mean},
                     pool, out);
  const Call call(name, {&x, if_defined(out)}, or_on_group);
  call.require_floating(x);
  if (*divisor == 0) call.reject("divisor_override is 0");
  const Tensor sums = resampled(name, as_type(x, wide_type(x)), axes, {}, pool, {});
  return deliver(call, as_type(sums / *divisor, x.dtype()), out);
}

Tensor adapted(const char* name, const Tensor& x, int axes, Size2d size, Resample::Total total,
               const Into& out) {
  return resampled(
      name, x, axes, {.windows = Resample::Windows::adaptive, .total = total},
      [&](const Call&, int axis, Index, Resample::Axis&) { return as_array(size)[axis]; }, out);
}

std::optional<Size2d> for_both_axes(std::optional<Index> stride) {
  return stride ? std::optional<Size2d>(*stride) : std::nullopt;
}

// Returns the target's length. `number` counts the axes that the user has.
Index plan_resize(const Call& call, const InterpolateOptions& options, std::size_t number,
                  Index length, double& scale) {
  const auto own = [&](const auto& list) { return list[std::min(number, list.size() - 1)]; };
  const bool is_scaled = options.size.empty();
  const double factor = is_scaled ? own(options.scale_factor) : 1;
  if (!std::isfinite(factor) || factor <= 0 || factor > 1e9)
    call.reject("the scale factor is {}; use more than 0, up to 1e9", factor);
  const Index count =
      is_scaled ? static_cast<Index>(static_cast<double>(length) * factor) : own(options.size);
  const auto ratio = [](Index a, Index b) {
    return b > 0 ? static_cast<double>(a) / static_cast<double>(b) : 0;
  };
  scale = options.align_corners ? ratio(length - 1, count - 1)
          : is_scaled           ? 1 / factor
                                : ratio(length, count);
  if (count == length && options.mode == Interpolation::linear) scale = 1;
  return count;
}

}  // namespace
}  // namespace detail

using detail::SlidingPool;
using PoolTotal = detail::op::Resample::Total;

Tensor max_pool2d(const Tensor& x, Size2d kernel_size, std::optional<Size2d> stride, Size2d padding,
                  Size2d dilation, bool ceil_mode, const Into& out) {
  return detail::resampled("max_pool2d", x, 2, {.total = PoolTotal::max},
                           SlidingPool{kernel_size, stride, padding, dilation, ceil_mode}, out);
}

Tensor max_pool1d(const Tensor& x, std::int64_t kernel_size, std::optional<std::int64_t> stride,
                  std::int64_t padding, std::int64_t dilation, bool ceil_mode, const Into& out) {
  return detail::resampled(
      "max_pool1d", x, 1, {.total = PoolTotal::max},
      SlidingPool{kernel_size, detail::for_both_axes(stride), padding, dilation, ceil_mode}, out);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel_size, std::optional<Size2d> stride, Size2d padding,
                  bool ceil_mode, bool count_include_pad,
                  std::optional<std::int64_t> divisor_override, const Into& out) {
  return detail::averaged("avg_pool2d", x, 2, {kernel_size, stride, padding, 1, ceil_mode},
                          count_include_pad, divisor_override, out);
}

Tensor avg_pool1d(const Tensor& x, std::int64_t kernel_size, std::optional<std::int64_t> stride,
                  std::int64_t padding, bool ceil_mode, bool count_include_pad, const Into& out) {
  return detail::averaged("avg_pool1d", x, 1,
                          {kernel_size, detail::for_both_axes(stride), padding, 1, ceil_mode},
                          count_include_pad, {}, out);
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size, const Into& out) {
  return detail::adapted("adaptive_avg_pool2d", x, 2, output_size, PoolTotal::mean, out);
}
Tensor adaptive_avg_pool1d(const Tensor& x, std::int64_t output_size, const Into& out) {
  return detail::adapted("adaptive_avg_pool1d", x, 1, output_size, PoolTotal::mean, out);
}
Tensor adaptive_max_pool2d(const Tensor& x, Size2d output_size, const Into& out) {
  return detail::adapted("adaptive_max_pool2d", x, 2, output_size, PoolTotal::max, out);
}
Tensor adaptive_max_pool1d(const Tensor& x, std::int64_t output_size, const Into& out) {
  return detail::adapted("adaptive_max_pool1d", x, 1, output_size, PoolTotal::max, out);
}

Tensor interpolate(const Tensor& x, const InterpolateOptions& options, const Into& out) {
  using Windows = detail::op::Resample::Windows;
  const detail::Call call("interpolate", {&x}, detail::or_on_group);
  const int axes = x.rank() - 2;
  if (axes != 1 && axes != 2)
    call.reject("the input must be [batch, channels, length], or [batch, channels, height, width]");
  if (options.size.empty() == options.scale_factor.empty())
    call.reject("give either a size or a scale_factor");
  const std::size_t given = options.size.size() + options.scale_factor.size();
  if (std::cmp_greater(given, axes))
    call.reject("there are {} numbers, but only {} axes after the channels", given, axes);
  if (options.mode > Interpolation::cubic) call.reject("there is no such mode");
  if (options.align_corners && options.mode <= Interpolation::nearest_exact)
    call.reject("align_corners is only for the linear and cubic modes");
  constexpr std::array windows{Windows::nearest, Windows::nearest_exact, Windows::linear,
                               Windows::cubic};
  return detail::resampled(
      call.name(), x, axes,
      {.windows = windows.at(static_cast<std::size_t>(options.mode)),
       .aligns_corners = options.align_corners},
      [&](const detail::Call&, int axis, detail::Index length, detail::op::Resample::Axis& own) {
        return detail::plan_resize(call, options, axis + axes - 2, length, own.scale);
      },
      out);
}

}  // namespace troupe
