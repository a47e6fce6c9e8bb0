// Products through cuBLASLt. It is column-major, so it computes the transpose: outᵀ = bᵀ aᵀ.
#include "device/cuda/blas.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/matrix.hpp"
#include "device/cuda/tuning.hpp"
#include "device/epilogue.hpp"
#include "device/library_call.hpp"

namespace troupe::detail {
namespace {

constexpr int tuning_candidates = 16;
// In multiplications. A larger product takes the GPU longer than its call takes the host.
constexpr double largest_replayed = 1 << 30;

cudaDataType_t cuda_type(DType type) {
  if (type == DType::f16) return CUDA_R_16F;
  if (type == DType::bf16) return CUDA_R_16BF;
  if (is_float8(type)) return type == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return type == DType::f64 ? CUDA_R_64F : CUDA_R_32F;
}

cublasComputeType_t compute_type(DType type, bool tf32) {
  if (type == DType::f64) return CUBLAS_COMPUTE_64F;
  return type == DType::f32 && tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

using MergedKind = op::MergedMatmul::Kind;

// Two scales follow the views of a product of 8-bit floats.
bool is_scaled(std::span<const View> all) { return is_float8(all[1].type); }

std::span<const View> of_product_in(const op::MergedMatmul& merged, std::span<const View> all) {
  return is_scaled(all) ? all.first(all.size() - 2) : merged.of_product(all);
}

cublasLtEpilogue_t epilogue_of(const op::MergedMatmul& merged, bool bias) {
  if (merged.kind == MergedKind::gelu_grad) return CUBLASLT_EPILOGUE_DGELU;
  if (merged.kind == MergedKind::keeps_gelu_input)
    return bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  switch (merged.product.epilogue) {
    case op::Epilogue::relu:
      return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case op::Epilogue::gelu:
      return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default:
      return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }
}

Index batch_stride(const View& view) { return view.size(0) > 1 ? view.stride(0) : 0; }

// The heuristics assume 256 bytes unless they are told, and views break that.
std::uint32_t alignment_of(const View& view) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(view.data) |
                              (batch_stride(view) * size_of(view.type)) | 256U;
  return static_cast<std::uint32_t>(bits & -bits);
}

template <class Set, class Object, class Attribute, class Value>
void set(Set setter, const Object& object, Attribute attribute, Value value) {
  check(setter(object.get(), attribute, static_cast<const void*>(&value), sizeof(Value)));
}

// The operation holds the addresses of all but the three matrices.
template <class Operation>
void set_addresses(const Operation& operation, const op::MergedMatmul& merged,
                   std::span<const View> all) {
  const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    set(cublasLtMatmulDescSetAttribute, operation, attribute, value);
  };
  const std::span<const View> views = of_product_in(merged, all);
  const View& other = merged.other(all);
  if (views.size() > 3) describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, views[3].data);
  if (is_scaled(all)) {
    describe(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, all[views.size()].data);
    describe(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, all.back().data);
  }
  if (merged.kind == MergedKind::gelu_grad || merged.writes_another()) {
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, other.data);
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{other.size(2)});
  }
}

auto layout_of(const View& view) {
  const BlasMatrix matrix = blas_matrix(view.layout);
  cublasLtMatrixLayout_t raw = nullptr;
  check(cublasLtMatrixLayoutCreate(&raw, cuda_type(view.type), view.size(matrix.transposed ? 1 : 2),
                                   view.size(matrix.transposed ? 2 : 1), matrix.leading));
  Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy> layout(raw);
  if (view.size(0) > 1) {
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<std::int32_t>(view.size(0)));
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        batch_stride(view));
  }
  return layout;
}

cublasOperation_t operation_of(const View& view) {
  return blas_matrix(view.layout).transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

auto preference_for(std::span<const View> views) {
  cublasLtMatmulPreference_t raw = nullptr;
  check(cublasLtMatmulPreferenceCreate(&raw));
  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(raw);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    set(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{blas_workspace_bytes});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(views[2]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(views[1]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(views[0]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(views[0]));
  if (is_half_type(views[0].type)) {
    // The other ways of splitting a long sum would add its parts in the half type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
  return preference;
}

}  // namespace

cublasHandle_t Blas::handle_at(int index) {
  if (index >= std::ssize(handles_)) handles_.resize(index + 1);
  if (!handles_[index]) {
    const SynchronizingCall may_wait;
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    handles_[index].reset(handle);
    check(cublasSetSmCountTarget(handle, sm_target_));
  }
  return handles_[index].get();
}

// cuBLAS documents that its handle holds a cuBLASLt handle, and may be cast to one.
cublasLtHandle_t Blas::light_handle_at(int index) {
  return reinterpret_cast<cublasLtHandle_t>(handle_at(index));
}

cublasHandle_t Blas::bind(int handle, CudaQueue& stream) {
  cublasHandle_t bound = handle_at(handle);
  check(cublasSetStream(bound, stream.stream()));
  // Setting the stream has reset the workspace.
  check(cublasSetWorkspace(bound, stream.workspace(blas_workspace_bytes), blas_workspace_bytes));
  return bound;
}

Blas::Plan Blas::make_plan(cublasLtHandle_t handle, const op::MergedMatmul& merged,
                           std::span<const View> all) const {
  const std::span<const View> views = of_product_in(merged, all);
  const DType type = views[1].type;
  const bool bias = views.size() > 3;
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, compute_type(type, merged.product.tf32),
                                 type == DType::f64 ? CUDA_R_64F : CUDA_R_32F));
  Plan plan;
  plan.operation.reset(operation);
  plan.out = layout_of(views[0]);
  plan.a = layout_of(views[1]);
  plan.b = layout_of(views[2]);
  const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    set(cublasLtMatmulDescSetAttribute, plan.operation, attribute, value);
  };
  describe(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, sm_target_);
  describe(CUBLASLT_MATMUL_DESC_TRANSA, operation_of(views[2]));
  describe(CUBLASLT_MATMUL_DESC_TRANSB, operation_of(views[1]));
  describe(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(merged, bias));
  set_addresses(plan.operation, merged, all);

  std::array<cublasLtMatmulHeuristicResult_t, tuning_candidates> candidates{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, operation, plan.b.get(), plan.a.get(), plan.out.get(), plan.out.get(),
      preference_for(views).get(), tune_ ? tuning_candidates : 1, candidates.data(), &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE) check(status);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) return plan;

  const auto& best = candidates[fastest_of(found, all, [&](int candidate, const Trial& trial) {
    return multiply(handle, plan, candidates[candidate].algo, merged, trial.views, trial.workspace,
                    trial.stream) == CUBLAS_STATUS_SUCCESS;
  })];
  plan.algorithm = best.algo;
  plan.workspace_bytes = best.workspaceSize;
  return plan;
}

cublasStatus_t Blas::multiply(cublasLtHandle_t handle, const Plan& plan,
                              const cublasLtMatmulAlgo_t& algorithm, const op::MergedMatmul& merged,
                              std::span<const View> all, std::span<std::byte> workspace,
                              cudaStream_t stream) {
  set_addresses(plan.operation, merged, all);
  const std::span<const View> views = of_product_in(merged, all);
  const bool adds = merged.kind == MergedKind::adds;
  const View& added = adds ? all.back() : views[0];
  const double of_product = merged.product.alpha, of_added = adds ? 1 : merged.product.beta;
  const auto call = [&]<class Scale>(Scale alpha, Scale beta) {
    return cublasLtMatmul(handle, plan.operation.get(), &alpha, views[2].data, plan.b.get(),
                          views[1].data, plan.a.get(), &beta, added.data, plan.out.get(),
                          views[0].data, plan.out.get(), &algorithm, workspace.data(),
                          workspace.size(), stream);
  };
  return views[1].type == DType::f64
             ? call(of_product, of_added)
             : call(static_cast<float>(of_product), static_cast<float>(of_added));
}

Blas::Plan& Blas::plan_for(cublasLtHandle_t handle, const op::MergedMatmul& merged,
                           std::span<const View> all) {
  const std::span<const View> views = of_product_in(merged, all);
  const op::Matmul& matmul = merged.product;
  Key key{views[0].size(0),
          views[0].size(1),
          views[0].size(2),
          views[1].size(2),
          static_cast<Index>(matmul.tf32),
          static_cast<Index>(matmul.epilogue),
          static_cast<Index>(merged.kind),
          std::ssize(views)};
  auto* field = key.begin() + 8;
  for (const View& view : views.first(3)) {
    const BlasMatrix matrix = blas_matrix(view.layout);
    for (const Index value : {static_cast<Index>(view.type), static_cast<Index>(matrix.transposed),
                              matrix.leading, batch_stride(view), Index{alignment_of(view)}}) {
      *field++ = value;
    }
  }

  return plans_.find_or_insert(key, [&] {
    const SynchronizingCall may_wait;
    Plan plan = make_plan(handle, merged, all);
    plan.id = ++plans_made_;
    return plan;
  });
}

bool Blas::try_matmul(cublasLtHandle_t handle, CudaQueue& stream, const op::MergedMatmul& merged,
                      std::span<const View> all, const View* lent) {
  const std::span<const View> views = of_product_in(merged, all);
  const op::Matmul& matmul = merged.product;
  const bool bias = views.size() > 3;
  // cuBLASLt's GELU is only as exact as f32.
  if (matmul.epilogue == op::Epilogue::gelu && views[0].type == DType::f64) return false;
  // There is no way to tell the heuristics that a bias is not aligned.
  if (bias && reinterpret_cast<std::uintptr_t>(views[3].data) % 16 != 0) return false;
  Plan& plan = plan_for(handle, merged, all);
  if (!plan.algorithm) return false;
  // Capturing a plan does not load its kernel.
  const SynchronizingCall first_launch(!stream.in_graph() && !std::exchange(plan.launched, true));
  const std::span workspace(lent != nullptr ? lent->data : stream.workspace(plan.workspace_bytes),
                            plan.workspace_bytes);
  const auto call = [&, &algorithm = *plan.algorithm](cudaStream_t on) {
    check(multiply(handle, plan, algorithm, merged, all, workspace, on));
  };
  const double work =
      static_cast<double>(views[0].layout.count()) * static_cast<double>(views[1].size(2));
  if (!replay_ || stream.in_graph() || merged.kind != MergedKind::none || is_scaled(all) ||
      work > largest_replayed) {
    call(stream.stream());
    return true;
  }
  const auto bits = [](auto value) { return std::bit_cast<std::uint64_t>(value); };
  replays_.run(
      {plan.id, bits(views[0].data), bits(views[1].data), bits(views[2].data),
       bits(views.back().data), bits(workspace.data()), bits(matmul.alpha), bits(matmul.beta)},
      stream.stream(), std::ref(call));
  return true;
}

bool Blas::try_merged(int handle, CudaQueue& stream, const op::MergedMatmul& merged,
                      std::span<const View> views) {
  const LibraryCall in_blas;
  // The heuristics are told only of the alignment of out, and epilogues want whole packs.
  const View& out = merged.of_product(views)[0];
  return alignment_of(merged.other(views)) >= std::max(alignment_of(out), 16U) &&
         out.size(2) % 8 == 0 && try_matmul(light_handle_at(handle), stream, merged, views);
}

bool Blas::try_scaled(int handle, CudaQueue& stream, const op::ScaledMatmul& product,
                      std::span<const View> views) {
  const LibraryCall in_blas;
  const auto own = named(product, views);
  // Beside an f32 result, cuBLASLt would read the bias as bf16.
  return (own.bias == nullptr || is_half_type(own.out.type)) && own.a.size(2) % 16 == 0 &&
         own.out.size(2) % 16 == 0 &&
         std::ranges::all_of(views,
                             [](const View& view) {
                               return reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0;
                             }) &&
         try_matmul(light_handle_at(handle), stream, {{.beta = product.adds ? 1.0 : 0.0}}, views);
}

void Blas::matmul(const RunOptions& options, CudaQueue& stream, const op::Matmul& matmul,
                  std::span<const View> views) {
  const LibraryCall in_blas;
  cublasLtHandle_t light = light_handle_at(options.blas_handle);
  if (try_matmul(light, stream, {matmul}, views, options.workspace)) return;

  op::Matmul plain = matmul;
  plain.epilogue = op::Epilogue::none;
  if (!try_matmul(light, stream, {plain}, views.first(3), options.workspace)) {
    throw Error(ErrorCode::device, "cuBLASLt has no algorithm for these sizes and types");
  }
  for_each_epilogue_step(matmul.epilogue, views[0], views.size() > 3 ? &views[3] : nullptr,
                         [&](const kernels::MapPlan& plan) { launch_map(stream, plan); });
}

}  // namespace troupe::detail
