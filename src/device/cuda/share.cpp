// Every worker cuts the GPU in the same way, and takes its own piece.
#include "device/cuda/share.hpp"

#include <vector>

#include <fmt/core.h>

#include <troupe/core/error.hpp>

namespace troupe::detail {

SmShare::SmShare(int ordinal, int index, int count) : ordinal_(ordinal) {
  CUdevice gpu = 0;
  check(TROUPE_DRIVER(cuDeviceGet)(&gpu, ordinal));
  CUdevResource all{};
  check(TROUPE_DRIVER(cuDeviceGetDevResource)(gpu, &all, CU_DEV_RESOURCE_TYPE_SM));

  // The driver rounds a size up, and the chip's layout may leave some SMs over.
  std::vector<CUdevResource> shares(count);
  unsigned made = 0;
  for (unsigned size = all.sm.smCount / count; size > 0 && made < shares.size(); --size) {
    made = count;
    if (TROUPE_DRIVER(cuDevSmResourceSplitByCount)(shares.data(), &made, &all, nullptr, 0, size) !=
        CUDA_SUCCESS)
      made = 0;
  }
  if (made < shares.size()) {
    throw Error(ErrorCode::unavailable,
                fmt::format("split_sms cannot cut {} SMs into {} shares; use fewer workers",
                            all.sm.smCount, count));
  }
  sm_count_ = static_cast<int>(shares[index].sm.smCount);

  CUdevResourceDesc description = nullptr;
  check(TROUPE_DRIVER(cuDevResourceGenerateDesc)(&description, &shares[index], 1));
  check(TROUPE_DRIVER(cuGreenCtxCreate)(&context_, description, gpu, CU_GREEN_CTX_DEFAULT_STREAM));
  CUcontext plain = nullptr;
  check(TROUPE_DRIVER(cuCtxFromGreenCtx)(&plain, context_));
  check(TROUPE_DRIVER(cuCtxSetCurrent)(plain));
}

SmShare::~SmShare() {
  static_cast<void>(cudaSetDevice(ordinal_));
  destroy_(context_);
}

ContextKeeper::ContextKeeper() {
  static const auto set = TROUPE_DRIVER(cuCtxSetCurrent);
  static const auto get = TROUPE_DRIVER(cuCtxGetCurrent);
  set_ = set;
  check(get(&context_));
}

}  // namespace troupe::detail
