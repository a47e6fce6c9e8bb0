// Batch and group norm, from element-wise ops and sums, which the compiler merges. Their own rule
// keeps only the input for the backward pass. Each pass over the input widens and centres it anew,
// since that is faster than storing those values for the next.
#include <cmath>

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/channel_order.hpp"
#include "api/ops/group_rules.hpp"

namespace troupe {
namespace detail {
namespace {

/// Over which axes a mean is taken. The gain is the same along all of them but `channels`.
struct NormAxes {
  Axes others;
  std::optional<int> channels{};

  // A region can sum columns, but not take their mean.
  Tensor mean_of(const Tensor& x) const {
    const Tensor sums = sum(x, keep(others));
    return mean_over_channels(sums) / (x.count() / sums.count());
  }
  /// Each channel gets a copy, so that kernels on the input have one axis less to tell apart.
  Tensor mean_over_channels(const Tensor& x) const {
    return channels ? contiguous(broadcast_to(mean(x, keep(*channels)), x.shape())) : x;
  }
};

struct ChannelStatistics {
  Tensor mean, variance;
};

Tensor times_gain(const Tensor& x, const Tensor& gain) {
  return gain.defined() ? x * as_type(gain, x.dtype()) : x;
}

// The vectors are made ready first, so that the ops on `x` follow each other and become one kernel.
Tensor scaled_and_shifted(const Tensor& x, const Tensor& mean, const Tensor& scale,
                          const Tensor& gain, const Tensor& bias, DType type) {
  const Tensor factor = times_gain(scale, gain),
               shift = bias.defined() ? as_type(bias, scale.dtype()) : bias;
  const Tensor y = (as_type(x, scale.dtype()) - mean) * factor;
  return as_type(shift.defined() ? y + shift : y, type);
}

void standardise_backward(Backward& back, const NormAxes& axes) {
  const Tensor x = back.nearby(0), gain = back.nearby(1), scale = back.nearby(3);
  const auto wide = [&](const Tensor& each) { return as_type(each, scale.dtype()); };
  const auto centred = [&] { return wide(x) - back.nearby(2); };
  const Tensor dy = wide(back.output_gradient()), of_bias = sum(dy, keep(axes.others)),
               of_gain = sum(dy * centred(), keep(axes.others)) * scale;
  back.give(1, of_gain);
  back.give(2, of_bias);
  if (!back.wants(0)) return;
  const auto scaled_mean = [&](const Tensor& sums) {
    return axes.mean_over_channels(times_gain(sums, gain)) * scale / (x.count() / sums.count());
  };
  const Tensor factor = times_gain(scale, gain), shift = scaled_mean(of_bias),
               slope = scaled_mean(of_gain) * scale;
  const Tensor shifted = (wide(back.output_gradient()) * factor) - shift;
  back.give(0, as_type(shifted - (centred() * slope), x.dtype()));
}

// `gain` and `bias` broadcast to `x`. On a group, the ops' own rules differentiate it.
Tensor standardise(const char* name, const Tensor& x, const NormAxes& axes, const Tensor& gain,
                   const Tensor& bias, double epsilon, ChannelStatistics& found) {
  std::optional<TracedOp> op;
  if (is_tracing() && !x.is_on_group())
    op.emplace(name, Tensors{x, gain, bias}, Tensors{}, Tensors{x, gain});
  // On a group it is widened once, so that its gradient's terms are added before they are rounded.
  const Tensor source = x.is_on_group() ? as_type(x, wide_type(x)) : x;
  const auto wide = [&] { return as_type(source, wide_type(x)); };
  const auto squared = [](const Tensor& each) { return each * each; };
  found.mean = axes.mean_of(wide());
  found.variance = axes.mean_of(squared(wide() - found.mean));
  const Tensor scale = rsqrt(found.variance + epsilon);
  Tensor y = scaled_and_shifted(source, found.mean, scale, gain, bias, x.dtype());
  if (op)
    op->finish({y}, {found.mean, scale},
               [axes](Backward& back) { standardise_backward(back, axes); });
  return y;
}

/// The input as [batch, channels, the rest], or where the channels are last in memory, as [batch,
/// the rest, channels].
class FoldedChannels {
 public:
  FoldedChannels(const Call& call, const Tensor& x, std::initializer_list<const Tensor*> vectors,
                 double epsilon)
      : are_last(has_channels_last(x)), whole_(are_last ? channels_to_end(x) : x) {
    call.require_floating(x);
    if (x.rank() < 2) call.reject("the input must be [batch, channels, ...]");
    if (!std::isfinite(epsilon) || epsilon < 0)
      call.reject("epsilon is {}; use 0 or more", epsilon);
    for (const Tensor* vector : vectors) {
      if (!vector->defined()) continue;
      call.require_floating(*vector);
      call.require_shape(*vector, {x.size(1)}, "each vector, for the channels along axis 1,");
    }
    rest = axes_of(x.shape(), 2, x.rank()).count();
  }

  Tensor input(const Shape& shape) const { return reshape_or_copy(whole_, shape); }
  static Tensor vector(const Tensor& given, const Shape& shape) {
    return given.defined() ? reshape(given, shape) : given;
  }
  Tensor as_given(const Tensor& y) const {
    const Tensor whole = reshape(y, whole_.shape());
    return are_last ? channels_to_front(whole) : whole;
  }

  bool are_last;
  Index rest = 0;

 private:
  Tensor whole_;
};

void require_room_for_both(const Call& call, const Tensor& mean, const Tensor& variance) {
  for (const Tensor& part : parts_of(Tensors{mean, variance})) call.require_writable(part);
  const Tensor &a = parts_of(mean)[0], &b = parts_of(variance)[0];
  if (may_overlap(a, b) && !layout_of(a).interleaves(layout_of(b)))
    call.reject("running_mean and running_var must not overlap");
}

void move_towards(const Tensor& running, const Tensor& value, double momentum, double factor) {
  const Tensor own = stop_gradient(running);
  Tensor target = reshape(stop_gradient(value), own.shape());
  if (target.split_axis()) target = place_like(target, own);
  copy_(own, axpby(1 - momentum, as_type(own, value.dtype()), momentum * factor, target));
}

}  // namespace
}  // namespace detail

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, bool training, double momentum,
                  double epsilon, const Into& out) {
  using detail::if_defined;
  const detail::Call call("batch_norm",
                          {&x, if_defined(running_mean), if_defined(running_var),
                           if_defined(weight), if_defined(bias), if_defined(out)},
                          detail::or_on_group);
  const detail::FoldedChannels folded(call, x, {&running_mean, &running_var, &weight, &bias},
                                      epsilon);
  if (running_mean.defined() != running_var.defined() || (!training && !running_mean.defined()))
    call.reject("give both running_mean and running_var, or in training, neither");
  const std::int64_t channels = x.size(1), terms = x.size(0) * folded.rest;
  const bool is_matrix = folded.are_last || x.rank() == 2;
  const Tensor input =
      folded.input(is_matrix ? Shape{terms, channels} : Shape{x.size(0), channels, folded.rest});
  const auto vector = [&](const Tensor& given) {
    return detail::FoldedChannels::vector(given, is_matrix ? Shape{channels} : Shape{channels, 1});
  };
  if (!training || (running_mean.defined() && is_evaluating())) {
    const auto wide = [&](const Tensor& each) {
      return detail::as_type(each, detail::wide_type(x));
    };
    const Tensor y = detail::scaled_and_shifted(input, wide(vector(running_mean)),
                                                rsqrt(wide(vector(running_var)) + epsilon),
                                                vector(weight), vector(bias), x.dtype());
    return deliver(call, folded.as_given(y), out);
  }
  if (terms == 1) call.reject("in training, each channel needs more than one value");
  if (std::isnan(momentum) || momentum < 0 || momentum > 1)
    call.reject("the momentum is {}; use 0 to 1", momentum);
  if (x.count() == 0) return deliver(call, clone(x), out);
  if (running_mean.defined()) detail::require_room_for_both(call, running_mean, running_var);
  detail::ChannelStatistics found;
  Tensor y = deliver(
      call,
      folded.as_given(detail::standardise(call.name(), input, {is_matrix ? Axes(0) : Axes(0, 2)},
                                          vector(weight), vector(bias), epsilon, found)),
      out);
  if (!running_mean.defined()) return y;
  detail::move_towards(running_mean, found.mean, momentum, 1);
  detail::move_towards(running_var, found.variance, momentum,
                       static_cast<double>(terms) / static_cast<double>(terms - 1));
  return y;
}

Tensor group_norm(const Tensor& x, std::int64_t num_groups, const Tensor& weight,
                  const Tensor& bias, double epsilon, const Into& out) {
  using detail::if_defined;
  const detail::Call call("group_norm", {&x, if_defined(weight), if_defined(bias), if_defined(out)},
                          detail::or_on_group);
  const detail::FoldedChannels folded(call, x, {&weight, &bias}, epsilon);
  if (num_groups < 1 || x.size(1) % num_groups != 0)
    call.reject("{} channels do not divide into {} groups", x.size(1), num_groups);
  if (x.count() == 0) return deliver(call, clone(x), out);
  const std::int64_t each = x.size(1) / num_groups;
  const bool are_last = folded.are_last;
  const auto vector = [&](const Tensor& given) {
    return detail::FoldedChannels::vector(
        given, are_last ? Shape{num_groups, each} : Shape{num_groups, each, 1});
  };
  detail::ChannelStatistics found;
  const Tensor y =
      detail::standardise(call.name(),
                          folded.input(are_last ? Shape{x.size(0), folded.rest, num_groups, each}
                                                : Shape{x.size(0), num_groups, each, folded.rest}),
                          are_last ? detail::NormAxes{1, 3} : detail::NormAxes{3, 2},
                          vector(weight), vector(bias), epsilon, found);
  return deliver(call, folded.as_given(y), out);
}

}  // namespace troupe
