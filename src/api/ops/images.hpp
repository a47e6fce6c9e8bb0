// What convolution and pooling share: the forms of their input, and the checks of their numbers.
#pragma once

#include <troupe/ops/images.hpp>

#include "api/send/call.hpp"

namespace troupe::detail {

/// An op's input as [batch, channels, height, width]. A signal has a height of 1.
class ImageInput {
 public:
  /// `axes` is 1 for a signal, and 2 for an image.
  ImageInput(const Call& call, const Tensor& x, int axes);

  /// Gives a result the axes that the input had.
  Tensor as_given(const Tensor& y) const;

  Tensor images;

 private:
  bool is_signal_, is_batch_;
};

inline std::array<Index, 2> as_array(Size2d size) { return {size.height, size.width}; }
/// Kernels work with these in 32 bits.
std::int32_t window_number(const Call& call, const char* what, Index value, Index least);
op::Slide slide_of(const Call& call, Index stride, Index padding, Index dilation);
/// How many windows of this size an axis has. Throws if none fits.
Index count_windows(const Call& call, Index length, Index size, const op::Slide& slide,
                    bool rounds_up = false);

}  // namespace troupe::detail
