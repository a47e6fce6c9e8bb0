// A worker's cuBLAS handles, and products through cuBLASLt.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include <cublasLt.h>

#include "core/lru_cache.hpp"
#include "device/cuda/replays.hpp"

namespace troupe::detail {

class Blas {
 public:
  explicit Blas(const Options& options) : tune_(options.tune_products), replay_(options.graphs) {}

  /// For a worker that has only some of its GPU's SMs. Call it before any product.
  void limit_to(int sm_count) { sm_target_ = sm_count; }

  /// The handle, bound to the stream and its workspace, with cuBLAS's default modes.
  cublasHandle_t bind(int handle, CudaQueue& stream);
  void matmul(const RunOptions& options, CudaQueue& stream, const op::Matmul& matmul,
              std::span<const View> views);
  /// False if cuBLASLt cannot do it in one call.
  bool try_merged(int handle, CudaQueue& stream, const op::MergedMatmul& merged,
                  std::span<const View> views);
  /// False if cuBLASLt has no such product on this GPU, or for these sizes.
  bool try_scaled(int handle, CudaQueue& stream, const op::ScaledMatmul& product,
                  std::span<const View> views);

 private:
  using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  /// Asking cuBLASLt for an algorithm costs several launches, so the answer is kept.
  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    MatrixLayout out, a, b;
    std::optional<cublasLtMatmulAlgo_t> algorithm;
    std::size_t workspace_bytes = 0;
    /// No other plan has it, not even one that was evicted.
    std::uint64_t id = 0;
    bool launched = false;
  };
  using Key = std::array<Index, 23>;
  static constexpr std::size_t max_plans = 1024;

  cublasHandle_t handle_at(int index);
  cublasLtHandle_t light_handle_at(int index);
  Plan& plan_for(cublasLtHandle_t handle, const op::MergedMatmul& merged,
                 std::span<const View> all);
  Plan make_plan(cublasLtHandle_t handle, const op::MergedMatmul& merged,
                 std::span<const View> all) const;
  static cublasStatus_t multiply(cublasLtHandle_t handle, const Plan& plan,
                                 const cublasLtMatmulAlgo_t& algorithm,
                                 const op::MergedMatmul& merged, std::span<const View> all,
                                 std::span<std::byte> workspace, cudaStream_t stream);
  /// False if cuBLASLt has no algorithm for this. `lent` takes the place of the stream's workspace.
  bool try_matmul(cublasLtHandle_t handle, CudaQueue& stream, const op::MergedMatmul& merged,
                  std::span<const View> all, const View* lent = nullptr);

  bool tune_;
  bool replay_;
  std::int32_t sm_target_ = 0;
  std::vector<Owned<cublasHandle_t, cublasDestroy_v2>> handles_;
  LruCache<Key, Plan> plans_{max_plans};
  std::uint64_t plans_made_ = 0;
  Replays replays_;
};

}  // namespace troupe::detail
