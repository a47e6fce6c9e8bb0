// The fused kernels that a worker has compiled. Until one is ready, the kernel that walks a list of
// steps stands in for it, with the same results.
#pragma once

#include <future>
#include <unordered_map>

#include "device/cuda/fused_source.hpp"
#include "device/cuda/stream.hpp"

namespace troupe::detail {

class CompiledKernels {
 public:
  CompiledKernels(Compilation when, const DeviceProperties& gpu);

  /// False if there is no kernel for this. If there may be one later, it marks the queue's work as
  /// provisional.
  bool try_launch(CudaQueue& queue, const op::Fused& fused, const kernels::FusedPlan& plan);

 private:
  struct Kernel {
    /// Null until it is ready, and for good if it failed to compile.
    cudaKernel_t handle = nullptr;
    Owned<cudaLibrary_t, cudaLibraryUnload> library;
    bool failed = false;
  };

  /// Takes in the kernel that is being compiled.
  void collect();

  int architecture_;
  Compilation when_;
  /// None is ever dropped, since graphs may refer to it. Past a bound, no more are added.
  std::unordered_map<std::string, Kernel> kernels_;
  Kernel* compiling_ = nullptr;
  std::future<std::vector<char>> cubin_;
};

}  // namespace troupe::detail
