// What attention's kernels share. A block keeps a tile of one sequence's queries, or of its keys,
// and the tiles of the other kind pass through shared memory, each loading while the one before is
// used.
//
// Padding is never read: its place in a tile is filled with zeros. So a NaN there, or in another
// sequence, reaches no result.
#pragma once

#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/portable/attention.hpp"

namespace troupe::detail::kernels {

/// A block's warps each have M bands of its own tile. Heads are padded to `Size`. With `Changes`,
/// the kernel has `op::ScoreChanges`.
template <class Element, int Size, int Warps, int M, int Passing, bool Changes = false>
struct Tiling {
  using T = Element;
  using Rows = Tile<T, Size>;
  static constexpr int size = Size, m = M, threads = Warps * warp_threads;
  static constexpr bool changes = Changes;
  static constexpr int warp_rows = 16 * M, own = Warps * warp_rows, passing = Passing;
  /// A small head leaves so little to compute that it takes more blocks to hide their latency.
  static constexpr int blocks_on_sm = Rows::row_bytes <= 64 ? 4 : 2;

  /// With so many tiles of its own, and two pairs of passing ones.
  static constexpr std::size_t shared_bytes(int own_tiles) {
    return std::size_t{Rows::pitch} * ((own_tiles * own) + (4 * Passing));
  }
  static __device__ __forceinline__ int warp_top() {
    return static_cast<int>(threadIdx.x) / warp_threads * warp_rows;
  }
};

/// How a block moves heads between tensors and tiles.
template <class Shape>
struct HeadMover {
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  static constexpr int n = pack_size<T>, packs = Shape::size / n;

  /// Fills `Count` rows of `tile`, the first `count` of them from address_of(row).
  template <int Count, class AddressOf>
  __device__ __forceinline__ void load(Rows tile, int count, const AddressOf& address_of) const {
    const auto thread = static_cast<int>(threadIdx.x);
    if (!in_packs) {
#pragma unroll 4
      for (int i = thread; i < Count * Shape::size; i += Shape::threads) {
        const int row = i / Shape::size, column = i % Shape::size;
        tile[row][column] = row < count && column < size ? address_of(row)[column] : T{};
      }
      return;
    }
    static_assert(Shape::threads % packs == 0 && Count * packs % Shape::threads == 0);
    const int column = thread % packs * n;
#pragma unroll
    for (int top = 0; top < Count; top += Shape::threads / packs) {
      const int row = top + (thread / packs);
      start_copy<pack_bytes>(tile[row] + column, address_of(row) + column,
                             row < count && column < size);
    }
  }

  /// A warp writes `count` rows of its sums, from column `first` on, each times factor(m, half).
  /// They pass through `stage`, which only this warp uses.
  template <int Columns, class Factor, class AddressOf>
  __device__ __forceinline__ void store(const Sums<Shape::m, Columns>& sums, const Factor& factor,
                                        Rows stage, int count, int first,
                                        const AddressOf& address_of) const {
    __syncwarp();
    each_own_row<Shape::m>([&](int m, int half) {
      const float times = factor(m, half);
#pragma unroll
      for (int piece = 0; piece < Columns / 8; ++piece) {
        const Pack<float, 2> pair{
            {sums[m][piece][2 * half] * times, sums[m][piece][(2 * half) + 1] * times}};
        store_pack(stage[own_row(m, half)] + own_column(piece, 0), narrow_pack<T>(pair));
      }
    });
    __syncwarp();
#pragma unroll 2
    for (int i = lane_number(); i < Shape::warp_rows * Columns / n; i += warp_threads) {
      const int row = i / (Columns / n), column = i % (Columns / n) * n;
      if (row < count)
        write_some(address_of(row) + first + column, load_pack<n>(stage[row] + column),
                   size - first - column);
    }
  }

  int size;
  bool in_packs;
};

/// Blocks are numbered by head, then by part, tile and batch. Packed sequences have no batches.
/// Each begins a new tile, so its first is found from its start and its number, and some tiles are
/// empty.
struct BlockOrder {
  BlockOrder(const Sequences& sequences, Index heads, Index parts, Index rows, int tile_rows)
      : heads(static_cast<unsigned>(heads)),
        parts(static_cast<unsigned>(parts)),
        tiles(static_cast<unsigned>(sequences.packed() ? (rows / tile_rows) + sequences.count
                                                       : divide_up(rows, tile_rows))),
        blocks(heads * parts * tiles * (sequences.packed() ? 1 : sequences.count)) {}

  /// Each part is another sequence, so that the longest tiles of several start first. Few enough
  /// run together for the cache to keep what their blocks share.
  static BlockOrder in_bunches(const Sequences& sequences, Index heads, Index rows, int tile_rows) {
    BlockOrder order(sequences, heads, 1, rows, tile_rows);
    if (sequences.packed()) return order;
    order.parts_are_sequences = true;
    order.parts = static_cast<unsigned>(std::max<Index>(48 / heads, 1));
    while (sequences.count % order.parts != 0) --order.parts;
    return order;
  }

  unsigned heads, parts, tiles;
  Index blocks;
  bool parts_are_sequences = false;
};

template <int TileRows>
struct BlockPlace {
  /// `backwards` takes a sequence's last tiles first, for where those have the most to do.
  __device__ __forceinline__ BlockPlace(const BlockOrder& order, const Sequences& sequences,
                                        bool backwards)
      : head(static_cast<int>(blockIdx.x % order.heads)),
        part(static_cast<int>(blockIdx.x / order.heads % order.parts)) {
    const unsigned rest = blockIdx.x / order.heads / order.parts;
    Index tile = rest % order.tiles, number = rest / order.tiles;
    if (backwards) tile = order.tiles - 1 - tile;
    if (sequences.packed()) {
      const auto first_tile = [&](Index of) { return (sequences.start_of(of) / TileRows) + of; };
      // Each lane of a warp tries one place.
      for (Index span = sequences.count; span > 1;) {
        const Index step = divide_up(span, warp_threads), offset = lane_number() * step;
        const int last =
            31 - __clz(static_cast<int>(
                     __ballot_sync(~0U, offset < span && first_tile(number + offset) <= tile) | 1));
        number += last * step;
        span = lesser_of(step, span - (last * step));
      }
      tile -= first_tile(number);
    }
    sequence = sequences[order.parts_are_sequences ? (number * order.parts) + part : number];
    top = tile >= 0 && tile < (1 << 30) / TileRows ? static_cast<int>(tile) * TileRows : 1 << 30;
  }

  int head, part;
  Sequence sequence;
  /// The tile's first row.
  int top;
};

/// The keys that each of a thread's queries sees, and those that all and any of its warp's do.
template <int M>
struct KeyLimits {
  template <class LimitOf>
  __device__ __forceinline__ explicit KeyLimits(const LimitOf& limit_of) {
    each_own_row<M>([&](int m, int half) {
      const int own = of[m][half] = limit_of(own_row(m, half));
      all = min(all, own);
      any = max(any, own);
    });
    all = Team::butterfly(all, warp_threads, ~0U, [](int a, int b) { return min(a, b); });
    any = Team::butterfly(any, warp_threads, ~0U, [](int a, int b) { return max(a, b); });
  }

  /// Sets the others' places in a tile of keys from `first` on.
  template <int Keys>
  __device__ __forceinline__ void hide_unseen(Sums<M, Keys>& sums, int first, float value) const {
    if (first + Keys <= all) return;
    each_own_row<M>([&](int m, int half) {
      const int left = of[m][half] - first - own_column(0, 0);
      each_in_row<Keys>(half, [&](int piece, int i) {
        if ((8 * piece) + (i % 2) >= left) sums[m][piece][i] = value;
      });
    });
  }

  std::array<std::array<int, 2>, M> of;
  int all = std::numeric_limits<int>::max(), any = 0;
};

/// Passes the keys in [begin, end) and their values through two pairs of tiles, as use(first, keys,
/// values). load(first, keys, values) starts to fill a pair. Copies that were started before are
/// finished by then too.
template <class Shape, class Load, class Use>
__device__ __forceinline__ void pass_tiles(typename Shape::Rows tiles, int begin, int end,
                                           const Load& load, const Use& use) {
  const auto with_pair = [&](const auto& function, int first, int stage) {
    if (first < end)
      function(first, tiles.from(2 * stage * Shape::passing),
               tiles.from(((2 * stage) + 1) * Shape::passing));
  };
  with_pair(load, begin, 0);
  finish_copies();
#pragma unroll 1
  for (int first = begin, stage = 0; first < end; first += Shape::passing, stage ^= 1) {
    with_pair(load, first + Shape::passing, stage ^ 1);
    with_pair(use, first, stage);
    finish_copies();
  }
}

/// The same for one head of a sequence.
template <class Shape, class Use>
__device__ __forceinline__ void pass_keys(const AttentionOperands<typename Shape::T>& job,
                                          const HeadMover<Shape>& mover, typename Shape::Rows tiles,
                                          const Sequence& sequence, Index key_head, int begin,
                                          int end, const Use& use) {
  const auto load = [&](int first, auto keys, auto values) {
    const auto from = [&](const auto& heads) {
      return [top = heads.at(sequence.batch, sequence.start + first, key_head),
              step = heads.token_stride](int row) { return top + (row * step); };
    };
    mover.template load<Shape::passing>(keys, end - first, from(job.k));
    mover.template load<Shape::passing>(values, end - first, from(job.v));
  };
  pass_tiles<Shape>(tiles, begin, end, load, use);
}

/// Calls `visit` with a value of the views' type and the size that its heads are padded to, if
/// there are kernels for those.
template <class Visit>
bool with_head_size(const View& q, const Visit& visit) {
  return with_floating(q.type, [&]<class T>(T) {
    const auto try_size = [&]<int Size>(std::integral_constant<int, Size> size) {
      if constexpr (!std::is_same_v<T, double> && Size * sizeof(T) <= 512) {
        if (q.size(3) <= Size) return visit(T{}, size), true;
      }
      return false;
    };
    return try_size(std::integral_constant<int, 32>{}) ||
           try_size(std::integral_constant<int, 64>{}) ||
           try_size(std::integral_constant<int, 128>{}) ||
           try_size(std::integral_constant<int, 256>{});
  });
}

inline bool heads_are_in_packs(std::initializer_list<const View*> heads) {
  return std::ranges::all_of(heads, [](const View* view) {
    return is_in_packs(*view, static_cast<int>(pack_bytes / size_of(view->type)));
  });
}
inline bool heads_are_in_packs(const op::ViewsOf<op::Attention>& views) {
  return heads_are_in_packs({&views.y, &views.q, &views.k, &views.v});
}
inline bool heads_are_in_packs(const op::ViewsOf<op::AttentionGrad>& views) {
  return heads_are_in_packs(views.forward) &&
         heads_are_in_packs({&views.of_q, &views.of_k, &views.of_v, &views.output_gradient});
}

}  // namespace troupe::detail::kernels
