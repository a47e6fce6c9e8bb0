// Softmax, norms and the loss on rows that are split. They are spelled out in ops on the group, in
// f32 for the half types, and only numbers for each row pass between the workers.
#include "api/distributed/parts.hpp"
#include "api/grad/traced_op.hpp"
#include "api/send/model_watch.hpp"

namespace troupe::detail {
namespace {

// A function, so that the wide copy of all the logits need not be kept between its uses.
auto below_the_greatest(const Tensor& x) {
  const DType wide = wide_type(x);
  return [x, wide, top = as_type(max(stop_gradient(x), keep(-1)), wide)] {
    return as_type(x, wide) - top;
  };
}

// The gradient is not scaled.
CrossEntropy loss_across(const Tensor& logits, const Tensor& labels, std::optional<Index> ignore) {
  const Index classes = logits.size(-1);
  const DType wide = wide_type(logits);
  const Tensor given = unsqueeze(as_type(labels, DType::i64), -1);
  const Tensor counts = ignore ? given != *ignore : Tensor();
  const auto if_counted = [&](const Tensor& x) { return ignore ? where(counts, x, 0) : x; };
  const Tensor label = checked_indices("cross_entropy", if_counted(given), classes,
                                       placement_of(logits).partition->segments[0].rank);
  const Tensor own = cut_to(logits.group().arange(classes), placement_of(logits).along(0));

  const auto shifted = below_the_greatest(logits);
  const Tensor total = sum(exp(shifted()), keep(-1));
  const Tensor picked = sum(where(own == label, shifted(), 0), keep(-1));
  return {squeeze(if_counted(log(total) - picked), -1),
          as_type(if_counted((exp(shifted()) / total) - cast(own == label, wide)), logits.dtype())};
}

// The losses' parts are the first outputs, and the gradient's follow. Those are saved.
void loss_across_backward(Backward& back, const Group& group, const Shape& rows, DType wide) {
  const std::size_t members = group.workers().size();
  Tensors terms;
  for (std::size_t i = 0; i < members; ++i) {
    if (back.wants(i))
      refuse_second_derivative(back, members + i, "the gradient that cross_entropy returned");
    terms.push_back(back.output_gradient(i).defined() ? clone(back.output_gradient(i))
                                                      : group.workers()[i].zeros(rows, wide));
  }
  const Tensor dy = sum_of_parts("cross_entropy", group, std::move(terms));
  for (std::size_t i = 0; i < members; ++i) {
    const Tensor& gradient = back.saved(i);
    if (back.wants(i))
      back.give(i, gradient * unsqueeze(as_type(parts_of(dy)[i], gradient.dtype()), -1));
  }
}

CrossEntropy traced_loss_across(const Tensor& logits, const Tensor& labels,
                                std::optional<Index> ignore) {
  if (!is_tracing()) return loss_across(logits, labels, ignore);
  TracedOp op("cross_entropy", parts_of(Tensors{logits}), {}, {},
              /*is_joint=*/placement_of(logits).crosses_processes());
  CrossEntropy results = loss_across(logits, labels, ignore);
  op.finish(parts_of(Tensors{results.loss, results.gradient}), parts_of(Tensors{results.gradient}),
            [group = logits.group(), rows = labels.shape(), wide = wide_type(logits)](
                Backward& back) { loss_across_backward(back, group, rows, wide); });
  return results;
}

}  // namespace

Tensor softmax_across(const Tensor& x, bool log) {
  if (x.count() == 0) return clone(x);
  const Tensor shifted = below_the_greatest(x)(), powers = exp(shifted);
  const Tensor total = sum(powers, keep(-1));
  return as_type(log ? shifted - troupe::log(total) : powers / total, x.dtype());
}

Tensor norm_across(const Tensor& x, bool centres, const Tensor& gain, const Tensor& bias,
                   double epsilon) {
  const DType wide = wide_type(x);
  Tensor y = as_type(x, wide);
  if (centres) y = y - mean(y, keep(-1));
  y = y * rsqrt(mean(y * y, keep(-1)) + epsilon);
  if (gain.defined()) y = y * as_type(gain, wide);
  if (bias.defined()) y = y + as_type(bias, wide);
  return as_type(y, x.dtype());
}

CrossEntropy cross_entropy_on_group(const Call& call, const Tensor& logits, const Tensor& labels,
                                    const CrossEntropyOptions& options, const Into& loss,
                                    const Into& gradient) {
  if (is_split_along(logits, -1) && logits.size(-1) != 0) {
    const PartsCall checked(call, {Lineup::all_whole(labels)});
    const auto [losses, unscaled] = traced_loss_across(logits, labels, options.ignore);
    auto [first, second] = deliver(
        call, losses, loss, options.scale == 1 ? unscaled : unscaled * options.scale, gradient);
    return {std::move(first), std::move(second)};
  }
  // The trainer hears of the whole loss, and not of its parts.
  ModelWatch* model = call.choices().model;
  const std::size_t known = model != nullptr ? model->uneven_losses.size() : 0;
  const PartsCall parts(call, {Lineup(logits).needing(-1), labels},
                        {loss, Lineup(gradient).needing(-1)});
  const std::vector<CrossEntropy> results = parts.each([&](const PartsCall::Member& part) {
    return cross_entropy(part(logits), part(labels), options, part(loss), part(gradient));
  });
  if (model != nullptr) model->uneven_losses.resize(known);
  return {parts.join(results, &CrossEntropy::loss), parts.join(results, &CrossEntropy::gradient)};
}

}  // namespace troupe::detail
