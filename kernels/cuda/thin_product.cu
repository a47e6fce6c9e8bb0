// A few rows times transposed matrices of a half type, as a served layer has them. The time is that
// of reading the matrices, so each block keeps 64 KiB of them in flight from start to end. If no
// kernel of the program writes them, that starts while earlier kernels still run.
//
// A block takes every so many *tiles* of 16 rows of weights. Its warps take turns along them, in
// *slices*, which pass through a ring in shared memory. x stays there whole. A warp reads only the
// slices that it has copied, so the block meets only to add up a tile's sums.
//
// The weights have the type `W`: that of x, or bytes of e4m3, which are widened in registers.
#include "kernels/cuda/finish_thin.cuh"
#include "kernels/cuda/float8_pairs.cuh"
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/tensor_cores.cuh"

namespace troupe::detail::kernels {
namespace {

constexpr int tile_rows = 16, pack = 8;
constexpr int slice_bytes = 128, slot_bytes = tile_rows * slice_bytes;
constexpr int ring_slots = 5;
constexpr int warps = block_threads / warp_threads;
template <class W>
constexpr int slice_length = slice_bytes / sizeof(W);
template <class W>
constexpr int round_length = warps * slice_length<W>;

template <class T, class W>
struct ThinMatrix {
  T* out;
  /// A row for each column of the result.
  const W* weights;
  /// May be null.
  const T* bias;
  Index out_stride, weights_stride;
  int columns;
  int first_tile = std::numeric_limits<int>::max();
};

template <class T, class W>
struct ThinJob {
  /// A spare pack keeps the rows of x on different banks.
  TROUPE_SHARED int x_pitch() const { return (rounds * round_length<W> * 2) + pack_bytes; }
  /// The gain follows the rows.
  TROUPE_SHARED int x_bytes() const { return (rows + (gain != nullptr ? 1 : 0)) * x_pitch(); }
  /// Of all warps, for one tile.
  TROUPE_SHARED int sums() const { return warps * rows * tile_rows; }
  /// The rings come last, and have only the slots that a block fills.
  TROUPE_SHARED int to_rings() const {
    const int bytes = x_bytes() + ((sums() + (warps * rows)) * static_cast<int>(sizeof(float)));
    return (bytes + slice_bytes - 1) / slice_bytes * slice_bytes;
  }
  Index shared_bytes(Index tiles_each) const {
    return to_rings() + (std::min<Index>(tiles_each * rounds, ring_slots) * warps * slot_bytes);
  }

  std::array<ThinMatrix<T, W>, op::ThinProducts::most> matrices;
  const T* x;
  /// These may be null.
  const T *gain, *added;
  Index x_stride, added_stride;
  int rows, length, rounds, tiles;
  float alpha, epsilon;
  op::Epilogue epilogue;
  /// A tile then has 8 rows of each of two matrices.
  bool gates;
  bool has_constant_weights;
};

template <class T, class W>
struct TilePlace {
  __device__ __forceinline__ TilePlace(const ThinJob<T, W>& job, int tile)
      : matrix((tile >= job.matrices[1].first_tile ? 1 : 0) +
               (tile >= job.matrices[2].first_tile ? 1 : 0)),
        left((tile - job.matrices[matrix].first_tile) * (job.gates ? tile_rows / 2 : tile_rows)) {}

  int matrix, left;
};

__device__ __forceinline__ int warp_number() {
  return static_cast<int>(threadIdx.x / warp_threads);
}

/// One warp's ring. Within a row of a slot, packs are shuffled by the row's number, which keeps
/// them on different banks.
template <class T, class W>
class WeightRing {
 public:
  __device__ __forceinline__ explicit WeightRing(const ThinJob<T, W>& job)
      : job_(job),
        slots_(dynamic_shared<std::byte>() + job.to_rings() + (warp_number() * slot_bytes)) {
    start_tile();
  }

  /// Starts to copy the next slice, if there is one. It is a lot of its own.
  __device__ __forceinline__ void copy_next() {
    if (tile_ < job_.tiles) {
      std::byte* slot = slots_ + (filled_ * warps * slot_bytes);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        start_copy<pack_bytes>(slot + place_of(own_row(i), own_pack()), rows_[i] + at_,
                               at_ < job_.length);
      at_ += round_length<W>;
      if (at_ >= job_.rounds * round_length<W>) {
        tile_ += static_cast<int>(gridDim.x);
        if (tile_ < job_.tiles) start_tile();
      }
    }
    filled_ = filled_ + 1 == ring_slots ? 0 : filled_ + 1;
    end_lot();
  }

  /// Its slot is the one that `copy_next` fills next.
  __device__ __forceinline__ const std::byte* await_oldest() const {
    finish_lots<ring_slots - 1>();
    return slots_ + (filled_ * warps * slot_bytes);
  }
  /// One of the four that a slot holds.
  static __device__ __forceinline__ Fragment left_side(const std::byte* slot, int step) {
    return load_matrices<false>(
        slot + place_of(threadIdx.x % tile_rows, (2 * step) + (threadIdx.x / tile_rows % 2)));
  }

 private:
  static __device__ __forceinline__ unsigned own_row(int i) {
    return (threadIdx.x / 8 % 4) + (4 * i);
  }
  static __device__ __forceinline__ unsigned own_pack() { return threadIdx.x % 8; }
  static __device__ __forceinline__ unsigned place_of(unsigned row, unsigned number) {
    return (row * slice_bytes) + ((number ^ (row % 8)) * pack_bytes);
  }

  // Rows past the end repeat the last.
  __device__ __forceinline__ void start_tile() {
    const TilePlace<T, W> place(job_, tile_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const ThinMatrix<T, W>& matrix = job_.matrices[job_.gates ? i / 2 : place.matrix];
      const auto row = static_cast<int>(own_row(job_.gates ? i % 2 : i));
      rows_[i] =
          matrix.weights + (min(place.left + row, matrix.columns - 1) * matrix.weights_stride);
    }
    at_ = (warp_number() * slice_length<W>)+static_cast<int>(own_pack() * pack_size<W>);
  }

  const ThinJob<T, W>& job_;
  std::byte* slots_;
  std::array<const W*, 4> rows_;
  int tile_ = static_cast<int>(blockIdx.x), at_ = 0, filled_ = 0;
};

/// x in shared memory. With a norm it is times the gain, and the sums are scaled at the end.
template <class T, class W>
struct SharedRows {
  /// Calls `visit` with the first element of each of this lane's packs of a row.
  template <class Visit>
  __device__ __forceinline__ void each_own_pack(const Visit& visit) const {
    constexpr int packs = slice_length<W> / pack;
#pragma unroll 1
    for (int round = lane_number() / packs; round < job.rounds; round += warp_threads / packs)
      visit((round * round_length<W>)+(warp_number() * slice_length<W>)+(lane_number() % packs *
                                                                         pack));
  }
  __device__ __forceinline__ T* row(int number) const {
    return reinterpret_cast<T*>(data + (number * job.x_pitch()));
  }

  __device__ __forceinline__ void start_loading() const {
    each_own_pack([&](int at) {
#pragma unroll 1
      for (int i = 0; i < job.rows; ++i)
        start_copy<pack_bytes>(row(i) + at, job.x + (i * job.x_stride) + at, at < job.length);
      if (job.gain != nullptr)
        start_copy<pack_bytes>(row(job.rows) + at, job.gain + at, at < job.length);
    });
    end_lot();
  }

  /// It writes the warp's part of each row's sum of squares.
  __device__ __forceinline__ void take_gain(float* squares) const {
#pragma unroll 1
    for (int i = 0; i < job.rows; ++i) {
      float sum = 0;
      each_own_pack([&](int at) {
        const Pack<T, pack> x = load_pack<pack>(row(i) + at),
                            gain = load_pack<pack>(row(job.rows) + at);
        Pack<float, pack> product;
#pragma unroll
        for (int j = 0; j < pack; ++j) {
          sum = fmaf(widen(x.at[j]), widen(x.at[j]), sum);
          product.at[j] = widen(x.at[j]) * widen(gain.at[j]);
        }
        store_pack(row(i) + at, narrow_pack<T>(product));
      });
      squares[(i * warps) + warp_number()] =
          Team::butterfly(sum, warp_threads, ~0U, [](float a, float b) { return a + b; });
    }
    __syncwarp();
  }

  /// What this lane names to `load_matrices`, or beside bytes loads itself, for 8 rows from `top`
  /// on, in the first round.
  __device__ __forceinline__ const std::byte* right_side(int top) const {
    const int lane = lane_number();
    return reinterpret_cast<const std::byte*>(
        row(min(top + (is_half<W> ? lane % 8 : lane / 4), job.rows - 1)) +
        (warp_number() * slice_length<W>)+(is_half<W> ? lane / 8 * pack : lane % 4 * 4));
  }

  const ThinJob<T, W>& job;
  std::byte* data;
};

/// The element of a tile's result that a thread makes, if any. Its operands load beside the
/// weights.
template <class T, class W>
class TileElement {
 public:
  __device__ __forceinline__ TileElement(const ThinJob<T, W>& job, int tile) {
    if (tile >= job.tiles || row() >= job.rows || (job.gates && across() >= tile_rows / 2)) return;
    const TilePlace<T, W> place(job, tile);
    const ThinMatrix<T, W>& matrix = job.matrices[place.matrix];
    const int column = place.left + across();
    if (column >= matrix.columns) return;
    out_ = matrix.out + (row() * matrix.out_stride) + column;
    if (matrix.bias != nullptr) bias_ = matrix.bias[column];
    if (job.gates && job.matrices[1].bias != nullptr) other_ = job.matrices[1].bias[column];
    if (job.added != nullptr) other_ = job.added[(row() * job.added_stride) + column];
  }

  /// The sums are [row][column][warp], and the squares [row][warp].
  __device__ __forceinline__ void write(const ThinJob<T, W>& job, const float* sums,
                                        const float* squares) const {
    if (out_ == nullptr) return;
    const auto total = [](const float* of_warps) {
      Pack<float, warps> own = load_pack<warps>(of_warps);
#pragma unroll
      for (int i = warps - 1; i > 0; --i) own.at[(i - 1) / 2] += own.at[i];
      return own.at[0];
    };
    const float scale = job.gain == nullptr
                            ? job.alpha
                            : job.alpha * rsqrtf(__fdividef(total(squares + (row() * warps)),
                                                            static_cast<float>(job.length)) +
                                                 job.epsilon);
    sums += threadIdx.x * warps;
    const float other = job.gates
                            ? fmaf(scale, total(sums + (tile_rows / 2 * warps)), widen(other_))
                            : widen(other_);
    std::array value{fmaf(scale, total(sums), widen(bias_))};
    finish_thin(job.epilogue, job.gates, value, {other});
    *out_ = narrow<T>(value[0]);
  }

 private:
  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / tile_rows); }
  static __device__ __forceinline__ int across() {
    return static_cast<int>(threadIdx.x % tile_rows);
  }

  T* out_ = nullptr;
  /// The second bias, or the element to add.
  T bias_{}, other_{};
};

/// Adds a slot's weights times the rows of x, which start `offset` bytes after `sides`.
template <class T, class W>
__device__ __forceinline__ void add_slot(std::array<std::array<float, 4>, 2>& sums,
                                         const std::byte* slot,
                                         const std::array<const std::byte*, 2>& sides, int offset,
                                         int rows) {
  using Ring = WeightRing<T, W>;
  if constexpr (is_half<W>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::array left{Ring::left_side(slot, 2 * half), Ring::left_side(slot, (2 * half) + 1)};
#pragma unroll
      for (int band = 0; band < 2; ++band) {
        if (band == 1 && rows <= 8) break;
        const Fragment right =
            load_matrices<false>(sides[band] + offset + (half * slice_bytes / 2));
        multiply<T>(sums[band], left[0], right[0], right[1]);
        multiply<T>(sums[band], left[1], right[2], right[3]);
      }
    }
  } else {
    // A lane gets four adjacent weights, where the instruction expects two pairs apart. It takes
    // the same four of x, which only changes the order of the sum.
    Fragment bytes{};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      if (step % 2 == 0) bytes = Ring::left_side(slot, step / 2);
      const unsigned upper = bytes[step % 2 * 2], lower = bytes[(step % 2 * 2) + 1];
      const Fragment left{widened_pair<T>(upper, 0), widened_pair<T>(lower, 0),
                          widened_pair<T>(upper, 1), widened_pair<T>(lower, 1)};
#pragma unroll
      for (int band = 0; band < 2; ++band) {
        if (band == 1 && rows <= 8) break;
        const Pack<unsigned, 2> right =
            load_pack<2>(reinterpret_cast<const unsigned*>(sides[band] + offset + (step * 32)));
        multiply<T>(sums[band], left, right.at[0], right.at[1]);
      }
    }
  }
}

template <class T, class W>
__global__ void __launch_bounds__(block_threads, 2)
    thin_product(const __grid_constant__ ThinJob<T, W> job) {
  let_successor_start();
  WeightRing<T, W> ring(job);
  const SharedRows<T, W> x{job, dynamic_shared<std::byte>()};
  auto* const sums = reinterpret_cast<float*>(x.data + job.x_bytes());
  float* const squares = sums + job.sums();
  const std::array sides{x.right_side(0), x.right_side(8)};
  if (!job.has_constant_weights) follow_predecessor();
#pragma unroll 1
  for (int slot = 0; slot < ring_slots; ++slot) ring.copy_next();
  follow_predecessor();
  x.start_loading();
  TileElement<T, W> element(job, static_cast<int>(blockIdx.x));
  finish_lots<0>();
  if (job.gain != nullptr) x.take_gain(squares);

#pragma unroll 1
  for (int tile = static_cast<int>(blockIdx.x); tile < job.tiles;
       tile += static_cast<int>(gridDim.x)) {
    std::array<std::array<float, 4>, 2> own{};
#pragma unroll 1
    for (int round = 0; round < job.rounds; ++round) {
      const std::byte* slot = ring.await_oldest();
      add_slot<T, W>(own, slot, sides, round * round_length<W> * 2, job.rows);
      __syncwarp();
      ring.copy_next();
    }
    __syncthreads();  // The last tile's readers are done.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (const int row = own_column(i / 4, i); row < job.rows)
        sums[(((row * tile_rows) + own_row(0, i % 4 / 2)) * warps) + warp_number()] =
            own[i / 4][i % 4];
    }
    __syncthreads();
    element.write(job, sums, squares);
    element = {job, tile + static_cast<int>(gridDim.x)};
  }
}

using ThinViews = op::ViewsOf<op::ThinProducts>;

template <class T, class W>
bool launch_if_it_fits(Queue& queue, const op::ThinProducts& products, const ThinViews& views) {
  const auto data = [](const View* view) { return view != nullptr ? view->as<T>() : nullptr; };
  ThinJob<T, W> job{.matrices = {},
                    .x = views.a->as<T>(),
                    .gain = data(views.gain),
                    .added = data(views.added),
                    .x_stride = views.a->stride(1),
                    .added_stride = views.added != nullptr ? views.added->stride(1) : 0,
                    .rows = static_cast<int>(views.a->size(1)),
                    .length = static_cast<int>(views.a->size(2)),
                    .rounds = static_cast<int>(divide_up(views.a->size(2), round_length<W>)),
                    .tiles = 0,
                    .alpha = static_cast<float>(products.alpha),
                    .epsilon = static_cast<float>(products.epsilon),
                    .epilogue = products.epilogue,
                    .gates = products.ending == op::ThinProducts::Ending::gates,
                    .has_constant_weights = products.has_constant_weights};
  for (int i = 0; i < products.count; ++i) {
    const View *out = views.outs.at(i), &weights = *views.bs.at(i);
    job.matrices.at(i) = {data(out),
                          weights.as<W>(),
                          data(views.biases.at(i)),
                          out != nullptr ? out->stride(1) : 0,
                          weights.stride(2),
                          static_cast<int>(weights.size(2))};
    if (out == nullptr) continue;
    job.matrices.at(i).first_tile = job.tiles;
    job.tiles +=
        static_cast<int>(divide_up(weights.size(2), job.gates ? tile_rows / 2 : tile_rows));
  }
  if (job.shared_bytes(ring_slots) > most_shared_bytes()) return false;
  const Index on_sm = job.shared_bytes(ring_slots) <= shared_bytes_for_each(2) ? 2 : 1;
  // All blocks have about as many tiles.
  const Index tiles_each = divide_up(job.tiles, on_sm * queue.sm_count());
  launch_kernel(queue, thin_product<T, W>,
                {blocks_for(job.tiles, tiles_each), block_threads,
                 static_cast<std::size_t>(job.shared_bytes(tiles_each))},
                job);
  return true;
}

bool try_launch(Queue& queue, const op::ThinProducts& products, const ThinViews& views) {
  const View& x = *views.a;
  const DType stored = views.bs[0]->type;
  const auto weights_in_pack = static_cast<int>(pack_bytes / size_of(stored));
  bool fits = x.size(2) % weights_in_pack == 0 && x.stride(2) == 1 &&
              packs_align(x.data, x.type, x.size(1) > 1 ? x.stride(1) : 0, pack) &&
              (views.gain == nullptr || packs_align(views.gain->data, x.type, 0, pack));
  for (const View* weights : std::span(views.bs).first(products.count)) {
    fits = fits && weights->stride(1) == 1 && weights->size(2) < Index{1} << 24 &&
           packs_align(weights->data, stored, weights->stride(2), weights_in_pack);
  }
  const auto launch = [&]<class T>(T) {
    if (!op::ThinProducts::keeps_whole(x.size(1), x.size(2))) {
      if constexpr (hopper::has_kernels<T, 64>)
        return stored == x.type && hopper::try_thin_tiles<T>(queue, products, views);
      return false;
    }
    return stored == x.type ? launch_if_it_fits<T, T>(queue, products, views)
                            : launch_if_it_fits<T, std::uint8_t>(queue, products, views);
  };
  return fits && (x.type == DType::f16 ? launch(Half{}) : launch(BFloat16{}));
}

}  // namespace

bool has_tensor_core_code() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, thin_product<Half, Half>) == cudaSuccess &&
         attributes.ptxVersion >= 80;
}

bool try_thin_product(Queue& queue, const op::Matmul& matmul, std::span<const View> views) {
  const auto [out, x, weights, bias] = named(matmul, views);
  const Index length = x.size(2);
  // cuBLASLt is faster where short rows would leave warps idle, or few columns would leave SMs so.
  // But it would need 8-bit weights widened first.
  const bool pays = out.size(0) == 1 && op::ThinProducts::keeps_whole(out.size(1), length) &&
                    ((length >= 1024 && out.size(2) >= length / 8) || weights.type != x.type);
  return pays && matmul.beta == 0 && matmul.alpha != 0 && is_half_type(x.type) &&
         out.type == x.type &&
         try_launch(queue, {.epilogue = matmul.epilogue, .alpha = matmul.alpha},
                    {{&out}, {&weights}, {bias}, &x});
}

bool try_thin_products(Queue& queue, const op::ThinProducts& products,
                       std::span<const View> views) {
  return try_launch(queue, products, named(products, views));
}

}  // namespace troupe::detail::kernels
