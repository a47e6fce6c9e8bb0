// Convolution, pooling and resizing. As in PyTorch, a size is one number, or one for each axis.
#include "bindings.hpp"

namespace troupe::python {
namespace {

using Numbers = OneOrSeveral<std::int64_t>;
using NumbersOrText = std::variant<std::int64_t, std::vector<std::int64_t>, std::string>;

/// Reads the sizes that an op with so many axes is given.
template <std::size_t Axes>
struct Sizes {
  auto operator()(const Numbers& given) const {
    const std::vector<std::int64_t> all = listed(given);
    if (all.empty() || all.size() > Axes)
      throw Error(ErrorCode::invalid_argument,
                  std::string(op) + ": a size, stride, padding or dilation has " +
                      std::to_string(all.size()) + " numbers; give one" +
                      (Axes == 2 ? " or two" : ""));
    if constexpr (Axes == 1) {
      return all[0];
    } else {
      return Size2d(all[0], all.back());
    }
  }
  auto operator()(const std::optional<Numbers>& given) const {
    return given ? std::optional((*this)(*given)) : std::nullopt;
  }
  ConvPadding padding(const NumbersOrText& given) const {
    if (const auto* text = std::get_if<std::string>(&given))
      return named<int>(op, *text, {"valid", "same"}) == 0 ? 0 : ConvPadding::same();
    return (*this)(given.index() == 0 ? Numbers(std::get<0>(given)) : Numbers(std::get<1>(given)));
  }

  const char* op;
};

template <std::size_t Axes, auto Plain, auto Transposed>
void bind_convolutions(nb::module_& module, const char* plain, const char* transposed) {
  const auto bias = optional_argument("bias"), out = optional_argument("out");
  module
      .def(
          plain,
          [of = Sizes<Axes>{plain}](const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                                    const Numbers& stride, const NumbersOrText& padding,
                                    const Numbers& dilation, std::int64_t groups, const Into& out) {
            return Plain(x, weight, or_undefined(bias), of(stride), of.padding(padding),
                         of(dilation), groups, out);
          },
          "x"_a, "weight"_a, bias, "stride"_a = 1, "padding"_a = 0, "dilation"_a = 1,
          "groups"_a = 1, nb::kw_only(), out, unlocked,
          "As PyTorch's. The padding may also be \"same\".")
      .def(
          transposed,
          [of = Sizes<Axes>{transposed}](
              const Tensor& x, const Tensor& weight, const MaybeTensor& bias, const Numbers& stride,
              const Numbers& padding, const Numbers& output_padding, std::int64_t groups,
              const Numbers& dilation, const Into& out) {
            return Transposed(x, weight, or_undefined(bias), of(stride), of(padding),
                              of(output_padding), groups, of(dilation), out);
          },
          "x"_a, "weight"_a, bias, "stride"_a = 1, "padding"_a = 0, "output_padding"_a = 0,
          "groups"_a = 1, "dilation"_a = 1, nb::kw_only(), out, unlocked,
          "A convolution's gradient by its input, as a layer.");
}

template <std::size_t Axes, auto Pool>
void bind_max_pool(nb::module_& module, const char* name) {
  module.def(
      name,
      [of = Sizes<Axes>{name}](const Tensor& x, const Numbers& size,
                               const std::optional<Numbers>& stride, const Numbers& padding,
                               const Numbers& dilation, bool ceil_mode, const Into& out) {
        return Pool(x, of(size), of(stride), of(padding), of(dilation), ceil_mode, out);
      },
      "x"_a, "kernel_size"_a, optional_argument("stride"), "padding"_a = 0, "dilation"_a = 1,
      "ceil_mode"_a = false, nb::kw_only(), optional_argument("out"), unlocked,
      "The greatest of each window.");
}

template <std::size_t Axes, auto Pool>
void bind_adaptive_pool(nb::module_& module, const char* name) {
  module.def(
      name,
      [of = Sizes<Axes>{name}](const Tensor& x, const Numbers& size, const Into& out) {
        return Pool(x, of(size), out);
      },
      "x"_a, "output_size"_a, nb::kw_only(), optional_argument("out"), unlocked,
      "With the windows that give this size.");
}

void bind_average_pools(nb::module_& module) {
  const auto stride = optional_argument("stride"), out = optional_argument("out");
  module
      .def(
          "avg_pool1d",
          [](const Tensor& x, const Numbers& size, const std::optional<Numbers>& stride,
             const Numbers& padding, bool ceil_mode, bool counts_padding, const Into& out) {
            const Sizes<1> of{"avg_pool1d"};
            return avg_pool1d(x, of(size), of(stride), of(padding), ceil_mode, counts_padding, out);
          },
          "x"_a, "kernel_size"_a, stride, "padding"_a = 0, "ceil_mode"_a = false,
          "count_include_pad"_a = true, nb::kw_only(), out, unlocked, "The mean of each window.")
      .def(
          "avg_pool2d",
          [](const Tensor& x, const Numbers& size, const std::optional<Numbers>& stride,
             const Numbers& padding, bool ceil_mode, bool counts_padding,
             std::optional<std::int64_t> divisor, const Into& out) {
            const Sizes<2> of{"avg_pool2d"};
            return avg_pool2d(x, of(size), of(stride), of(padding), ceil_mode, counts_padding,
                              divisor, out);
          },
          "x"_a, "kernel_size"_a, stride, "padding"_a = 0, "ceil_mode"_a = false,
          "count_include_pad"_a = true, optional_argument("divisor_override"), nb::kw_only(), out,
          unlocked, "The mean of each window.");
}

Tensor resized(const Tensor& x, const std::optional<Numbers>& size,
               const std::optional<OneOrSeveral<double>>& scale_factor, const std::string& mode,
               std::optional<bool> align_corners, const Into& out) {
  constexpr std::array modes{Interpolation::nearest, Interpolation::nearest_exact,
                             Interpolation::linear, Interpolation::linear, Interpolation::cubic};
  return interpolate(
      x,
      {size ? listed(*size) : std::vector<std::int64_t>(),
       scale_factor ? listed(*scale_factor) : std::vector<double>(),
       modes.at(named<std::size_t>("interpolate", mode,
                                   {"nearest", "nearest-exact", "linear", "bilinear", "bicubic"})),
       align_corners.value_or(false)},
      out);
}

}  // namespace

void bind_images(nb::module_& module) {
  bind_convolutions<1, conv1d, conv_transpose1d>(module, "conv1d", "conv_transpose1d");
  bind_convolutions<2, conv2d, conv_transpose2d>(module, "conv2d", "conv_transpose2d");
  bind_max_pool<1, max_pool1d>(module, "max_pool1d");
  bind_max_pool<2, max_pool2d>(module, "max_pool2d");
  bind_average_pools(module);
  bind_adaptive_pool<1, adaptive_avg_pool1d>(module, "adaptive_avg_pool1d");
  bind_adaptive_pool<2, adaptive_avg_pool2d>(module, "adaptive_avg_pool2d");
  bind_adaptive_pool<1, adaptive_max_pool1d>(module, "adaptive_max_pool1d");
  bind_adaptive_pool<2, adaptive_max_pool2d>(module, "adaptive_max_pool2d");
  module.def("interpolate", resized, "x"_a, optional_argument("size"),
             optional_argument("scale_factor"), "mode"_a = "nearest",
             optional_argument("align_corners"), nb::kw_only(), optional_argument("out"), unlocked,
             "Resizes a batch of images or signals.");
}

}  // namespace troupe::python
