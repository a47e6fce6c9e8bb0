// ATen's losses.
#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

LossReduction reduction_of(const OpCall& c) {
  const std::int64_t number = c.integer("reduction", 1);
  return number == 0 ? LossReduction::none : number == 1 ? LossReduction::mean : LossReduction::sum;
}

Tensor reduced_as_asked(const OpCall& c, const Tensor& losses) {
  const LossReduction how = reduction_of(c);
  return how == LossReduction::none   ? losses
         : how == LossReduction::mean ? mean(losses)
                                      : sum(losses);
}

Tensor classes_last(Tensor x) {
  for (int axis = 1; axis + 1 < x.rank(); ++axis) x = transpose(x, axis, axis + 1);
  return x;
}

OpResults class_loss(const OpCall& c) {
  const Tensor logits = classes_last(c.tensor()), weight = c.tensor_as("weight", logits.dtype());
  const double smoothing = c.real("label_smoothing", 0);
  if (!is_floating(c.tensor("target").dtype())) {
    return cross_entropy(logits, c.tensor("target"),
                         {.ignore = c.integer("ignore_index", -100),
                          .weight = weight,
                          .label_smoothing = smoothing,
                          .reduction = reduction_of(c)})
        .loss;
  }
  const Tensor shares = (classes_last(c.tensor_as("target", logits.dtype())) * (1 - smoothing)) +
                        (smoothing / static_cast<double>(logits.size(-1)));
  return reduced_as_asked(
      c, -sum(log_softmax(logits) * (weight.defined() ? shares * weight : shares), -1));
}

OpResults likelihood_loss(const OpCall& c) {
  const Tensor logs = classes_last(c.typed());
  const Tensor counts = c.tensor("target") != c.integer("ignore_index", -100);
  const Tensor labels = where(counts, c.tensor("target"), 0);
  Tensor weights = cast(counts, logs.dtype());
  if (c.has("weight")) weights = weights * index_by(c.typed("weight"), {labels});
  const Tensor losses =
      where(counts, -squeeze(gather(logs, -1, unsqueeze(labels, -1)), -1) * weights, 0);
  return reduction_of(c) == LossReduction::mean ? sum(losses) / sum(weights)
                                                : reduced_as_asked(c, losses);
}

// A square up to a distance, and a straight line from there on.
OpResults robust_loss(const OpCall& c) {
  const bool is_huber = c.step.op == "huber_loss";
  const double knee = c.real(is_huber ? "delta" : "beta", 1);
  const Tensor gap = abs(c.typed() - c.typed("target"));
  const Tensor losses =
      knee == 0 ? gap : where(gap < knee, gap * gap / (2 * knee), gap - (knee / 2));
  return reduced_as_asked(c, is_huber ? losses * knee : losses);
}

OpResults divergence(const OpCall& c) {
  const Tensor logs = c.typed(), target = c.typed("target");
  if (c.flag("log_target")) return reduced_as_asked(c, exp(target) * (target - logs));
  return reduced_as_asked(c, target * (log(where(target == 0, 1, target)) - logs));
}

}  // namespace

std::vector<AtenOp> loss_ops() {
  // clang-format off
  return {
    {"cross_entropy_loss", "self target weight reduction ignore_index label_smoothing", class_loss},
    {"mse_loss", "self target reduction", TROUPE_GIVES(reduced_as_asked(c, pow(c.typed() - c.typed("target"), 2)))},
    {"l1_loss", "self target reduction", TROUPE_GIVES(reduced_as_asked(c, abs(c.typed() - c.typed("target"))))},
    {"binary_cross_entropy_with_logits", "self target weight pos_weight reduction",
     TROUPE_GIVES(binary_cross_entropy_with_logits(c.tensor(), c.typed("target"), {c.tensor_as("weight", c.type()), c.tensor_as("pos_weight", c.type()), reduction_of(c)}))},
    {"nll_loss nll_loss_nd", "self target weight reduction ignore_index", likelihood_loss},
    {"smooth_l1_loss huber_loss", "self target reduction beta delta", robust_loss},
    {"kl_div", "self target reduction log_target", divergence},
  };
  // clang-format on
}

}  // namespace troupe::detail
