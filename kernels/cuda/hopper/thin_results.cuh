// From the groups' sums to a thin product's results. Each block of a cluster gets some of the rows
// from all of them, and adds those up in order.
#pragma once

#include "kernels/cuda/hopper/thin_tiles.cuh"

namespace troupe::detail::kernels::hopper {

template <class T, int Parts>
class ThinResults : ThinPlace<T, Parts> {
  using Place = ThinPlace<T, Parts>;
  using Place::columns, Place::control, Place::job, Place::part, Place::rows, Place::threads;

 public:
  using Place::Place;

  /// For one thread, before the block first meets.
  __device__ __forceinline__ void expect_others() const {
    if constexpr (Parts > 1) {
      control().has_results.init(1);
      control().has_results.arrive_and_expect_tx((Parts - 1) * bytes_for(part()));
      cutlass::arch::fence_barrier_init();
    }
  }

  /// For the whole cluster, once its products have ended.
  __device__ __forceinline__ void finish(const ThinSums& sums) const {
    // After this barrier nobody needs its stages.
    if constexpr (Parts > 1) cute::cluster_arrive_relaxed();
    add_up_groups(sums);
    if constexpr (Parts > 1) send_rows();
    const std::array biases{some_of(matrix().bias),
                            some_of(job.gates ? job.matrices[1].bias : nullptr)};
    Few added = added_to(0);
    if constexpr (Parts > 1) {
      control().has_results.wait(0);
      cute::cluster_arrive_relaxed();
    }
#pragma unroll 1
    for (int first = 0; first < rows_for(part()); first += (few * threads) >> shift()) {
      if (first != 0) added = added_to(first);
      write(first, biases, added);
    }
    // The others may still be getting its rows.
    if constexpr (Parts > 1) cute::cluster_wait();
  }

 private:
  /// A row of sums has that of its squares after it. The block's own rows, and then those that it
  /// gets, take the place of the stages.
  static constexpr int pitch = columns + 8, rows_each = rows / Parts;
  static_assert(2 * rows * pitch * sizeof(float) <= Place::stages * Place::stage_bytes);
  /// A thread takes four columns of so many rows at a time.
  static constexpr int few = std::min(rows_each * columns / (4 * threads), 4);
  using Some = Pack<T, 4>;
  using Few = std::array<Some, few>;

  static __device__ __forceinline__ float* own_sums(int row) {
    return reinterpret_cast<float*>(swizzled_shared()) + (row * pitch);
  }
  static __device__ __forceinline__ float* inbox(int sender) {
    return own_sums(rows + (sender * rows_each));
  }
  /// Of the rows that this part finishes.
  static __device__ __forceinline__ float* sums_from(int other, int row) {
    return (other == part() ? own_sums(other * rows_each) : inbox(other)) + (row * pitch);
  }
  /// Those that this part finishes.
  __device__ __forceinline__ int rows_for(int other) const {
    return min(max(job.rows - (other * rows_each), 0), rows_each);
  }
  __device__ __forceinline__ unsigned bytes_for(int other) const {
    return rows_for(other) * pitch * sizeof(float);
  }

  /// Each group stores one half of its rows, and adds the other half to the other's.
  static __device__ __forceinline__ void add_up_groups(const ThinSums& sums) {
    const int warp = Place::warp();
    const auto put = [&](int half, bool adds) {
      float* row = own_sums((warp % 4 * 16) + own_row(0, half));
#pragma unroll
      for (int piece = 0; piece < columns / 8; ++piece) {
        float* to = row + own_column(piece, 0);
        Pack<float, 2> pair{
            {sums.products[0][piece][2 * half], sums.products[0][piece][(2 * half) + 1]}};
        if (adds) {
          const Pack<float, 2> theirs = load_pack<2>(to);
          pair = {{pair.at[0] + theirs.at[0], pair.at[1] + theirs.at[1]}};
        }
        store_pack(to, pair);
      }
      const float squares = along_row(sums.squares[half], [](float a, float b) { return a + b; });
      if (lane_number() % 4 == 0) row[columns] = adds ? row[columns] + squares : squares;
    };
    __syncthreads();
    warp < 4 ? put(0, false) : put(1, false);
    __syncthreads();
    warp < 4 ? put(1, true) : put(0, true);
    if constexpr (Parts > 1) cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  __device__ __forceinline__ void send_rows() const {
    cute::cluster_wait();
    if (const int other = Place::warp();
        other < Parts && other != part() && rows_for(other) > 0 && lane_number() == 0) {
      const auto there = [&](const void* own) {
        return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), other);
      };
      asm volatile(
          "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(there(inbox(part()))),
          "r"(cute::cast_smem_ptr_to_uint(own_sums(other * rows_each))), "r"(bytes_for(other)),
          "r"(there(&control().has_results))
          : "memory");
    }
    __syncwarp();
  }

  __device__ __forceinline__ const auto& matrix() const { return job.matrices[Place::matrix]; }
  /// A row has 2 to this many threads.
  __device__ __forceinline__ int shift() const { return job.gates ? 4 : 5; }
  __device__ __forceinline__ int across() const {
    return static_cast<int>(threadIdx.x % (1U << shift()) * 4);
  }
  __device__ __forceinline__ int column() const { return this->left + across(); }
  __device__ __forceinline__ int row_of(int first, int i) const {
    return first + static_cast<int>((threadIdx.x + (i * threads)) >> shift());
  }
  __device__ __forceinline__ Some some_of(const T* row) const {
    return row != nullptr ? load_some<4>(row + column(), matrix().columns - column()) : Some{};
  }

  __device__ __forceinline__ Few added_to(int first) const {
    Few all{};
    if (job.added == nullptr) return all;
#pragma unroll
    for (int i = 0; i < few; ++i) {
      if (const int row = row_of(first, i); row < rows_for(part()))
        all[i] = some_of(job.added + (((part() * rows_each) + row) * job.added_stride));
    }
    return all;
  }

  /// Over the cluster, of N of a row's sums.
  template <int N>
  static __device__ __forceinline__ Pack<float, N> total(int row, int column) {
    Pack<float, N> sum = load_pack<N>(sums_from(0, row) + column);
#pragma unroll
    for (int other = 1; other < Parts; ++other) {
      const Pack<float, N> some = load_pack<N>(sums_from(other, row) + column);
#pragma unroll
      for (int j = 0; j < N; ++j) sum.at[j] += some.at[j];
    }
    return sum;
  }

  // Its time is that of one thread, so each branch is taken once for all of that thread's elements.
  __device__ __forceinline__ void write(int first, const std::array<Some, 2>& biases,
                                        const Few& added) const {
    std::array<float, few> scales;
    std::array<float, 4 * few> values, others;
    const auto each_row = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < few; ++i) visit(i, min(row_of(first, i), rows_each - 1));
    };
    const auto take = [&](std::array<float, 4 * few>& to, int product) {
      each_row([&](int i, int row) {
        const Pack<float, 4> sums = total<4>(row, across() + (product * columns / 2));
#pragma unroll
        for (int j = 0; j < 4; ++j)
          to[(4 * i) + j] = fmaf(scales[i], sums.at[j], widen(biases[product].at[j]));
      });
    };
    each_row([&](int i, int /*row*/) { scales[i] = job.alpha; });
    if (job.normalises) {
      each_row([&](int i, int row) {
        scales[i] *= rsqrtf(
            __fdividef(total<1>(row, columns).at[0], static_cast<float>(job.length)) + job.epsilon);
      });
    }
    take(values, 0);
#pragma unroll
    for (int i = 0; i < 4 * few; ++i) others[i] = widen(added[i / 4].at[i % 4]);
    if (job.gates) take(others, 1);
    finish_thin(job.epilogue, job.gates, values, others);
    each_row([&](int i, int row) {
      Pack<float, 4> own;
      memcpy(&own, &values[4 * i], sizeof(own));
      if (row_of(first, i) < rows_for(part()))
        write_some(matrix().out + (((part() * rows_each) + row) * matrix().out_stride) + column(),
                   narrow_pack<T>(own), matrix().columns - column());
    });
  }
};

}  // namespace troupe::detail::kernels::hopper
