// Ops that slide a window over the two middle axes of four. All their operands are contiguous, and
// none is empty. Each pair of numbers is for the height and then the width.
#pragma once

#include <array>

#include "core/ops/operands.hpp"

namespace troupe::detail::op {

/// Where windows lie along one axis. Window i starts at i stride - padding.
struct Slide {
  std::int32_t stride = 1, padding = 0, dilation = 1;
};

/// A convolution relates three tensors, and works out any one from the other two:
///   the image     [batch, height, width, channels]
///   the filter    [outputs, height, width, channels / groups]
///   the response  [batch, height, width, outputs]
/// The response is the forward pass, and the others are its gradients.
struct Convolve {
  enum Role : std::uint8_t { image, filter, response };

  Role result = response;
  bool tf32 = false;
  std::int32_t groups = 1;
  std::array<Slide, 2> slides{};

  static Outputs outputs() { return {.count = 1}; }

  template <class T>
  struct Operands {
    T &image, &filter, &response;
  };
  /// The result comes first, and then the other two in their order.
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    T &out = next(), &a = next(), &b = next();
    if (result == image) return {out, a, b};
    return result == filter ? Operands<T>{a, out, b} : Operands<T>{a, b, out};
  }
};

/// Pooling and resizing: each *target* element is made of a window of *source* elements. Both are
/// [outer, height, width, inner].
struct Resample {
  enum class Windows : std::uint8_t { sliding, adaptive, nearest, nearest_exact, linear, cubic };
  /// What a sliding or adaptive window gives. The others give a weighted sum.
  enum class Total : std::uint8_t { sum, mean, padded_mean, max };
  struct Axis {
    Slide slide{};
    std::int32_t size = 1;
    /// When resizing, the source's pixels for each of the target's.
    double scale = 1;
  };

  Windows windows = Windows::sliding;
  Total total = Total::sum;
  bool aligns_corners = false;
  /// Then it works out the source's gradient from the target's.
  bool backwards = false;
  /// For a `max`: where in its plane each winner lies, as i32. The forward pass writes them.
  bool has_winners = false;
  std::array<Axis, 2> axes{};

  Outputs outputs() const { return {.count = has_winners && !backwards ? 2 : 1}; }

  template <class T>
  struct Operands {
    T &out, *winners, &in;
  };
  template <class T>
  Operands<T> name(Cursor<T> next) const {
    return {next(), next(has_winners), next()};
  }
};

}  // namespace troupe::detail::op
