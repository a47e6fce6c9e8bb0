// Pooling and resizing. Every element of a result gathers its own terms, in the backward pass too,
// so no two threads add to one place.
#pragma once

#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {

/// One axis's windows. W is the type in which PyTorch works out their places.
template <class W>
struct ResampledAxis {
  using Kind = op::Resample::Windows;
  using Total = op::Resample::Total;

  /// So many sources, from `first` on and `step` apart. Only a resize's may lie outside, and then
  /// the edge stands for them.
  struct Window {
    int first, count, step;
    /// A pool's weight, or how far a resize's place lies past the source before it.
    W share;
  };

  ResampledAxis(const op::Resample& resample, int axis, const View& source, const View& target)
      : kind(resample.windows),
        total(resample.total),
        aligns_corners(resample.aligns_corners),
        slide(resample.axes.at(axis).slide),
        size(resample.axes.at(axis).size),
        sources(static_cast<int>(source.size(axis + 1))),
        targets(static_cast<int>(target.size(axis + 1))),
        scale(static_cast<W>(resample.axes.at(axis).scale)) {}

  TROUPE_SHARED bool is_pool() const { return kind <= Kind::adaptive; }

  TROUPE_SHARED Window sliding(int target) const {
    const int start = (target * slide.stride) - slide.padding, step = slide.dilation;
    const int skipped = start < 0 ? (step - 1 - start) / step : 0;
    const int count = lesser_of(size, (sources - start + step - 1) / step) - skipped;
    const int divisor = total == Total::padded_mean
                            ? lesser_of(size, sources + slide.padding - start)
                        : total == Total::mean ? count
                                               : 1;
    return {start + (skipped * step), count, step, W{1} / static_cast<W>(divisor)};
  }

  TROUPE_SHARED Window operator[](int target) const {
    if (kind == Kind::sliding) return sliding(target);
    if (kind == Kind::adaptive) {
      const auto first = static_cast<int>(Index{target} * sources / targets);
      const int count = static_cast<int>(((Index{target + 1} * sources) - 1) / targets) + 1 - first;
      return {first, count, 1, W{1} / static_cast<W>(count)};
    }
    const W centre = (static_cast<W>(target) + W{0.5}) * scale, edge = target * scale;
    if (kind <= Kind::nearest_exact)
      return {static_cast<int>(static_cast<float>(kind == Kind::nearest ? edge : centre)), 1, 1, 0};
    if (scale == 1) return {target, 1, 1, 0};
    W place = aligns_corners ? edge : centre - W{0.5};
    if (kind == Kind::linear) place = greater_of(place, W{0});
    const W before = std::floor(place);
    return kind == Kind::linear ? Window{static_cast<int>(before), 2, 1, place - before}
                                : Window{static_cast<int>(before) - 1, 4, 1, place - before};
  }

  TROUPE_SHARED int source_of(const Window& window, int tap) const {
    return lesser_of(greater_of(window.first + (tap * window.step), 0), sources - 1);
  }

  TROUPE_SHARED W weight_of(const Window& window, int tap) const {
    if (is_pool()) return window.share;
    if (window.count <= 2) return tap == 0 ? 1 - window.share : window.share;
    // Keys's cubic, with PyTorch's parameter.
    constexpr W a = -0.75;
    const W far = std::abs(window.share + 1 - static_cast<W>(tap));
    return tap == 1 || tap == 2 ? ((((a + 2) * far) - (a + 3)) * far * far) + 1
                                : a * (((((far - 5) * far) + 8) * far) - 4);
  }

  /// All the weight that a source has in the window of one of its `targets_of`.
  TROUPE_SHARED W weight_in(int target, int source) const {
    if (total == Total::max) return 1;
    const Window window = (*this)[target];
    if (is_pool()) return window.share;
    W sum = 0;
    for (int tap = 0; tap < window.count; ++tap)
      sum += source_of(window, tap) == source ? weight_of(window, tap) : 0;
    return sum;
  }

  /// The range of those whose windows span this source.
  TROUPE_SHARED std::array<int, 2> targets_of(int source) const {
    if (kind == Kind::sliding) {
      const int place = source + slide.padding, early = place - ((size - 1) * slide.dilation);
      return {early > 0 ? (early + slide.stride - 1) / slide.stride : 0,
              lesser_of((place / slide.stride) + 1, targets)};
    }
    std::array<int, 2> range{};
    for (int side = 0; side < 2; ++side) {
      for (int high = targets; range[side] < high;) {
        const int middle = range[side] + ((high - range[side]) / 2);
        const Window window = (*this)[middle];
        const bool is_early = side == 0 ? source_of(window, window.count - 1) < source
                                        : source_of(window, 0) <= source;
        is_early ? range[side] = middle + 1 : high = middle;
      }
    }
    return range;
  }

  Kind kind;
  Total total;
  bool aligns_corners;
  op::Slide slide;
  int size, sources, targets;
  W scale;
};

/// In the two passes below, a thread has N adjacent elements along the inner axis.
template <class T>
struct Resampling {
  using W = Wide<T>;

  TROUPE_SHARED bool is_max() const { return down.total == op::Resample::Total::max; }

  ResampledAxis<W> down, across;
  Index depth;
  T* out;
  std::int32_t* winners;
  const T* in;
};

/// Unless it is `InPacks`, a thread has the same element of N planes instead, which still share the
/// work of finding the windows.
template <class T, int N, bool InPacks>
struct TargetElements : Resampling<T> {
  using W = Wide<T>;

  Index jobs() const {
    return divide_up(planes, InPacks ? 1 : N) * target_step() / (InPacks ? N : 1);
  }
  TROUPE_SHARED Index target_step() const {
    return this->depth * this->down.targets * this->across.targets;
  }

  TROUPE_SHARED void operator()(Index job) const {
    const ResampledAxis<W>&down = this->down, &across = this->across;
    const PlaneElement at(job, down.targets, across.targets, this->depth / (InPacks ? N : 1));
    const auto rows = down[static_cast<int>(at.y)], columns = across[static_cast<int>(at.x)];
    const Index first = at.outer * (InPacks ? 1 : N),
                step = this->depth * down.sources * across.sources;
    const int count = InPacks ? N : static_cast<int>(lesser_of<Index>(planes - first, N));
    const T* plane = this->in + (first * step) + (at.inner * (InPacks ? N : 1));
    const auto load = [&](const T* from) {
      if constexpr (InPacks) return load_pack<N>(from);
      Pack<T, N> pack{};
      TROUPE_UNROLL
      for (int k = 0; k < N; ++k) {
        if (k < count) pack.at[k] = from[k * step];
      }
      return pack;
    };
    Pack<W, N> totals;
    Pack<std::int32_t, N> winners;
    TROUPE_UNROLL
    for (int k = 0; k < N; ++k) {
      totals.at[k] = this->is_max() ? least<W>() : -W{0};
      winners.at[k] = -1;
    }
    for (int i = 0; i < rows.count; ++i) {
      for (int j = 0; j < columns.count; ++j) {
        const int place = (down.source_of(rows, i) * across.sources) + across.source_of(columns, j);
        const Pack<T, N> pack = load(plane + (place * this->depth));
        if (this->is_max()) {
          keep_greatest(totals, winners, pack, place);
          continue;
        }
        const W weight = down.weight_of(rows, i) * across.weight_of(columns, j);
        TROUPE_UNROLL
        for (int k = 0; k < N; ++k) totals.at[k] += weight * widen(pack.at[k]);
      }
    }
    write(InPacks ? job * N : job + ((first - at.outer) * target_step()), count, totals, winners);
  }

  static TROUPE_SHARED void keep_greatest(Pack<W, N>& totals, Pack<std::int32_t, N>& winners,
                                          const Pack<T, N>& pack, int place) {
    TROUPE_UNROLL
    for (int k = 0; k < N; ++k) {
      const W value = widen(pack.at[k]);
      const bool wins = value > totals.at[k] || is_nan(value) || winners.at[k] < 0;
      totals.at[k] = wins ? value : totals.at[k];
      winners.at[k] = wins ? place : winners.at[k];
    }
  }

  TROUPE_SHARED void write(Index at, [[maybe_unused]] int count, const Pack<W, N>& totals,
                           const Pack<std::int32_t, N>& winners) const {
    const Pack<T, N> results = narrow_pack<T>(totals);
    if constexpr (InPacks) {
      write_pack(this->out + at, results);
      if (this->winners != nullptr) store_pack(this->winners + at, winners);
    } else {
      TROUPE_UNROLL
      for (int k = 0; k < N; ++k, at += target_step()) {
        if (k < count) this->out[at] = results.at[k];
        if (k < count && this->winners != nullptr) this->winners[at] = winners.at[k];
      }
    }
  }

  Index planes;
};

template <class T, int N>
struct SourceGradients : Resampling<T> {
  using W = Wide<T>;

  TROUPE_SHARED void operator()(Index job) const {
    const ResampledAxis<W>&down = this->down, &across = this->across;
    const PlaneElement at(job, down.sources, across.sources, this->depth / N);
    const auto y = static_cast<int>(at.y), x = static_cast<int>(at.x);
    const std::array<int, 2> rows = down.targets_of(y), columns = across.targets_of(x);
    Pack<W, N> totals{};
    for (int i = rows[0]; i < rows[1]; ++i) {
      const W of_row = down.weight_in(i, y);
      for (int j = columns[0]; j < columns[1]; ++j) {
        const Index offset =
            (((((at.outer * down.targets) + i) * across.targets) + j) * this->depth) +
            (at.inner * N);
        const Pack<T, N> pack = load_pack<N>(this->in + offset);
        const Pack<std::int32_t, N> winners =
            this->is_max() ? load_pack<N>(this->winners + offset) : Pack<std::int32_t, N>{};
        const W weight = of_row * across.weight_in(j, x);
        TROUPE_UNROLL
        for (int k = 0; k < N; ++k) {
          if (!this->is_max() || winners.at[k] == (y * across.sources) + x)
            totals.at[k] += weight * widen(pack.at[k]);
        }
      }
    }
    write_pack(this->out + (job * N), narrow_pack<T>(totals));
  }
};

template <class Machine>
void run(Machine& machine, const op::Resample& resample, Views views, Flag* /*flag*/) {
  const op::ViewsOf<op::Resample> own = named(resample, views);
  const View &source = resample.backwards ? own.out : own.in,
             &target = resample.backwards ? own.in : own.out;
  with_floating(own.in.type, [&]<class T>(T) {
    const auto take = [&]<int N>(std::integral_constant<int, N> /*elements*/) {
      const Resampling<T> job{{resample, 0, source, target},
                              {resample, 1, source, target},
                              source.size(3),
                              own.out.as<T>(),
                              own.winners != nullptr ? own.winners->as<std::int32_t>() : nullptr,
                              own.in.as<T>()};
      if (resample.backwards)
        return machine.each(own.out.layout.count() / N, SourceGradients<T, N>{job});
      const auto each = [&](const auto& targets) { machine.each(targets.jobs(), targets); };
      // An adaptive pool has few windows, each of which keeps a thread busy.
      if (N == 1 && resample.windows != op::Resample::Windows::adaptive)
        return each(TargetElements<T, 8, false>{job, source.size(0)});
      each(TargetElements<T, N, true>{job, source.size(0)});
    };
    constexpr int n = pack_size<T>;
    std::ranges::all_of(views, [](const View& view) { return is_in_packs(view, n); })
        ? take(std::integral_constant<int, n>{})
        : take(std::integral_constant<int, 1>{});
  });
}

}  // namespace troupe::detail::kernels
