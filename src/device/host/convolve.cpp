// A convolution on the host, as products. A few windows at a time are laid out as a matrix's rows.
#include "kernels/portable/convolve.hpp"

#include <algorithm>
#include <vector>

#include "device/host/kernels.hpp"

namespace troupe::detail {
namespace {

// So that the windows stay in the cache.
constexpr Index window_elements = Index{1} << 18;

template <class W>
class ConvolutionByProducts {
 public:
  /// The views have the type W.
  ConvolutionByProducts(const op::Convolve& convolve, std::span<const View> views)
      : result_(convolve.result),
        own_(named(convolve, views)),
        sizes_(convolve, own_),
        length_(sizes_.down.taps * sizes_.across.taps * sizes_.group_channels) {}

  void run() {
    const Index all = sizes_.batch * sizes_.down.windows * sizes_.across.windows,
                step = std::min(std::max<Index>(window_elements / length_, 256), all);
    windows_.resize(step * length_);
    if (result_ == op::Convolve::image) std::fill_n(image(), own_.image.layout.count(), W{0});
    for (Index group = 0; group < sizes_.outputs / sizes_.group_outputs; ++group) {
      for (Index first = 0; first < all; first += step)
        multiply(group, first, std::min(step, all - first));
    }
  }

 private:
  W* image() const { return own_.image.as<W>(); }

  View matrix(W* data, Index rows, Index columns, Index stride) const {
    return {.data = reinterpret_cast<std::byte*>(data),
            .type = own_.image.type,
            .layout = {{1, rows, columns}, {0, stride, 1}}};
  }
  static View turned(View view) {
    std::swap(view.layout.shape[1], view.layout.shape[2]);
    std::swap(view.layout.strides[1], view.layout.strides[2]);
    return view;
  }

  // `visit` gets a tap's channels in the matrix, and in the image, or null for padding.
  template <class Visit>
  void for_each_tap(Index group, Index first, Index count, const Visit& visit) {
    W* tap = windows_.data();
    for (Index row = first; row < first + count; ++row) {
      const kernels::PlaneElement at(row, sizes_.down.windows, sizes_.across.windows, 1);
      for (Index i = 0; i < sizes_.down.taps; ++i) {
        const Index y = sizes_.down.pixel_of(at.y, i);
        for (Index j = 0; j < sizes_.across.taps; ++j, tap += sizes_.group_channels) {
          const Index x = sizes_.across.pixel_of(at.x, j);
          visit(tap, y < 0 || x < 0 ? nullptr
                                    : image() + sizes_.in_image(at.outer, y, x) +
                                          (group * sizes_.group_channels));
        }
      }
    }
  }

  void multiply(Index group, Index first, Index count) {
    const Index outputs = sizes_.group_outputs, channels = sizes_.group_channels;
    const View windows = matrix(windows_.data(), count, length_, length_);
    const View filter =
        matrix(own_.filter.as<W>() + (group * outputs * length_), outputs, length_, length_);
    const View response =
        matrix(own_.response.as<W>() + (first * sizes_.outputs) + (group * outputs), count, outputs,
               sizes_.outputs);
    if (result_ == op::Convolve::image) {
      matmul_on_host({}, std::array{windows, response, filter});
      return for_each_tap(group, first, count, [channels](const W* tap, W* pixel) {
        if (pixel != nullptr) std::transform(tap, tap + channels, pixel, pixel, std::plus<>());
      });
    }
    for_each_tap(group, first, count, [channels](W* tap, const W* pixel) {
      pixel != nullptr ? std::copy_n(pixel, channels, tap) : std::fill_n(tap, channels, W{0});
    });
    if (result_ == op::Convolve::response)
      return matmul_on_host({}, std::array{response, windows, turned(filter)});
    matmul_on_host({.beta = first == 0 ? 0.0 : 1.0}, std::array{filter, turned(response), windows});
  }

  op::Convolve::Role result_;
  op::ViewsOf<op::Convolve> own_;
  kernels::ConvolutionSizes sizes_;
  /// Of a window.
  Index length_;
  std::vector<W> windows_;
};

}  // namespace

bool try_convolve_on_host(const op::Convolve& convolve, std::span<const View> views) {
  const auto own = named(convolve, views);
  // Laying out a window costs more than so few products with it.
  if (own.response.size(3) / convolve.groups < 4) return false;
  std::array<std::vector<float>, 3> storage;
  const std::array wide{widened(views[0], storage[0], /*with_values=*/false),
                        widened(views[1], storage[1]), widened(views[2], storage[2])};
  wide[0].type == DType::f64 ? ConvolutionByProducts<double>(convolve, wide).run()
                             : ConvolutionByProducts<float>(convolve, wide).run();
  if (wide[0].data != views[0].data) map_on_host(kernels::plan_copy(std::array{views[0], wide[0]}));
  return true;
}

}  // namespace troupe::detail
