// ATen's convolutions, pools and norms over channels.
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

Size2d both_axes(const OpCall& c, std::string_view name, Size2d usual) {
  const std::vector<std::int64_t> given = c.integers(name);
  return given.empty() ? usual : Size2d(given[0], given.back());
}

bool is_of_signals(const OpCall& c) { return c.step.op.find("1d") != std::string::npos; }

OpResults convolved(const OpCall& c) {
  const DType type = c.product_type();
  const Tensor x = c.tensor_as("input", type), weight = c.tensor_as("weight", type),
               bias = c.tensor_as("bias", type);
  const Size2d stride = both_axes(c, "stride", 1), dilation = both_axes(c, "dilation", 1);
  const std::string_view named = c.text("padding");
  const ConvPadding padding = named == "same"    ? ConvPadding::same()
                              : named == "valid" ? 0
                                                 : ConvPadding(both_axes(c, "padding", 0));
  const std::int64_t groups = c.integer("groups", 1);
  if (!c.flag("transposed", c.step.op.starts_with("conv_transpose"))) {
    return weight.rank() == 3
               ? conv1d(x, weight, bias, stride.width, padding, dilation.width, groups)
               : conv2d(x, weight, bias, stride, padding, dilation, groups);
  }
  const Size2d more = both_axes(c, "output_padding", 0);
  return weight.rank() == 3
             ? conv_transpose1d(x, weight, bias, stride.width, padding.width, more.width, groups,
                                dilation.width)
             : conv_transpose2d(x, weight, bias, stride, padding, more, groups, dilation);
}

OpResults pooled(const OpCall& c) {
  const Tensor& x = c.tensor();
  const Size2d size = both_axes(c, "kernel_size", 0), stride = both_axes(c, "stride", size),
               padding = both_axes(c, "padding", 0), dilation = both_axes(c, "dilation", 1);
  const bool rounds_up = c.flag("ceil_mode"), counts_padding = c.flag("count_include_pad", true);
  if (c.step.op.starts_with("max")) {
    return is_of_signals(c)
               ? max_pool1d(x, size.width, stride.width, padding.width, dilation.width, rounds_up)
               : max_pool2d(x, size, stride, padding, dilation, rounds_up);
  }
  if (is_of_signals(c))
    return avg_pool1d(x, size.width, stride.width, padding.width, rounds_up, counts_padding);
  return avg_pool2d(
      x, size, stride, padding, rounds_up, counts_padding,
      c.has("divisor_override") ? std::optional(c.integer("divisor_override")) : std::nullopt);
}

OpResults pooled_to_size(const OpCall& c) {
  const Size2d size = both_axes(c, "output_size", 0);
  const bool is_max = c.step.op.find("max") != std::string::npos;
  return is_of_signals(c)
             ? (is_max ? adaptive_max_pool1d : adaptive_avg_pool1d)(c.tensor(), size.width, {})
             : (is_max ? adaptive_max_pool2d : adaptive_avg_pool2d)(c.tensor(), size, {});
}

OpResults resized(const OpCall& c) {
  const auto is = [&](const char* word) { return c.step.op.find(word) != std::string::npos; };
  InterpolateOptions options{.size = c.integers("output_size"),
                             .mode = is("exact")     ? Interpolation::nearest_exact
                                     : is("nearest") ? Interpolation::nearest
                                     : is("cubic")   ? Interpolation::cubic
                                                     : Interpolation::linear,
                             .align_corners = c.flag("align_corners")};
  for (const Scalar each : c.scalars("scale_factors")) options.scale_factor.push_back(each.real());
  return interpolate(c.tensor(c.has("input") ? "input" : "self"), options);
}

Tensor if_given(const OpCall& c, std::string_view name) {
  return c.has(name) ? c.tensor(name) : Tensor();
}

OpResults normalised_channels(const OpCall& c) {
  const Tensor &x = c.tensor("input"), weight = if_given(c, "weight"), bias = if_given(c, "bias");
  const double epsilon = c.real("eps", 1e-5);
  if (c.step.op == "group_norm")
    return group_norm(x, c.integer("num_groups"), weight, bias, epsilon);
  if (c.flag("use_input_stats")) return group_norm(x, x.size(1), weight, bias, epsilon);
  return batch_norm(x, if_given(c, "running_mean"), if_given(c, "running_var"), weight, bias,
                    c.flag("training"), c.real("momentum", 0), epsilon);
}

// Between [..., channels r r, height, width] and [..., channels, height r, width r].
OpResults shuffled_pixels(const OpCall& c) {
  const Tensor& x = c.tensor();
  const bool grows = c.has("upscale_factor");
  const std::int64_t r = c.integer(grows ? "upscale_factor" : "downscale_factor"),
                     height = x.size(-2), width = x.size(-1);
  if (r < 1 || r > x.size(grows ? -3 : -1)) refuse_exported("the factor is {}", r);
  Shape shape = x.shape();
  const int last = x.rank() - 1;
  shape[last - 2] = grows ? x.size(-3) / r / r : x.size(-3) * r * r;
  shape[last - 1] = grows ? height * r : height / r;
  shape[last] = grows ? width * r : width / r;
  return reshape_or_copy(
      grows ? permute(reshape_or_copy(x, {-1, r, r, height, width}), {0, 3, 1, 4, 2})
            : permute(reshape_or_copy(x, {-1, height / r, r, width / r, r}), {0, 2, 4, 1, 3}),
      shape);
}

// Each channel becomes one for each tap, with a column for each window.
OpResults unfolded(const OpCall& c) {
  const Size2d size = both_axes(c, "kernel_size", 0), stride = both_axes(c, "stride", 1),
               padding = both_axes(c, "padding", 0), dilation = both_axes(c, "dilation", 1);
  const Tensor x = pad(c.tensor(), {padding.width, padding.width, padding.height, padding.height});
  const auto taps_along = [](const Tensor& whole, int axis, std::int64_t count, std::int64_t apart,
                             std::int64_t step) {
    const std::int64_t length = whole.size(axis);
    if (count < 1 || apart < 1 || count - 1 > (length - 1) / apart)
      refuse_exported("no window fits");
    Tensors taps;
    for (std::int64_t tap = 0; tap < count; ++tap)
      taps.push_back(slice(whole, axis, tap * apart, length - ((count - 1 - tap) * apart), step));
    return stack(taps, -3);
  };
  const Tensor y = taps_along(taps_along(x, -2, size.height, dilation.height, stride.height), -1,
                              size.width, dilation.width, stride.width);
  const std::int64_t windows = y.size(-2) * y.size(-1), rows = y.size(-5) * y.size(-4) * y.size(-3);
  return x.rank() == 3 ? reshape(y, {rows, windows}) : reshape(y, {x.size(0), rows, windows});
}

const char* unless_planes(const ExportedStep& step, const std::vector<ExportedValue>& values) {
  const std::optional<ValueId> weight = step.value("weight");
  return weight && values[*weight].rank() > 4 ? "three axes of space" : nullptr;
}

const char* unless_running_are_only_read(const ExportedStep& step,
                                         const std::vector<ExportedValue>& /*values*/) {
  return step.number("use_input_stats") != 0.0 && step.value("running_mean") ? "running statistics"
                                                                             : nullptr;
}

}  // namespace

std::vector<AtenOp> image_ops() {
  constexpr auto never = AtenOp::Views::never;
  // clang-format off
  return {
    {"conv1d conv2d conv_transpose1d conv_transpose2d convolution", "input weight bias stride padding dilation transposed output_padding groups", convolved, never, unless_planes},
    {"max_pool1d max_pool2d max_pool2d_with_indices avg_pool1d avg_pool2d", "self kernel_size stride padding dilation ceil_mode count_include_pad divisor_override", pooled},
    {"adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d", "self output_size", pooled_to_size},
    {"upsample_nearest1d upsample_nearest2d _upsample_nearest_exact1d _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d", "input self output_size scale_factors align_corners", resized},
    {"batch_norm _native_batch_norm_legit_no_training group_norm", "input weight bias running_mean running_var training momentum eps num_groups", normalised_channels},
    {"instance_norm", "input weight bias running_mean running_var use_input_stats momentum eps", normalised_channels, never, unless_running_are_only_read},
    {"pixel_shuffle pixel_unshuffle", "self upscale_factor downscale_factor", shuffled_pixels},
    {"im2col", "self kernel_size dilation padding stride", unfolded},
  };
  // clang-format on
}

}  // namespace troupe::detail
