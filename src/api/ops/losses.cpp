// The losses. All but the plain cross-entropy are made of other ops.
#include "api/ops/losses.hpp"

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/map.hpp"
#include "api/send/model_watch.hpp"

namespace troupe {

using detail::any_on_group;
using detail::Backward;
using detail::Call;
using detail::if_defined;
using detail::or_on_group;
using detail::plain_cross_entropy;

namespace {

// Targets [n] beside predictions [n, 1] would broadcast to a square of wrong losses.
std::pair<Tensor, Tensor> widened_pair(const Call& call, const Tensor& x, const Tensor& target) {
  call.require_floating(x);
  call.require_floating(target);
  call.require_shape(target, x.shape(), "the target");
  return {detail::as_type(x, detail::wide_type(x)), detail::as_type(target, detail::wide_type(x))};
}

Tensor reduced_losses(const Tensor& losses, LossReduction reduction) {
  if (reduction == LossReduction::none) return losses;
  return reduction == LossReduction::mean ? mean(losses) : sum(losses);
}

Shape checked_logits(const Call& call, const Tensor& logits, const Tensor& labels, double scale) {
  const Shape rows = call.rows_of(logits);
  call.require_indices(labels);
  call.require_shape(labels, detail::axes_of(logits.shape(), 0, logits.rank() - 1), "the labels");
  detail::constant_for(call, scale, logits.dtype());
  return rows;
}

// The forward pass has made the gradient already.
void cross_entropy_backward(Backward& back) {
  detail::refuse_second_derivative(back, 1, "the gradient that cross_entropy returned");
  const std::optional<double> constant = back.constant();
  if (constant) return back.give(0, *constant == 1 ? back.saved(0) : back.saved(0) * *constant);
  const Tensor gradient = back.nearby(0);
  mul(gradient, unsqueeze(cast(back.output_gradient(), gradient.dtype()), -1), back.into(0));
}

// How much each row counts in a mean: its label's weight, or 0 if that is ignored.
Tensor weights_of_rows(const Tensor& labels, const CrossEntropyOptions& options, DType type) {
  const Tensor ids = detail::as_type(labels, DType::i64);
  const Tensor counts = options.ignore ? ids != *options.ignore : ids >= 0;
  if (!options.weight.defined()) return cast(counts, type);
  return where(counts, gather_rows(detail::as_type(options.weight, type), where(counts, ids, 0)),
               0);
}

// Both results are in the wide type, and the gradient is not scaled.
CrossEntropy weighed_and_smoothed(const Tensor& logits, const Tensor& labels,
                                  const CrossEntropyOptions& options, const Tensor& of_rows) {
  const DType wide = of_rows.dtype();
  const double spread = options.label_smoothing;
  const CrossEntropy plain =
      plain_cross_entropy(logits, labels, {.ignore = options.ignore}, {}, {});
  const Tensor sharp = of_rows * (1 - spread);
  CrossEntropy results{plain.loss * sharp,
                       detail::as_type(plain.gradient, wide) * unsqueeze(sharp, -1)};
  if (spread == 0) return results;
  const Tensor logs = log_softmax(detail::as_type(logits, wide));
  const Tensor shares =
      (options.weight.defined() ? detail::as_type(options.weight, wide)
                                : logits.group().full({logits.size(-1)}, 1, wide)) *
      (spread / static_cast<double>(logits.size(-1)));
  const Tensor counts = weights_of_rows(labels, {.ignore = options.ignore}, wide) != 0;
  return {results.loss - where(counts, sum(logs * shares, -1), 0),
          results.gradient + where(unsqueeze(counts, -1), (exp(logs) * sum(shares)) - shares, 0)};
}

CrossEntropy composed_cross_entropy(const Call& call, const Tensor& logits, const Tensor& labels,
                                    const CrossEntropyOptions& options, const Into& loss,
                                    const Into& gradient) {
  checked_logits(call, logits, labels, options.scale);
  const double spread = options.label_smoothing;
  if (std::isnan(spread) || spread < 0 || spread > 1)
    call.reject("label_smoothing is {}; use 0 to 1", spread);
  if (options.weight.defined()) {
    call.require_floating(options.weight);
    call.require_shape(options.weight, {logits.size(-1)}, "the weight, with one for each class,");
  }
  const Tensor of_rows = weights_of_rows(labels, options, detail::wide_type(logits));
  auto [losses, slopes] = weighed_and_smoothed(logits, labels, options, of_rows);
  if (options.reduction != LossReduction::none) losses = sum(losses);
  if (options.reduction == LossReduction::mean) {
    const Tensor total = sum(of_rows);
    losses = losses / total;
    slopes = slopes / total;
  }
  auto [first, second] = deliver(call, losses, loss,
                                 detail::as_type(slopes * options.scale, logits.dtype()), gradient);
  return {std::move(first), std::move(second)};
}

}  // namespace

CrossEntropy detail::plain_cross_entropy(const Tensor& logits, const Tensor& labels,
                                         const CrossEntropyOptions& options, const Into& loss,
                                         const Into& gradient) {
  if (any_on_group(logits, labels, loss, gradient)) {
    const Call call("cross_entropy", {&logits, &labels, if_defined(loss), if_defined(gradient)},
                    or_on_group);
    checked_logits(call, logits, labels, options.scale);
    return cross_entropy_on_group(call, logits, labels, options, loss, gradient);
  }
  if (is_tracing()) {
    TracedOp op("cross_entropy", {logits}, {loss.tensor(), gradient.tensor()});
    const Tensor unscaled =
        op.is_traced() && options.scale != 1
            ? plain_cross_entropy(logits, labels, {.ignore = options.ignore}, {}, {}).gradient
            : Tensor();
    CrossEntropy results = plain_cross_entropy(logits, labels, options, loss, gradient);
    op.finish({results.loss, results.gradient}, {unscaled.defined() ? unscaled : results.gradient},
              cross_entropy_backward);
    return results;
  }
  const Call call("cross_entropy", {&logits, &labels}, {&loss, &gradient});
  const Shape rows = checked_logits(call, logits, labels, options.scale);
  const Output losses = call.output(call.result(loss, labels.shape(), wide_type(logits)), {rows[0]},
                                    Call::Form::contiguous);
  const Output output_gradients = call.output(call.result(gradient, logits.shape(), logits.dtype()),
                                              rows, Call::Form::adjacent_columns);
  if (rows[0] != 0) {
    call.run(
        op::CrossEntropy{options.scale, options.ignore.value_or(0), options.ignore.has_value()},
        {losses.target, output_gradients.target,
         call.input(logits, rows, Call::Form::adjacent_columns),
         call.input(labels, {rows[0]}, Call::Form::strided)},
        /*index_limit=*/rows[1]);
  }
  return {call.finish(losses), call.finish(output_gradients)};
}

void detail::note_uneven_loss(const Tensor& loss, const Tensor& labels,
                              const CrossEntropyOptions& options) {
  ModelWatch* model = thread_choices().model;
  if (model == nullptr || (!options.ignore && !options.weight.defined())) return;
  const Tensor weight = options.weight.defined() ? stop_gradient(options.weight) : Tensor();
  model->uneven_losses.push_back(
      {loss, options.ignore, options.reduction == LossReduction::mean,
       [labels, ignore = options.ignore, weight] {
         return sum(weights_of_rows(labels, {.ignore = ignore, .weight = weight}, DType::f32));
       }});
}

CrossEntropy cross_entropy(const Tensor& logits, const Tensor& labels,
                           const CrossEntropyOptions& options, const Into& loss,
                           const Into& gradient) {
  const Call call(
      "cross_entropy",
      {&logits, &labels, if_defined(options.weight), if_defined(loss), if_defined(gradient)},
      or_on_group);
  const bool is_plain = !options.weight.defined() && options.label_smoothing == 0 &&
                        options.reduction == LossReduction::none;
  CrossEntropy results =
      is_plain ? plain_cross_entropy(logits, labels, options, loss, gradient)
               : composed_cross_entropy(call, logits, labels, options, loss, gradient);
  detail::note_uneven_loss(results.loss, labels, options);
  return results;
}

Tensor mse_loss(const Tensor& x, const Tensor& target, LossReduction reduction) {
  const auto [given, wanted] =
      widened_pair(Call("mse_loss", {&x, &target}, detail::or_on_group), x, target);
  return reduced_losses(pow(given - wanted, 2), reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& x, const Tensor& target,
                                        const BinaryLossOptions& options) {
  const Call call("binary_cross_entropy_with_logits",
                  {&x, &target, if_defined(options.weight), if_defined(options.pos_weight)},
                  detail::or_on_group);
  const auto [logits, ones] = widened_pair(call, x, target);
  const auto weighted = [&](const Tensor& terms, const Tensor& weight) {
    if (!weight.defined()) return terms;
    if (detail::broadcast_shapes(weight.shape(), x.shape()) != x.shape())
      call.reject("a weight does not broadcast to the logits");
    return terms * detail::as_type(weight, terms.dtype());
  };
  // Above it, softplus(x) is x even in f64.
  constexpr double threshold = 40;
  const Tensor losses = weighted(ones * softplus(-logits, 1, threshold), options.pos_weight) +
                        ((1 - ones) * softplus(logits, 1, threshold));
  return reduced_losses(weighted(losses, options.weight), options.reduction);
}

}  // namespace troupe
