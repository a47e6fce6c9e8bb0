// What hides or changes a warp's tile of scores, whose rows are queries or else keys.
#pragma once

#include "kernels/cuda/hopper/ring.cuh"

namespace troupe::detail::kernels::hopper {

/// Calls visit(piece, i) for each of this thread's scores.
template <int Columns, class Visit>
__device__ __forceinline__ void each_score(const Visit& visit) {
  each_own_row<1>([&](int /*m*/, int half) {
    each_in_row<Columns>(half, [&](int piece, int i) { visit(piece, i); });
  });
}

/// The columns that each of a thread's rows sees.
struct SeenColumns {
  /// range_of(row) gives the first and the end, for a row of the warp.
  template <class RangeOf>
  __device__ __forceinline__ explicit SeenColumns(const RangeOf& range_of)
      : of{range_of(own_row(0, 0)), range_of(own_row(0, 1))},
        all{__reduce_max_sync(~0U, max(of[0].x, of[1].x)),
            __reduce_min_sync(~0U, min(of[0].y, of[1].y))} {}

  /// Sets the others' places in a tile from column `first` on.
  template <int Columns>
  __device__ __forceinline__ void hide_unseen(Sums<1, Columns>& sums, int first,
                                              float value) const {
    if (first >= all.x && first + Columns <= all.y) return;
    each_own_row<1>([&](int m, int half) {
      const int begin = of[half].x - first - own_column(0, 0),
                end = of[half].y - first - own_column(0, 0);
      each_in_row<Columns>(half, [&](int piece, int i) {
        const int column = (8 * piece) + (i % 2);
        if (column < begin || column >= end) sums[m][piece][i] = value;
      });
    });
  }

  std::array<int2, 2> of;
  /// What every row of the warp sees.
  int2 all;
};

/// A bias or a mask, whose tiles come with each step. Its rows are padded, so that a warp's reads
/// fall on different banks.
struct ScoreMap {
  ScoreMap(const View* given, unsigned queries, unsigned keys) {
    if (given == nullptr) return;
    View view = *given;
    for (int axis = 0; axis < 3; ++axis) {
      varies[axis] = view.stride(axis) != 0 && view.size(axis) > 1 ? 1 : 0;
      if (varies[axis] == 0) view.layout.shape[axis] = 1;
    }
    const auto size = static_cast<unsigned>(size_of(view.type));
    const unsigned rows = varies[2] != 0 ? queries : 1, columns = keys + (size == 1 ? 16 : 8);
    map = map_of(view, {1, 1, rows, columns}, false);
    pitch = static_cast<int>(varies[2] * columns * size);
    bytes = static_cast<int>(rows * columns * size);
  }

  static bool suits(const View* view) {
    if (view == nullptr) return true;
    Index steps = 0;
    for (int axis = 0; axis < 3; ++axis) steps |= view->size(axis) > 1 ? view->stride(axis) : 0;
    return view->memory == Memory::device && view->stride(3) == 1 &&
           packs_align(view->data, view->type, steps,
                       static_cast<int>(pack_bytes / size_of(view->type)));
  }
  __host__ __device__ int room() const { return (bytes + 127) / 128 * 128; }

  __device__ __forceinline__ void start(std::byte* to, Barrier& barrier,
                                        const ScorePlace& at) const {
    if (bytes == 0) return;
    start_box(to, map, barrier,
              {static_cast<int>(at.batch) * varies[0], static_cast<int>(at.head) * varies[1],
               static_cast<int>(at.query) * varies[2], static_cast<int>(at.key)});
  }

  /// Calls use(piece, i, value) for each of this thread's scores.
  template <class Value, class Shape, bool RowsAreKeys, class Use>
  __device__ __forceinline__ void read(const std::byte* tile, const Use& use) const {
    each_own_row<1>([&](int m, int half) {
      const int row = Shape::warp_top() + own_row(m, half);
      if constexpr (RowsAreKeys) {
        each_in_row<Shape::passing>(half, [&](int piece, int i) {
          use(piece, i, reinterpret_cast<const Value*>(tile + (own_column(piece, i) * pitch))[row]);
        });
      } else {
#pragma unroll
        for (int piece = 0; piece < Shape::passing / 8; ++piece) {
          const auto pair = load_pack<2>(reinterpret_cast<const Value*>(tile + (row * pitch)) +
                                         own_column(piece, 0));
          use(piece, 2 * half, pair.at[0]);
          use(piece, (2 * half) + 1, pair.at[1]);
        }
      }
    });
  }

  CUtensorMap map{};
  /// 1 for each of the batch, the heads and the queries that it is not the same along.
  std::array<int, 3> varies{};
  int pitch = 0, bytes = 0;
};

/// A kernel's argument: the bias and the mask, if it has changes.
template <class Shape, bool RowsAreKeys = false, bool = Shape::changes>
struct ScoreMaps {
  explicit ScoreMaps(const op::ScoreChanges::Operands<const View>& /*views*/) {}
  __host__ __device__ int room() const { return 0; }
  __device__ __forceinline__ int start(std::byte* /*to*/, Barrier& /*barrier*/,
                                       const ScorePlace& /*at*/) const {
    return 0;
  }
};

template <class Shape, bool RowsAreKeys>
struct ScoreMaps<Shape, RowsAreKeys, true> {
  using T = typename Shape::T;
  static constexpr unsigned queries = RowsAreKeys ? Shape::passing : Shape::own,
                            keys = RowsAreKeys ? Shape::own : Shape::passing;

  explicit ScoreMaps(const op::ScoreChanges::Operands<const View>& views)
      : bias(views.bias, queries, keys), mask(views.mask, queries, keys) {}
  __host__ __device__ int room() const { return bias.room() + mask.room(); }

  /// Returns how many bytes will come.
  __device__ __forceinline__ int start(std::byte* to, Barrier& barrier,
                                       const ScorePlace& at) const {
    bias.start(to, barrier, at);
    mask.start(to + bias.room(), barrier, at);
    return bias.bytes + mask.bytes;
  }

  /// Adds the bias. A hidden score becomes minus infinity, also if it was a NaN.
  __device__ __forceinline__ void apply(Sums<1, Shape::passing>& scores, const std::byte* tiles,
                                        bool has_wide_bias) const {
    const auto add = [&](int piece, int i, auto value) {
      float& score = scores[0][piece][i];
      score = widen(value) == least<float>() ? least<float>() : score + widen(value);
    };
    if (has_wide_bias) {
      bias.read<float, Shape, RowsAreKeys>(tiles, add);
    } else if (bias.bytes != 0) {
      bias.read<T, Shape, RowsAreKeys>(tiles, add);
    }
    if (mask.bytes == 0) return;
    mask.read<std::uint8_t, Shape, RowsAreKeys>(tiles + bias.room(),
                                                [&](int piece, int i, int is_seen) {
                                                  if (is_seen == 0)
                                                    scores[0][piece][i] = least<float>();
                                                });
  }

  ScoreMap bias, mask;
};

/// Of one of this thread's scores, in a tile whose first is at `corner`.
template <class Shape, bool RowsAreKeys = false>
__device__ __forceinline__ ScorePlace place_of(ScorePlace corner, int piece, int i) {
  (RowsAreKeys ? corner.key : corner.query) += Shape::warp_top() + own_row(0, i / 2);
  (RowsAreKeys ? corner.query : corner.key) += own_column(piece, i);
  return corner;
}

/// A block that owns a tile of queries, and the keys that pass it.
template <class Shape>
struct QueryBlock {
  using T = typename Shape::T;

  __device__ __forceinline__ QueryBlock(const AttentionOperands<T>& job, const ScoreRule<T>& rule,
                                        const BlockOrder& order)
      : at(order, job.sequences, /*backwards=*/true),
        key_head(at.head / static_cast<int>(job.group)),
        // A bias or a mask is copied from a multiple of 16 bytes on.
        begin(rule.first_key_for(at.sequence, at.top) / 16 * 16),
        end(at.top < at.sequence.queries
                ? at.sequence.keys_seen_by(min(at.top + Shape::own, at.sequence.queries) - 1)
                : 0),
        seen([&](int row) {
          const int query = at.top + Shape::warp_top() + row;
          return int2{rule.first_key_for(at.sequence, query), at.sequence.keys_seen_by(query)};
        }) {}

  __device__ __forceinline__ int steps() const {
    return (max(end - begin, 0) + Shape::passing - 1) / Shape::passing;
  }
  __device__ __forceinline__ int first_of(int step) const {
    return begin + (step * Shape::passing);
  }
  __device__ __forceinline__ ScorePlace corner(int step) const {
    return {at.sequence.batch, at.head, at.sequence.start + at.top,
            at.sequence.start + first_of(step)};
  }
  /// How many of this warp's rows the tensors have.
  __device__ __forceinline__ int rows() const {
    return at.sequence.query_rows - at.top - Shape::warp_top();
  }
  __device__ __forceinline__ int token_of(int row) const {
    return at.sequence.start + at.top + Shape::warp_top() + row;
  }

  template <class Maps, class Ring>
  __device__ __forceinline__ void fill(const Maps& maps, const Ring& ring, int step) const {
    if (lane_number() != 0) return;
    Barrier& barrier = ring.barrier(step);
    const int token = at.sequence.start + first_of(step);
    maps.k.start(ring.other(step, 0), barrier, at.sequence.batch, token, key_head);
    maps.v.start(ring.other(step, 1), barrier, at.sequence.batch, token, key_head);
    barrier.arrive_and_expect_tx((2 * Shape::Other::bytes) +
                                 maps.scores.start(ring.extra(step), barrier, corner(step)));
  }

  BlockPlace<Shape::own> at;
  int key_head, begin, end;
  SeenColumns seen;
};

/// Whether bulk copies can read these heads, and the bias and the mask.
inline bool can_copy(std::initializer_list<const View*> heads,
                     const op::ViewsOf<op::Attention>& views) {
  const auto& changes = views.mask.changes;
  const bool has_tiles = changes.bias != nullptr || changes.mask != nullptr;
  return std::ranges::all_of(heads,
                             [](const View* view) {
                               return view->memory == Memory::device && !view->layout.repeats() &&
                                      view->layout.count() > 0;
                             }) &&
         ScoreMap::suits(changes.bias) && ScoreMap::suits(changes.mask) &&
         (!has_tiles || views.mask.starts == nullptr) && is_present();
}

/// A window alone needs no kernel of its own.
template <class T>
bool has_changes(const ScoreRule<T>& rule) {
  return rule.bias.data != nullptr || rule.mask.data != nullptr || rule.seeds.data != nullptr ||
         rule.cap != 0;
}

}  // namespace troupe::detail::kernels::hopper
