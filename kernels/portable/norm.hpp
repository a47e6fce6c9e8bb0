// Layer and RMS normalisation, and their gradients.
#pragma once

#include "kernels/portable/row_op.hpp"

namespace troupe::detail::kernels {

/// What normalises a row.
template <class W>
struct Moments {
  TROUPE_SHARED W normalised(W x) const { return (x - mean) * scale; }

  W mean, scale;
};

template <class T>
struct NormRow : RowOperands<T, false> {
  using W = Wide<T>;
  W epsilon;
  bool centres;

  NormRow(const op::Norm& norm, Views views)
      : RowOperands<T, false>(views[0], views[1]),
        epsilon(static_cast<W>(norm.epsilon)),
        centres(norm.centres) {
    if (norm.has_gain) this->gain = views[2].as<T>();
    if (norm.has_bias) this->bias = views.back().as<T>();
  }

  // The variance takes a sweep of its own: from the sum of squares, a large mean would swamp it.
  template <class Row>
  TROUPE_SHARED void operator()(const Row& row, Index /*number*/) const {
    const auto count = static_cast<W>(this->x.columns);
    const W mean = centres ? row.sums([](auto e) { return std::array{e.x}; })[0] / count : 0;
    const W squares = row.sums([=](auto e) { return std::array{(e.x - mean) * (e.x - mean)}; })[0];
    const Moments<W> moments{mean, 1 / std::sqrt((squares / count) + epsilon)};
    row.write([=](auto e) { return multiply_add(moments.normalised(e.x), e.gain, e.bias); });
  }
};

template <class Machine>
void run(Machine& machine, const op::Norm& norm, Views views, Flag* /*flag*/) {
  with_floating(views[0].type, [&]<class T>(T) { machine.each_row(NormRow<T>(norm, views)); });
}

/// The input's gradient.
template <class T>
struct NormGradRow : RowOperands<T, true> {
  using W = Wide<T>;
  W epsilon;
  bool centres;
  /// Takes each row's, unless it is null.
  Moments<W>* moments = nullptr;

  NormGradRow(const op::NormGrad& norm, Views views)
      : RowOperands<T, true>(views[0], views[norm.outputs().count + 1],
                             views[norm.outputs().count]),
        epsilon(static_cast<W>(norm.epsilon)),
        centres(norm.centres) {
    if (norm.has_gain) this->gain = views.back().as<T>();
  }

  template <class Row>
  TROUPE_SHARED Moments<W> operator()(const Row& row, Index number) const {
    const auto count = static_cast<W>(this->x.columns);
    std::array<W, 2> plain{};
    if (centres) plain = row.sums([](auto e) { return std::array{e.x, e.error * e.gain}; });
    const W mean = plain[0] / count;
    const std::array<W, 2> spread = row.sums([=](auto e) {
      return std::array{(e.x - mean) * (e.x - mean), e.error * e.gain * (e.x - mean)};
    });
    const Moments<W> own{mean, 1 / std::sqrt((spread[0] / count) + epsilon)};
    // The parts of the error that only move the row's mean, or only its spread, have no effect.
    const W shift = plain[1] / count, stretch = spread[1] / count * own.scale;
    if (moments != nullptr && row.leads()) moments[number] = own;
    row.write([=](auto e) {
      return multiply_add(own.normalised(e.x), -stretch, multiply_add(e.error, e.gain, -shift)) *
             own.scale;
    });
    return own;
  }
};

/// The gradients of the gain and the bias, from partial sums that lie as [part][which][column].
template <class W>
struct ParameterGrads {
  ParameterGrads(const op::NormGrad& norm, Views views, W* partial, Index parts)
      : gain(views[1].data),
        bias(views[2].data),
        gain_type(views[1].type),
        bias_type(views[2].type),
        columns(views[0].size(1)),
        width(columns * (norm.centres ? 2 : 1)),
        partial(partial),
        parts(parts) {}

  TROUPE_SHARED void finish(Index at, W total) const {
    at < columns ? store(gain, gain_type, at, total) : store(bias, bias_type, at - columns, total);
  }

  TROUPE_SHARED void operator()(Index at) const {
    double total = 0;
    for (Index part = 0; part < parts; ++part) total += partial[(part * width) + at];
    finish(at, static_cast<W>(total));
  }

  void *gain, *bias;
  DType gain_type, bias_type;
  /// Of one gradient, and of all.
  Index columns, width;
  W* partial;
  Index parts;
};

/// One column of one part.
template <class T>
struct ColumnTerms {
  using W = Wide<T>;
  static constexpr Index part_rows = 64;
  NormGradRow<T> rows;
  ParameterGrads<W> grads;

  TROUPE_SHARED void operator()(Index job) const {
    const Index part = job / grads.columns, column = job % grads.columns;
    const Index end = lesser_of(rows.x.count, (part + 1) * part_rows);
    W of_gain = 0, of_bias = 0;
    for (Index row = part * part_rows; row < end; ++row) {
      const W error = widen(rows.error[row][column]);
      of_gain += error * rows.moments[row].normalised(widen(rows.x[row][column]));
      of_bias += error;
    }
    W* sums = grads.partial + (part * grads.width) + column;
    sums[0] = of_gain;
    if (rows.centres) sums[grads.columns] = of_bias;
  }
};

template <class Machine>
void run(Machine& machine, const op::NormGrad& norm, Views views, Flag* /*flag*/) {
  with_floating(views[0].type, [&]<class T>(T) {
    using W = Wide<T>;
    NormGradRow<T> rows(norm, views);
    const Index count = rows.x.count, parts = divide_up(count, ColumnTerms<T>::part_rows);
    auto* space =
        reinterpret_cast<W*>(machine.scratch(2 * (count + (parts * rows.x.columns)) * sizeof(W)));
    rows.moments = reinterpret_cast<Moments<W>*>(space);
    const ParameterGrads<W> grads(norm, views, space + (2 * count), parts);
    machine.each_row(rows);
    machine.each(parts * grads.columns, ColumnTerms<T>{rows, grads});
    machine.each(grads.width, grads);
  });
}

}  // namespace troupe::detail::kernels
