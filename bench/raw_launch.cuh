// Launching a hand-written kernel, plainly or so that it overlaps with the end of the one before.
#pragma once

#include "raw_cuda.hpp"

namespace bench {

struct Launcher {
  cudaStream_t stream;
  /// Programmatic dependent launch, which kernels must meet with `await_inputs`.
  bool early = false;

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                  Arguments... arguments) const {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, threads, 0, stream, &attribute, early ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }
};

__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// The settings of `Launcher::early` that this GPU has.
inline std::vector<bool> launch_settings() {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  return major >= 9 ? std::vector{false, true} : std::vector{false};
}

template <class Merge>
__device__ inline float warp_reduce(float value, const Merge& merge) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = merge(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

}  // namespace bench
