// Layer normalisation and its gradient.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

template <class W, class Team, class Term>
TROUPE_SHARED W row_mean(const Team& team, Index columns, const Term& term) {
  typename Team::template Total<W> sum = 0;
  for (Index j = team.lane; j < columns; j += team.size) sum += term(j);
  return static_cast<W>(team.sum(sum) / static_cast<W>(columns));
}

/// A row with its mean taken out and its variance brought to 1.
template <class T>
struct NormalisedRow {
  using W = Wide<T>;

  // The variance takes a pass of its own: from the sum of squares, a large mean would swamp it.
  template <class Team>
  TROUPE_SHARED NormalisedRow(const Team& team, const T* x, Index columns, double epsilon)
      : x(x), mean(row_mean<W>(team, columns, [=](Index j) { return widen(x[j]); })) {
    const W variance = row_mean<W>(team, columns, [x, centre = mean](Index j) {
      const W deviation = widen(x[j]) - centre;
      return deviation * deviation;
    });
    scale = 1 / std::sqrt(variance + static_cast<W>(epsilon));
  }
  TROUPE_SHARED W operator[](Index j) const { return (widen(x[j]) - mean) * scale; }

  const T* x;
  W mean;
  W scale;
};

template <class T>
struct LayerNormRow {
  Rows<T> out, in;
  Strided<T> gain, bias;
  double epsilon;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const NormalisedRow<T> x(team, in[row], in.columns, epsilon);
    for (Index j = team.lane; j < in.columns; j += team.size) {
      out[row][j] = narrow<T>((x[j] * widen(gain[j])) + widen(bias[j]));
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::LayerNorm& norm, Views views, Flag* /*flag*/) {
  with_floating(views[0].type, [&]<class T>(T) {
    machine.rows(views[0].size(0), views[0].size(1),
                 LayerNormRow<T>{Rows<T>(views[0]), Rows<T>(views[1]), Strided<T>(views[2]),
                                 Strided<T>(views[3]), norm.epsilon});
  });
}

template <class T>
struct LayerNormGradRow {
  using W = Wide<T>;
  Rows<T> out;
  Rows<W> gain_terms;
  Rows<T> error, in;
  Strided<T> gain;
  double epsilon;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index row) const {
    const NormalisedRow<T> x(team, in[row], in.columns, epsilon);
    const auto pull = [&](Index j) { return widen(error[row][j]) * widen(gain[j]); };
    // The parts of the error that only move the row's mean, or only its spread, have no effect.
    const W shift = row_mean<W>(team, in.columns, pull);
    const W stretch = row_mean<W>(team, in.columns, [&](Index j) { return pull(j) * x[j]; });
    for (Index j = team.lane; j < in.columns; j += team.size) {
      out[row][j] = narrow<T>((pull(j) - shift - (x[j] * stretch)) * x.scale);
      gain_terms[row][j] = widen(error[row][j]) * x[j];
    }
  }
};

template <class Machine>
void run(Machine& machine, const op::LayerNormGrad& norm, Views views, Flag* /*flag*/) {
  with_floating(views[0].type, [&]<class T>(T) {
    machine.rows(views[0].size(0), views[0].size(1),
                 LayerNormGradRow<T>{Rows<T>(views[0]), Rows<Wide<T>>(views[1]), Rows<T>(views[2]),
                                     Rows<T>(views[3]), Strided<T>(views[4]), norm.epsilon});
  });
}

}  // namespace troupe::detail::kernels
