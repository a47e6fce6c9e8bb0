// Turns CUDA's, cuBLAS's and NCCL's statuses into errors, and their handles into owners.
#pragma once

#include <memory>
#include <source_location>
#include <type_traits>

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

namespace troupe::detail {

/// Each throws an `Error` that names the status, the file and the line.
void check(cudaError_t status, std::source_location where = std::source_location::current());
void check(cublasStatus_t status, std::source_location where = std::source_location::current());
void check(ncclResult_t status, std::source_location where = std::source_location::current());

template <auto Destroy>
struct Destroyer {
  template <class Handle>
  void operator()(Handle handle) const noexcept {
    // After a fatal device error every call fails, and there is nothing more to do about it.
    static_cast<void>(Destroy(handle));
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

}  // namespace troupe::detail
