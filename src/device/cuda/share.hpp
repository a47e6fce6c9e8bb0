// A worker's own part of a GPU's SMs: a green context.
#pragma once

#include "device/cuda/driver.hpp"

namespace troupe::detail {

/// While it lives, it is the calling thread's context, so all streams made there use only its SMs.
class SmShare {
 public:
  /// Share `index` of `count` equal ones. Throws if the GPU cannot be cut so finely.
  SmShare(int ordinal, int index, int count);
  SmShare(const SmShare&) = delete;
  SmShare& operator=(const SmShare&) = delete;
  ~SmShare();

  int sm_count() const { return sm_count_; }

 private:
  int ordinal_;
  int sm_count_ = 0;
  decltype(&cuGreenCtxDestroy) destroy_ = TROUPE_DRIVER(cuGreenCtxDestroy);
  CUgreenCtx context_ = nullptr;
};

/// Restores the calling thread's context. A library that sets the device would leave a share.
class ContextKeeper {
 public:
  ContextKeeper();
  ContextKeeper(const ContextKeeper&) = delete;
  ContextKeeper& operator=(const ContextKeeper&) = delete;
  ~ContextKeeper() { set_(context_); }

 private:
  decltype(&cuCtxSetCurrent) set_;
  CUcontext context_ = nullptr;
};

}  // namespace troupe::detail
