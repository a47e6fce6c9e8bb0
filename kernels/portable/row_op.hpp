// What an op that sweeps each row a few times is written against: a softmax, a norm, a loss.
//
// Its *body* derives from `RowOperands`, and is called as body(row, number) by every thread that
// shares the row. A row offers:
//   sums(terms)    the totals of terms(element), which is a std::array
//   peak()         the greatest x
//   write(result)  stores result(element) for each. It comes last
//   leads()        true on one of the threads
// Each machine decides where the row is kept between the sweeps.
#pragma once

#include <array>

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

template <class T, bool HasError>
struct RowOperands {
  using Stored = T;
  static constexpr bool has_error = HasError;

  RowOperands(const View& out, const View& x, const View& error) : out(out), x(x), error(error) {}
  RowOperands(const View& out, const View& x) : RowOperands(out, x, x) {}

  Rows<T> out, x, error;
  /// A value for each column. Null stands for ones, and for zeros.
  const T* gain = nullptr;
  const T* bias = nullptr;
};

/// Only those that a body uses are loaded.
template <class W, class Column>
struct RowElement {
  W x, error, gain, bias;
  Column column;
};

/// A row that each sweep reads where it lies.
template <class T, class Team, class Column = Index>
struct PlainRow {
  using W = Wide<T>;

  TROUPE_SHARED RowElement<W, Column> element(Column j) const {
    return {widen(x[j]), widen(error[j]), gain != nullptr ? widen(gain[j]) : 1,
            bias != nullptr ? widen(bias[j]) : 0, j};
  }

  template <class Terms>
  TROUPE_SHARED auto sums(const Terms& terms) const {
    decltype(terms(element(0))) totals;
    std::array<typename Team::template Total<W>, sizeof(totals) / sizeof(W)> own{};
    for (Column j = team.lane; j < columns; j += team.size) {
      const auto each = terms(element(j));
      for (std::size_t i = 0; i < own.size(); ++i) own[i] += each[i];
    }
    for (std::size_t i = 0; i < own.size(); ++i) totals[i] = static_cast<W>(team.sum(own[i]));
    return totals;
  }

  TROUPE_SHARED W peak() const {
    W own = least<W>();
    for (Column j = team.lane; j < columns; j += team.size) own = greater_of(own, widen(x[j]));
    return team.max(own);
  }

  template <class Result>
  TROUPE_SHARED void write(const Result& result) const {
    for (Column j = team.lane; j < columns; j += team.size) out[j] = narrow<T>(result(element(j)));
  }

  TROUPE_SHARED bool leads() const { return team.lane == 0; }

  Team team;
  Column columns;
  T* out;
  const T *x, *error, *gain, *bias;
};

/// Makes a body one for `Machine::rows`.
template <class Body>
struct OnPlainRows {
  Body body;

  template <class Team>
  TROUPE_SHARED void operator()(const Team& team, Index number) const {
    body(PlainRow<typename Body::Stored, Team>{team, body.x.columns, body.out[number],
                                               body.x[number], body.error[number], body.gain,
                                               body.bias},
         number);
  }
};

}  // namespace troupe::detail::kernels
