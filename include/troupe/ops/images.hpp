// Convolution, pooling and resizing, in the floating types. They follow torch.nn.functional.
//
// An image is [batch, channels, height, width], and a signal is [batch, channels, length]. The
// batch's axis may be left out. A convolution's result has its channels last in memory, which is
// fastest, and later ops keep that order. Only its strides show it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <troupe/tensor.hpp>

namespace troupe {

/// One number for both axes, or one for each.
struct Size2d {
  constexpr Size2d(std::int64_t both) : height(both), width(both) {}
  constexpr Size2d(std::int64_t height, std::int64_t width) : height(height), width(width) {}

  std::int64_t height, width;
};

/// How many zeros lie on each side of a convolution's input.
struct ConvPadding : Size2d {
  using Size2d::Size2d;
  constexpr ConvPadding(Size2d amounts) : Size2d(amounts) {}
  /// As many as keep the size, at a stride of 1.
  static constexpr ConvPadding same() {
    ConvPadding padding(0);
    padding.keeps_size = true;
    return padding;
  }

  bool keeps_size = false;
};

/// `weight` is [output channels, channels / groups, height, width], and `bias` has an element for
/// each output channel, or is undefined. The results repeat exactly.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, Size2d stride = 1,
              ConvPadding padding = 0, Size2d dilation = 1, std::int64_t groups = 1,
              const Into& out = {});
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              std::int64_t stride = 1, ConvPadding padding = 0, std::int64_t dilation = 1,
              std::int64_t groups = 1, const Into& out = {});

/// The gradient of `conv2d` by its input, as a layer. `weight` is [channels, output channels /
/// groups, height, width]. `output_padding` adds to the result's size, at the end of each axis.
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        Size2d stride = 1, Size2d padding = 0, Size2d output_padding = 0,
                        std::int64_t groups = 1, Size2d dilation = 1, const Into& out = {});
Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        std::int64_t stride = 1, std::int64_t padding = 0,
                        std::int64_t output_padding = 0, std::int64_t groups = 1,
                        std::int64_t dilation = 1, const Into& out = {});

// By default a pool's stride is its size. With `ceil_mode`, its last window may pass the edge.

/// A NaN wins. Of equal values, the first gets the gradient.
Tensor max_pool2d(const Tensor& x, Size2d kernel_size, std::optional<Size2d> stride = {},
                  Size2d padding = 0, Size2d dilation = 1, bool ceil_mode = false,
                  const Into& out = {});
Tensor max_pool1d(const Tensor& x, std::int64_t kernel_size,
                  std::optional<std::int64_t> stride = {}, std::int64_t padding = 0,
                  std::int64_t dilation = 1, bool ceil_mode = false, const Into& out = {});

Tensor avg_pool2d(const Tensor& x, Size2d kernel_size, std::optional<Size2d> stride = {},
                  Size2d padding = 0, bool ceil_mode = false, bool count_include_pad = true,
                  std::optional<std::int64_t> divisor_override = {}, const Into& out = {});
Tensor avg_pool1d(const Tensor& x, std::int64_t kernel_size,
                  std::optional<std::int64_t> stride = {}, std::int64_t padding = 0,
                  bool ceil_mode = false, bool count_include_pad = true, const Into& out = {});

// These choose the windows that give a result of this size.

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size, const Into& out = {});
Tensor adaptive_avg_pool1d(const Tensor& x, std::int64_t output_size, const Into& out = {});
Tensor adaptive_max_pool2d(const Tensor& x, Size2d output_size, const Into& out = {});
Tensor adaptive_max_pool1d(const Tensor& x, std::int64_t output_size, const Into& out = {});

/// `nearest` rounds down, and `nearest_exact` takes the pixel whose centre is nearest. `linear` is
/// bilinear for an image, and `cubic` is bicubic.
enum class Interpolation : std::uint8_t { nearest, nearest_exact, linear, cubic };

struct InterpolateOptions {
  /// Give one of these two, with one number for all axes after the channels, or one for each.
  std::vector<std::int64_t> size{};
  std::vector<double> scale_factor{};
  Interpolation mode = Interpolation::nearest;
  /// The centres of the corner pixels meet, and not their outer edges.
  bool align_corners = false;
};

/// Resizes a batch of images or signals.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options, const Into& out = {});

}  // namespace troupe
