// The rows of row_op.hpp that a team keeps on the chip between its sweeps.
#pragma once

#include "kernels/cuda/loose.cuh"
#include "kernels/portable/row_op.hpp"

namespace troupe::detail::kernels {

/// One thread's packs of the input and of the error.
struct RowWords {
  uint4 x, error;
};

/// A row as packs, which lie on the aligned words of its output. So if it is `Loose`, the first may
/// begin before the row.
template <class Body, bool Loose>
struct RowInPacks {
  using T = typename Body::Stored;
  static constexpr int n = pack_size<T>;
  static constexpr int bytes_each = sizeof(T);

  __device__ __forceinline__ RowInPacks(const Body& body, Index number)
      : body(body),
        number(number),
        columns(static_cast<int>(body.x.columns)),
        lead(lead_of(body, number)) {}

  static __device__ __forceinline__ int lead_of(const Body& body, Index number) {
    return Loose ? misalignment(body.out[number]) / bytes_each : 0;
  }
  /// In the longest row.
  static Index packs_of(const Body& body) {
    return divide_up(body.x.columns + (Loose ? n - 1 : 0), n);
  }
  __device__ __forceinline__ int column_of(int pack) const { return (pack * n) - lead; }

  __device__ __forceinline__ Fetch<Loose> fetch(const T* row, int pack) const {
    return {row, column_of(pack) * bytes_each, columns * bytes_each};
  }

  /// The packs `first`, `first + step` and so on, in flight together.
  template <int Count>
  __device__ __forceinline__ std::array<RowWords, Count> load(int first, int step) const {
    std::array<Fetch<Loose>, Count> xs, errors;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      xs[i] = fetch(body.x[number], first + (i * step));
      if constexpr (Body::has_error) errors[i] = fetch(body.error[number], first + (i * step));
    }
    std::array<RowWords, Count> words;
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i] = {xs[i].words(), errors[i].words()};
    return words;
  }

  /// Calls visit(j, element, whether it is inside the row).
  template <class Visit>
  __device__ __forceinline__ unsigned each_element(int pack, const RowWords& words,
                                                   const Visit& visit) const {
    const unsigned mask = Loose ? inside_mask<n>(column_of(pack), columns) : (1U << n) - 1;
    const auto parameter = [&](const T* values, float otherwise) {
      Pack<T, n> all;
#pragma unroll
      for (T& each : all.at) each = narrow<T>(otherwise);
      return values != nullptr ? as_pack_of<T>(fetch(values, pack).words()) : all;
    };
    const Pack<T, n> x = as_pack_of<T>(words.x), error = as_pack_of<T>(words.error);
    const Pack<T, n> gain = parameter(body.gain, 1), bias = parameter(body.bias, 0);
#pragma unroll
    for (int j = 0; j < n; ++j) {
      visit(j,
            RowElement<float, int>{widen(x.at[j]), widen(error.at[j]), widen(gain.at[j]),
                                   widen(bias.at[j]), column_of(pack) + j},
            (mask >> j & 1) != 0);
    }
    return mask;
  }

  const Body& body;
  Index number;
  int columns, lead;
};

/// `Keeper` has each_pack(visit), which calls visit(pack, words) for those of this thread's packs
/// that begin before the row's end.
template <class Body, bool Loose, class Members, class Keeper>
struct TeamRow {
  using T = typename Body::Stored;

  template <class Terms>
  __device__ __forceinline__ auto sums(const Terms& terms) const {
    decltype(terms(RowElement<float, int>{})) totals{};
    const auto add = [](auto a, const auto& b) {
#pragma unroll
      for (unsigned i = 0; i < sizeof(a) / sizeof(float); ++i) a[i] += b[i];
      return a;
    };
    keeper.each_pack([&](int pack, const RowWords& words) {
      decltype(totals) own{};
      row.each_element(pack, words, [&](int /*j*/, auto element, bool inside) {
        const auto more = add(own, terms(element));
        if (inside) own = more;
      });
      totals = add(totals, own);
    });
    return team.reduce(totals, add);
  }

  /// A NaN need not win, since it spoils the sums that follow.
  __device__ __forceinline__ float peak() const {
    float own = least<float>();
    keeper.each_pack([&](int pack, const RowWords& words) {
      row.each_element(pack, words, [&](int /*j*/, auto element, bool inside) {
        if (inside) own = fmaxf(own, element.x);
      });
    });
    return team.reduce(own, [](float a, float b) { return fmaxf(a, b); });
  }

  template <class Result>
  __device__ __forceinline__ void write(const Result& result) const {
    keeper.each_pack([&](int pack, const RowWords& words) {
      Pack<float, pack_size<T>> values;
      const unsigned mask = row.each_element(
          pack, words,
          [&](int j, auto element, bool /*inside*/) { values.at[j] = result(element); });
      write_masked(row.body.out[row.number] + row.column_of(pack), narrow_pack<T>(values), mask);
    });
  }

  __device__ __forceinline__ bool leads() const { return team.lane == 0; }

  const RowInPacks<Body, Loose>& row;
  const Members& team;
  const Keeper& keeper;
};

/// Keeps a row in a team's registers.
template <class Body, bool Loose>
struct InRegisters {
  static constexpr int packs = Body::has_error ? 2 : 4;

  __device__ __forceinline__ InRegisters(const RowInPacks<Body, Loose>& row, int lane, int step)
      : row(row), lane(lane), step(step), words(row.template load<packs>(lane, step)) {}

  static Index threads_for(const Body& body) {
    return divide_up(RowInPacks<Body, Loose>::packs_of(body), packs);
  }

  template <class Visit>
  __device__ __forceinline__ void each_pack(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < packs; ++i) {
      if (row.column_of(lane + (i * step)) >= row.columns) break;
      // Or the compiler would keep each sweep's floats for the next, and run out of registers.
      hide(words[i].x);
      if constexpr (Body::has_error) hide(words[i].error);
      visit(lane + (i * step), words[i]);
    }
  }

  static __device__ __forceinline__ void hide(uint4& own) {
    asm volatile("" : "+r"(own.x), "+r"(own.y), "+r"(own.z), "+r"(own.w));
  }

  const RowInPacks<Body, Loose>& row;
  int lane, step;
  mutable std::array<RowWords, packs> words;
};

/// Whether a body needs its rows to be `Loose`.
template <class Body>
bool is_loose(const Body& body) {
  using T = typename Body::Stored;
  const auto aligns = [](const T* data, Index stride) {
    return packs_align(data, dtype_of<T>, stride, pack_size<T>);
  };
  return !aligns(body.out.data, body.out.stride) || !aligns(body.x.data, body.x.stride) ||
         !aligns(body.error.data, body.error.stride) || !aligns(body.gain, body.x.columns) ||
         !aligns(body.bias, 0);
}

/// The team for so many threads' work. Four lanes at least read whole sectors together.
inline int team_for(Index threads, int packs_each) {
  return power_of_two(std::max(threads, std::min<Index>(4, threads * packs_each / 2)), 1,
                      max_block_threads);
}

}  // namespace troupe::detail::kernels
