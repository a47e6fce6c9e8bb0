// What the two halves of thin_product.cuh's kernel share: the job, and a block's place in it.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/cuda/finish_thin.cuh"
#include "kernels/cuda/hopper/ring.cuh"

namespace troupe::detail::kernels::hopper {

/// A *tile* is 128 rows of weights, or 64 of each of a gate's two matrices. A *step* is 64 columns
/// of those, and of x.
struct ThinShape {
  static constexpr int rows = op::ThinProducts::most_rows_on_hopper, columns = 128, step = 64;
  static constexpr int group_threads = 4 * warp_threads, threads = 2 * group_threads, stages = 4;

  using X = Panels<rows, step>;
  using Matrix = Panels<columns, step>;
  static constexpr int stage_bytes = X::bytes + Matrix::bytes;

  /// It follows the stages.
  struct Control {
    std::array<std::array<std::byte, X::row_bytes>, stages> gains;
    std::array<Barrier, stages> filled;
    Barrier has_results;
  };
  /// Two blocks fit on an SM, so the next kernel's can start beside this one's.
  static constexpr std::size_t shared_bytes = (std::size_t{stages} * stage_bytes) + sizeof(Control);

  static __device__ __forceinline__ Control& control() {
    return *reinterpret_cast<Control*>(swizzled_shared() + (stages * stage_bytes));
  }
};

template <class T>
struct ThinTiles {
  struct Matrix {
    T* out;
    /// May be null.
    const T* bias;
    Index out_stride;
    int columns;
    int first_tile = std::numeric_limits<int>::max();
  };

  std::array<CUtensorMap, op::ThinProducts::most> weights;
  CUtensorMap x, gain;
  std::array<Matrix, op::ThinProducts::most> matrices;
  /// May be null.
  const T* added;
  Index added_stride;
  int rows, length;
  float alpha, epsilon;
  op::Epilogue epilogue;
  bool normalises, gates, has_constant_weights;
};

/// A cluster of `Parts` blocks shares out a tile's steps.
template <class T, int Parts>
struct ThinPlace : ThinShape {
  __device__ __forceinline__ explicit ThinPlace(const ThinTiles<T>& job) : job(job) {
    const auto tile = static_cast<int>(blockIdx.x / Parts);
    matrix =
        (tile >= job.matrices[1].first_tile ? 1 : 0) + (tile >= job.matrices[2].first_tile ? 1 : 0);
    left = (tile - job.matrices[matrix].first_tile) * (job.gates ? columns / 2 : columns);
  }

  static __device__ __forceinline__ int part() { return static_cast<int>(blockIdx.x % Parts); }
  /// The compiler can tell that all of a warp's threads get the same.
  static __device__ __forceinline__ int warp() {
    return __shfl_sync(~0U, static_cast<int>(threadIdx.x / warp_threads), 0);
  }

  const ThinTiles<T>& job;
  int matrix, left;
};

/// One group's sums, and those of the squares of its rows of x.
struct ThinSums {
  Sums<1, ThinShape::columns> products{};
  std::array<float, 2> squares{};
};

}  // namespace troupe::detail::kernels::hopper
