// Products on the host, through CBLAS. The half types go through f32.
#include <cstdlib>
#include <limits>
#include <vector>

#include <cblas.h>

#include <troupe/core/error.hpp>

#include "core/matrix.hpp"
#include "device/epilogue.hpp"
#include "device/host/kernels.hpp"
#include "device/library_call.hpp"

namespace troupe::detail {
namespace {

int blas_int(Index value) {
  if (value > std::numeric_limits<int>::max()) {
    throw Error(ErrorCode::device, "matmul: CBLAS takes no size or stride of 2^31 or more");
  }
  return static_cast<int>(value);
}

template <class T, class Gemm>
void multiply(Gemm gemm, const op::Matmul& matmul, const View& out, const View& a, const View& b) {
  const LibraryCall in_blas;
  const BlasMatrix left = blas_matrix(a.layout);
  const BlasMatrix right = blas_matrix(b.layout);
  for (Index i = 0; i < out.size(0); ++i) {
    gemm(CblasRowMajor, left.transposed ? CblasTrans : CblasNoTrans,
         right.transposed ? CblasTrans : CblasNoTrans, blas_int(out.size(1)), blas_int(out.size(2)),
         blas_int(a.size(2)), static_cast<T>(matmul.alpha), a.as<T>() + (i * a.stride(0)),
         blas_int(left.leading), b.as<T>() + (i * b.stride(0)), blas_int(right.leading),
         static_cast<T>(matmul.beta), out.as<T>() + (i * out.stride(0)),
         blas_int(blas_matrix(out.layout).leading));
  }
}

void copy(const View& to, const View& from) {
  map_on_host(kernels::plan_copy(std::array{to, from}));
}

}  // namespace

View widened(const View& view, std::vector<float>& storage, bool with_values) {
  if (size_of(view.type) > 2) return view;
  storage.resize(view.layout.count());
  const View wide{.data = reinterpret_cast<std::byte*>(storage.data()),
                  .type = DType::f32,
                  .layout = Layout::row_major(view.layout.shape)};
  if (with_values) copy(wide, view);
  return wide;
}

#ifdef OPENBLAS_VERSION
SerialBlas::SerialBlas() {
  if (std::getenv("OPENBLAS_NUM_THREADS") != nullptr) return;  // NOLINT(concurrency-mt-unsafe)
  previous_ = openblas_get_num_threads();
  openblas_set_num_threads(1);
}

SerialBlas::~SerialBlas() {
  if (previous_ > 1) openblas_set_num_threads(previous_);
}
#else
SerialBlas::SerialBlas() = default;
SerialBlas::~SerialBlas() = default;
#endif

void matmul_on_host(const op::Matmul& matmul, std::span<const View> views) {
  const auto own = named(matmul, views);
  std::array<std::vector<float>, 3> storage;
  const View out = widened(own.out, storage[0], matmul.beta != 0);
  const View a = widened(own.a, storage[1]);
  const View b = widened(own.b, storage[2]);
  if (out.type == DType::f64) {
    multiply<double>(cblas_dgemm, matmul, out, a, b);
  } else {
    multiply<float>(cblas_sgemm, matmul, out, a, b);
  }
  for_each_epilogue_step(matmul.epilogue, out, own.bias, map_on_host);
  if (out.data != own.out.data) copy(own.out, out);
}

}  // namespace troupe::detail
