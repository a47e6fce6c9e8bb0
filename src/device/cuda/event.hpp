// A CUDA event.
#pragma once

#include "device/cuda/check.hpp"
#include "device/device.hpp"

namespace troupe::detail {

struct CudaEvent final : DeviceEvent {
  using DeviceEvent::DeviceEvent;

  /// For one that belongs to no worker.
  void record_on(cudaStream_t stream) {
    check(cudaEventRecord(event.get(), stream));
    recorded_ = true;
  }

  Owned<cudaEvent_t, cudaEventDestroy> event;
};

inline cudaEvent_t raw(const DeviceEvent& event) {
  return static_cast<const CudaEvent&>(event).event.get();
}

}  // namespace troupe::detail
