// Checks and sends convolutions and their transposes. Each is a gradient of the other.
#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/channel_order.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/images.hpp"
#include "api/ops/map.hpp"

namespace troupe {
namespace detail {
namespace {

using op::Convolve;

/// `by_role` has the op's tensors in its own order of axes. The result's place is undefined.
Tensor send_convolution(const char* name, const Convolve& convolve,
                        const std::array<Tensor, 3>& by_role, const Shape& shape, const Into& out) {
  const std::array roles{
      convolve.result == Convolve::image ? Convolve::filter : Convolve::image,
      convolve.result == Convolve::response ? Convolve::filter : Convolve::response};
  const Tensor &a = by_role[roles[0]], &b = by_role[roles[1]];
  if (is_tracing()) {
    return traced(
        name, {a, b}, out, {{if_traced(b, a), if_traced(a, b)}},
        [&] { return send_convolution(name, convolve, by_role, shape, out); },
        [=](Backward& back) {
          for (const std::size_t input : {0, 1}) {
            if (!back.wants(input)) continue;
            std::array<Tensor, 3> known;
            known[convolve.result] = back.output_gradient();
            known[roles[1 - input]] = back.nearby(1 - input);
            Convolve backward = convolve;
            backward.result = roles[input];
            send_convolution(name, backward, known, back.shape(input), back.into(input));
          }
        });
  }
  const Call call(name, {&a, &b}, {&out});
  const Tensor result = call.result(out, shape, a.dtype());
  if (result.count() == 0 || a.count() == 0 || b.count() == 0) return fill(call, result, 0);
  const auto packed = [&](const Tensor& x) {
    // Each element is read many times, which host memory is too slow for.
    return x.is_pinned() ? copy_(call.make(x.shape(), x.dtype()), x)
                         : call.input(x, x.shape(), Call::Form::contiguous);
  };
  const Output y = call.output(result, shape, Call::Form::contiguous);
  call.run(convolve, {y.target, packed(a), packed(b)});
  return call.finish(y);
}

struct ConvolutionArguments {
  const char* name;
  int axes;
  Size2d stride;
  ConvPadding padding;
  Size2d dilation;
  Index groups;
  /// Only a transposed one has it.
  std::optional<Size2d> output_padding{};
};

/// One call, checked.
class ConvolutionCall {
 public:
  ConvolutionCall(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const ConvolutionArguments& given)
      : call_(call), input_(call, x, given.axes), filter_(weight), bias_(bias) {
    call.require_same_type(x, weight);
    if (weight.rank() != given.axes + 2)
      call.reject("the weight must have {} axes", given.axes + 2);
    if (given.axes == 1) filter_ = unsqueeze(weight, 2);
    op_ = {.result = given.output_padding ? Convolve::image : Convolve::response,
           .tf32 = call.runtime().shared.options().tf32,
           .groups = window_number(call, "groups", given.groups, 1)};
    check_channels();
    for (const int axis : {0, 1}) plan_axis(given, axis);
  }

  Tensor run(const Into& out) const {
    // A product's kernel also adds the bias, and in a program, a residual or an activation.
    if (bias_.defined() && is_a_product()) {
      const Tensor y = linear(contiguous(channels_to_end(input_.images)),
                              squeeze(squeeze(filter_, 3), 2), bias_);
      return deliver(call_, input_.as_given(channels_to_front(y)), out);
    }
    Tensor y =
        is_on_group(filter_)
            ? convolution_on_group(call_, input_.images, filter_, op_.groups == 1, is_transposed(),
                                   std::bind_front(&ConvolutionCall::on_worker, this))
            : on_worker(input_.images, filter_);
    if (bias_.defined()) y = y + unsqueeze(unsqueeze(bias_, 1), 2);
    return deliver(call_, input_.as_given(y), out);
  }

 private:
  bool is_transposed() const { return op_.result == Convolve::image; }
  bool is_a_product() const {
    const auto takes_each_pixel = [](const op::Slide& slide) {
      return slide.stride == 1 && slide.padding == 0;
    };
    return !is_transposed() && !is_on_group(filter_) && op_.groups == 1 &&
           filter_.size(2) * filter_.size(3) == 1 &&
           std::ranges::all_of(op_.slides, takes_each_pixel);
  }
  Index outputs_of(const Tensor& filter) const {
    return is_transposed() ? filter.size(1) * op_.groups : filter.size(0);
  }

  void check_channels() const {
    if (filter_.size(0) % op_.groups != 0)
      call_.reject("the weight's first axis must be a multiple of the {} groups", op_.groups);
    const Index channels = is_transposed() ? filter_.size(0) : filter_.size(1) * op_.groups;
    if (input_.images.size(1) != channels)
      call_.reject(
          "the weight is for {} input channels, but the input has {}; those come right after the "
          "batch",
          channels, input_.images.size(1));
    if (!bias_.defined()) return;
    call_.require_same_type(filter_, bias_);
    call_.require_shape(bias_, {outputs_of(filter_)}, "the bias");
  }

  void plan_axis(const ConvolutionArguments& given, int axis) {
    op::Slide& slide = op_.slides.at(axis) =
        slide_of(call_, as_array(given.stride)[axis], as_array(given.padding)[axis],
                 as_array(given.dilation)[axis]);
    const Index size = window_number(call_, "the kernel's size", filter_.size(axis + 2), 1),
                reach = (size - 1) * slide.dilation;
    if (given.padding.keeps_size) {
      if (slide.stride != 1)
        call_.reject("the padding \"same\" needs a stride of 1; give a number");
      slide.padding = window_number(call_, "the padding", reach / 2, 0);
      if (reach % 2 != 0)
        input_.images = pad(input_.images, {0, axis == 1 ? 1 : 0, 0, axis == 0 ? 1 : 0});
    }
    const Index length = input_.images.size(axis + 2);
    if (!given.output_padding) {
      lengths_.at(axis) = count_windows(call_, length, size, slide);
      return;
    }
    const Index more = as_array(*given.output_padding)[axis];
    if (more < 0 || more >= std::max(slide.stride, slide.dilation))
      call_.reject("output_padding is {}; it must be below the stride or the dilation", more);
    lengths_.at(axis) = window_number(
        call_, "the result's size",
        ((length - 1) * slide.stride) - (Index{2} * slide.padding) + reach + more + 1, 1);
  }

  Tensor on_worker(const Tensor& images, const Tensor& filter) const {
    std::array<Tensor, 3> by_role;
    by_role[Convolve::filter] = channels_to_end(filter);
    by_role[is_transposed() ? Convolve::response : Convolve::image] = channels_to_end(images);
    return channels_to_front(
        send_convolution(call_.name(), op_, by_role,
                         {images.size(0), lengths_[0], lengths_[1], outputs_of(filter)}, {}));
  }

  const Call& call_;
  ImageInput input_;
  Tensor filter_;
  const Tensor& bias_;
  Convolve op_;
  /// The result's height and width.
  std::array<Index, 2> lengths_{};
};

Tensor convolution(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const ConvolutionArguments& given, const Into& out) {
  const Call call(given.name, {&x, &weight, if_defined(bias), if_defined(out)}, or_on_group);
  if (given.axes == 1 && given.padding.height != given.padding.width)
    call.reject("a signal has one axis, so give one number for the padding");
  ConvolutionArguments own = given;
  if (given.axes == 1) own.padding.height = 0;
  return ConvolutionCall(call, x, weight, bias, own).run(out);
}

}  // namespace
}  // namespace detail

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, Size2d stride,
              ConvPadding padding, Size2d dilation, std::int64_t groups, const Into& out) {
  return detail::convolution(x, weight, bias, {"conv2d", 2, stride, padding, dilation, groups},
                             out);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, std::int64_t stride,
              ConvPadding padding, std::int64_t dilation, std::int64_t groups, const Into& out) {
  return detail::convolution(x, weight, bias,
                             {"conv1d", 1, {1, stride}, padding, {1, dilation}, groups}, out);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias, Size2d stride,
                        Size2d padding, Size2d output_padding, std::int64_t groups, Size2d dilation,
                        const Into& out) {
  return detail::convolution(
      x, weight, bias, {"conv_transpose2d", 2, stride, padding, dilation, groups, output_padding},
      out);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        std::int64_t stride, std::int64_t padding, std::int64_t output_padding,
                        std::int64_t groups, std::int64_t dilation, const Into& out) {
  return detail::convolution(
      x, weight, bias,
      {"conv_transpose1d", 1, {1, stride}, padding, {1, dilation}, groups, {{0, output_padding}}},
      out);
}

}  // namespace troupe
