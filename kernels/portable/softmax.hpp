// Softmax and the loss that is built on it.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// A row's greatest element, and the sum of exp(x - peak).
template <class W>
struct SoftmaxTotals {
  W peak;
  W sum;
};

template <class Team, class T>
TROUPE_SHARED SoftmaxTotals<Wide<T>> softmax_totals(const Team& team, const T* x, Index columns) {
  using W = Wide<T>;
  W peak = least<W>();
  for (Index j = team.lane; j < columns; j += team.size) peak = greater_of(peak, widen(x[j]));
  peak = team.max(peak);
  typename Team::template Total<W> sum = 0;
  for (Index j = team.lane; j < columns; j += team.size) sum += std::exp(widen(x[j]) - peak);
  return {peak, static_cast<W>(team.sum(sum))};
}

template <class T>
struct SoftmaxRow {
  Rows<T> out, in;
  bool log;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const auto [peak, sum] = softmax_totals(team, in[row], in.columns);
    const auto log_sum = std::log(sum);
    for (Index j = team.lane; j < in.columns; j += team.size) {
      const auto shifted = widen(in[row][j]) - peak;
      out[row][j] = narrow<T>(log ? shifted - log_sum : std::exp(shifted) / sum);
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::Softmax& softmax, Views views, Flag* /*flag*/) {
  with_floating(views[0].type, [&]<class T>(T) {
    machine.rows(views[0].size(0), views[0].size(1),
                 SoftmaxRow<T>{Rows<T>(views[0]), Rows<T>(views[1]), softmax.log});
  });
}

template <class T>
struct SoftmaxGradRow {
  Rows<T> out, error, y;
  bool log;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    using W = Wide<T>;
    typename Team::template Total<W> partial = 0;
    for (Index j = team.lane; j < y.columns; j += team.size) {
      partial += widen(error[row][j]) * (log ? W{1} : widen(y[row][j]));
    }
    const auto total = static_cast<W>(team.sum(partial));
    for (Index j = team.lane; j < y.columns; j += team.size) {
      const W e = widen(error[row][j]);
      const W value = widen(y[row][j]);
      out[row][j] = narrow<T>(log ? e - (std::exp(value) * total) : value * (e - total));
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::SoftmaxGrad& grad, Views views, Flag* /*flag*/) {
  with_floating(views[0].type, [&]<class T>(T) {
    machine.rows(
        views[0].size(0), views[0].size(1),
        SoftmaxGradRow<T>{Rows<T>(views[0]), Rows<T>(views[1]), Rows<T>(views[2]), grad.log});
  });
}

template <class T>
struct CrossEntropyRow {
  using W = Wide<T>;
  W* loss;
  Rows<T> gradient, logits;
  Indices labels;
  op::CrossEntropy options;

  CrossEntropyRow(const op::CrossEntropy& options, Views views, Flag* flag)
      : loss(views[0].as<W>()),
        gradient(views[1]),
        logits(views[2]),
        labels(views[3], logits.columns, flag),
        options(options) {}

  /// False for a label that is ignored, or out of range. Its row's results are 0.
  TROUPE_SHARED bool counts(Index label) const {
    return (!options.ignores || label != options.ignored) && labels.accept(label);
  }

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const Index label = labels[row];
    // Before the label is looked at, so that both loads are in flight together.
    const auto [peak, sum] = softmax_totals(team, logits[row], logits.columns);
    if (!counts(label)) {
      for (Index j = team.lane; j < logits.columns; j += team.size) gradient[row][j] = T{};
      if (team.lane == 0) loss[row] = 0;
      return;
    }
    for (Index j = team.lane; j < logits.columns; j += team.size) {
      const W shifted = widen(logits[row][j]) - peak;
      const W error = (std::exp(shifted) / sum) - (j == label ? W{1} : W{0});
      gradient[row][j] = narrow<T>(static_cast<W>(options.scale) * error);
      if (j == label) loss[row] = std::log(sum) - shifted;
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::CrossEntropy& options, Views views, Flag* flag) {
  const View& logits = views[2];
  with_floating(logits.type, [&]<class T>(T) {
    machine.rows(logits.size(0), logits.size(1), CrossEntropyRow<T>(options, views, flag));
  });
}

}  // namespace troupe::detail::kernels
