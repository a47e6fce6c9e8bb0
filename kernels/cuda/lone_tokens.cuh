// Attention of lone tokens to a cache of pages. The time is that of reading the keys, and for few
// tokens, of waiting for memory. So a block prepares its own heads, and starts on the keys while
// the kernels before it still run.
//
// A block's rows are the heads that share its keys. Its warps take turns along those, each through
// two pairs of tiles of its own, and meet only to merge their sums.
#pragma once

#include "kernels/cuda/key_spans.cuh"

namespace troupe::detail::kernels {

/// What one warp does.
template <class T, int Size>
using LoneTiling =
    Tiling<T, Size, 1, 1, std::clamp<int>(4096 / (Size * sizeof(T)), op::page_tokens, 64)>;

/// It makes the compiler work out the addresses while the kernel before still runs.
template <class Place>
__device__ __forceinline__ void prefetch_place(const Place& place) {
  prefetch(place.from);
  if (place.gain != nullptr) prefetch(place.gain);
  if (place.value != nullptr) prefetch(place.value);
  if (place.angles != nullptr) prefetch(place.angles);
}

template <class Shape>
class LonePass : public SpanWork<Shape> {
 public:
  using Work = SpanWork<Shape>;
  using Work::head, Work::item, Work::job, Work::key_head, Work::list, Work::rows, Work::span,
      Work::Work;
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  using Softmax = RunningSoftmax<1, /*UpperHalf=*/true>;

  /// The queries are followed by the token's own key and value.
  static constexpr int head_rows = Work::most_rows + 2;
  static constexpr int ring_rows = 4 * Shape::passing, most_warps = 8;

  __device__ __forceinline__ void attend(const PrepareHeads<T>& heads, bool waits) const {
    int next = span.begin + (warp() * Shape::passing);
    typename Work::TilePages pages = this->pages_from(next);
    T* const home = job.key_at(job.tokens.rows[span.token], key_head);
    const auto load_next = [&](int stage) {
      if (next < span.end)
        this->load_pages(pages, min(span.end, span.position) - next, tile(stage, 0),
                         tile(stage, 1));
      end_lot();
      next += warps() * Shape::passing;
      pages = this->pages_from(next);
    };
#pragma unroll 1
    for (int stage = 0; stage < 2; ++stage) load_next(stage);
    prepare(heads, waits);
    if (warp() == warps() - 1 && has_own_key() && head % (job.heads / job.key_heads) == 0)
      copy_own_key(home, home + job.to_values());

    const KeyLimits<1> limits([&](int /*row*/) { return span.end; });
    Softmax softmax;
    Sums<1, Shape::size> sums{};
#pragma unroll 1
    for (int first = span.begin + (warp() * Shape::passing), stage = 0; first < span.end;
         first += warps() * Shape::passing, stage ^= 1) {
      const Rows keys = tile(stage, 0), values = tile(stage, 1);
      finish_lots<1>();
      if (const int row = span.position - first; row < Shape::passing && has_own_key())
        copy_own_key(keys[row], values[row]);
      softmax.template add_keys<Shape>(
          sums, queries(), keys, values, job.scale, limits, first,
          [&](auto& scores) { this->hide_before_window(scores, first); });
      __syncwarp();
      load_next(stage);
    }
    softmax.finish();
    merge_warps(softmax, sums);
    if (span.parts > 1) this->arrive();
  }

 private:
  static __device__ __forceinline__ int warp() {
    return static_cast<int>(threadIdx.x / warp_threads);
  }
  static __device__ __forceinline__ int warps() {
    return static_cast<int>(blockDim.x / warp_threads);
  }
  static __device__ __forceinline__ Rows queries() { return {dynamic_shared<std::byte>()}; }
  static __device__ __forceinline__ Rows own_key() { return queries().from(Work::most_rows); }
  static __device__ __forceinline__ Rows ring_of(int warp) {
    return queries().from(head_rows + (warp * ring_rows));
  }
  static __device__ __forceinline__ Rows tile(int stage, int number) {
    return ring_of(warp()).from(((2 * stage) + number) * Shape::passing);
  }
  __device__ __forceinline__ bool has_own_key() const { return span.position < span.end; }

  /// For the whole block. It `waits` for the kernel before only once it needs q, k and v.
  __device__ __forceinline__ void prepare(const PrepareHeads<T>& heads, bool waits) const {
    constexpr int pairs_each = Shape::size > 128 ? 4 : 2,
                  team_size = Shape::size / (2 * pairs_each);
    const Team team(team_size);
    const auto place_of = [&](int row) {
      return row < rows ? heads.place_of_query(span.token, head + row, queries()[row])
                        : heads.place_of_key(span.token, key_head, own_key()[0], own_key()[1]);
    };
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < head_rows * Rows::pitch / pack_bytes; i += blockDim.x)
      dynamic_shared<uint4>()[i] = {};
    auto row = static_cast<int>(threadIdx.x / team_size);
    auto place = place_of(row);
    prefetch_place(place);
    __syncthreads();
    // Either drops what the SM's cache has of their memory from before.
    waits ? await_predecessor() : __threadfence();
#pragma unroll 1
    while (row < rows + (has_own_key() ? 1 : 0)) {
      heads.template prepare<pairs_each>(team, place);
      row += static_cast<int>(blockDim.x / team_size);
      if (row <= rows) place = place_of(row);
    }
    __syncthreads();
  }

  /// For a whole warp.
  __device__ __forceinline__ void copy_own_key(T* key, T* value) const {
    constexpr int n = pack_size<T>;
    if (const int column = lane_number() * n; column < job.size) {
      store_pack(key + column, load_pack<n>(own_key()[0] + column));
      store_pack(value + column, load_pack<n>(own_key()[1] + column));
    }
    __syncwarp();
  }

  /// For the whole block. Each warp's rows pass through its ring, each followed by its peak and its
  /// total.
  __device__ __forceinline__ void merge_warps(const Softmax& softmax,
                                              const Sums<1, Shape::size>& sums) const {
    constexpr int quarters = Shape::size / 4;
    const auto result_of = [](int warp, int row) {
      return reinterpret_cast<float*>(ring_of(warp).data) + (row * (Shape::size + 8));
    };
    float* own = result_of(warp(), own_row(0, 0));
#pragma unroll
    for (int piece = 0; piece < Shape::size / 8; ++piece)
      store_pack(own + own_column(piece, 0),
                 Pack<float, 2>{{sums[0][piece][0], sums[0][piece][1]}});
    if (lane_number() % 4 == 0)
      store_pack(own + Shape::size, Pack<float, 2>{{softmax.peak[0][0], softmax.sum[0][0]}});
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < static_cast<unsigned>(rows * quarters); i += blockDim.x) {
      const auto row = static_cast<int>(i / quarters), column = static_cast<int>(i % quarters * 4);
      std::array<Merged, most_warps> of_warps;
#pragma unroll
      for (int other = 0; other < most_warps; ++other) {
        const float* theirs = result_of(other, row);
        of_warps[other] = other < warps() ? Merged{load_pack<4>(theirs + column),
                                                   theirs[Shape::size], theirs[Shape::size + 1]}
                                          : Merged::nothing();
      }
      const Merged all = Merged::of(of_warps);
      if (span.parts == 1) {
        if (column < job.size) store_pack(this->y(row) + column, narrow_pack<T>(all.mean()));
        continue;
      }
      const int line = (item * list.rows) + row;
      store_pack(list.parts + (Index{line} * Shape::size) + column, all.mean());
      if (column == 0) list.log_sums[line] = all.peak + logf(all.total);
    }
  }
};

/// The last blocks are the likeliest to have no span.
template <class T>
__device__ __forceinline__ void clear_padding(const PagedHeads<T>& job, int tokens) {
  constexpr int n = pack_size<T>;
#pragma unroll 1
  for (auto token = static_cast<int>(gridDim.x - 1 - blockIdx.x); token < tokens;
       token += static_cast<int>(gridDim.x)) {
    if (job.tokens.rows[token] >= 0) continue;
    await_predecessor();
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x) * n; i < job.heads * job.size;
         i += static_cast<int>(blockDim.x) * n)
      store_pack(job.y.at(0, token, i / job.size) + (i % job.size), Pack<T, n>{});
  }
}

/// In a step with runs, `only_tokens` is 0. This then comes after their kernel, which lets it start
/// once all keys are stored, and works beside that. Otherwise it is the number of the step's
/// tokens.
template <class Shape>
__global__ void __launch_bounds__(LonePass<Shape>::most_warps* warp_threads)
    attend_alone(const __grid_constant__ PrepareHeads<typename Shape::T> job,
                 const __grid_constant__ SpanList list, int only_tokens) {
  let_successor_start();
  clear_padding(job, only_tokens);
#pragma unroll 1
  for (auto item = static_cast<int>(blockIdx.x); item < list.items;
       item += static_cast<int>(gridDim.x)) {
    const LonePass<Shape> work(job, list, item);
    if (work.span.tokens == 0) break;
    work.attend(job, /*waits=*/only_tokens != 0);
    __syncthreads();
  }
  // The next kernel waits only for this one. The other blocks leave their room at once.
  if (blockIdx.x == 0) await_predecessor();
}

}  // namespace troupe::detail::kernels
