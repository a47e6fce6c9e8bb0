// Checks the arguments that say where windows lie.
#include "api/ops/images.hpp"

#include <troupe/ops/views.hpp>

namespace troupe::detail {
namespace {

constexpr Index most_window_number = Index{1} << 28;

}  // namespace

ImageInput::ImageInput(const Call& call, const Tensor& x, int axes)
    : images(x), is_signal_(axes == 1), is_batch_(x.rank() == axes + 2) {
  call.require_floating(x);
  if (!is_batch_ && x.rank() != axes + 1)
    call.reject("the input must be [batch, channels, {}], or one sample of that",
                is_signal_ ? "length" : "height, width");
  if (!is_batch_) images = unsqueeze(images, 0);
  if (is_signal_) images = unsqueeze(images, 2);
  window_number(call, "the number of a channel's elements", images.size(2) * images.size(3), 1);
}

Tensor ImageInput::as_given(const Tensor& y) const {
  const Tensor batch = is_signal_ ? squeeze(y, 2) : y;
  return is_batch_ ? batch : squeeze(batch, 0);
}

std::int32_t window_number(const Call& call, const char* what, Index value, Index least) {
  if (value < least || value > most_window_number)
    call.reject("{} is {}; use {} to {}", what, value, least, most_window_number);
  return static_cast<std::int32_t>(value);
}

op::Slide slide_of(const Call& call, Index stride, Index padding, Index dilation) {
  return {window_number(call, "the stride", stride, 1),
          window_number(call, "the padding", padding, 0),
          window_number(call, "the dilation", dilation, 1)};
}

Index count_windows(const Call& call, Index length, Index size, const op::Slide& slide,
                    bool rounds_up) {
  const Index span =
                  (Index{window_number(call, "the kernel's size", size, 1) - 1} * slide.dilation) +
                  1,
              padded = length + (Index{2} * slide.padding);
  const Index room = padded - span + (rounds_up ? slide.stride - 1 : 0);
  if (room < 0)
    call.reject(
        "the kernel spans {} elements, but an axis has only {} with its padding; the channels come "
        "before the height and the width",
        span, padded);
  const Index last = room / slide.stride;
  // A window that only rounding adds must start within the input.
  return rounds_up && last * slide.stride >= length + slide.padding ? last : last + 1;
}

}  // namespace troupe::detail
