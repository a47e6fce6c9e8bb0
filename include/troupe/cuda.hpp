// CUDA's own types, for a function given to `Worker::launch`.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <troupe/launch.hpp>

namespace troupe::cuda {

/// The stream to enqueue on. Throws on the host back end.
inline cudaStream_t stream(const LaunchContext& context) {
  if (context.backend() != Backend::cuda) {
    throw Error(ErrorCode::unavailable, "there is no CUDA stream on the host back end");
  }
  return static_cast<cudaStream_t>(context.native_stream());
}

/// The sender's current BLAS handle, bound to that stream and its workspace. Modes that are set on
/// it stay set, and do not affect troupe's own products. Throws on the host back end.
inline cublasHandle_t blas(const LaunchContext& context) {
  static_cast<void>(stream(context));
  return static_cast<cublasHandle_t>(context.native_blas());
}

}  // namespace troupe::cuda
