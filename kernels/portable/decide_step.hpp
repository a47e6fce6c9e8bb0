// Decides whether an optimiser's step counts.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

struct StepDecision {
  StepDecision(const op::DecideStep& options, const op::ViewsOf<op::DecideStep>& views)
      : options(options),
        counts(views.counts.as<bool>()),
        scalars(views.scalars.as<float>()),
        steps(views.steps.as<Index>()),
        skipped_steps(views.skipped_steps.as<Index>()),
        mean_norm(views.mean_norm.as<double>()),
        sums(views.sums.as<double>()),
        norm(views.norm.as<float>()),
        latch(views.latch.as<float>()),
        rate(views.rate.as<float>()),
        header(views.header.as<float>()) {}

  static TROUPE_SHARED bool is_usable(float x) { return x >= 0 && x < -least<float>(); }

  /// Each call but the first adds up one number of the metrics.
  TROUPE_SHARED void operator()(Index call) const {
    // All loads come first, so that they are in flight together.
    const float loss = header[0], items = header[1], length = *norm, pace = *rate;
    const bool is_first = call == 0;
    const double loss_so_far = is_first ? sums[0] : 0, items_so_far = is_first ? sums[1] : 0;
    const Index earlier = is_first ? *steps : 0, skipped = is_first ? skipped_steps[0] : 0,
                in_a_row = is_first ? skipped_steps[1] : 0;
    const bool healthy = *latch == 0;

    const float share = items == 0 ? 1 : 1 / items;
    const float factor = lesser_of(share, options.clip_norm / length), clipped = length * factor;
    // AdamW keeps the gradient's square.
    const bool finite = is_usable(length * share) && is_usable(clipped * clipped) &&
                        is_usable(pace) && (items != 0 || loss == 0);
    if (!is_first) {
      if (healthy && finite) sums[call + 1] += header[call + 1];
      return;
    }
    *counts = healthy && finite;
    if (healthy) *mean_norm = length * share;
    if (healthy && !finite) skipped_steps[0] = skipped + 1;
    if (healthy) skipped_steps[1] = finite ? 0 : in_a_row + 1;
    if (healthy && finite) {
      *steps = earlier + 1;
      sums[0] = loss_so_far + loss;
      sums[1] = items_so_far + items;
    }
    scalars[0] = factor;
    scalars[1] = static_cast<float>(earlier + 1);
  }

  op::DecideStep options;
  bool* counts;
  float* scalars;
  Index *steps, *skipped_steps;
  double *mean_norm, *sums;
  const float *norm, *latch, *rate, *header;
};

template <class Machine>
void run(Machine& machine, const op::DecideStep& options, Views views, Flag* /*flag*/) {
  const auto own = named(options, views);
  machine.each(own.header.layout.count() - 1, StepDecision(options, own));
}

}  // namespace troupe::detail::kernels
