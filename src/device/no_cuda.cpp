// Takes the place of the CUDA back end in a host-only build.
#include "device/nsight.hpp"
#include "device/pinned.hpp"
#include "device/platform.hpp"

namespace troupe::detail {
namespace {

constexpr const char* reason = "this build of troupe has no CUDA support";

}  // namespace

GpuCount count_cuda_gpus() { return {.why_none = reason}; }

std::string identify_cuda_gpu(int /*ordinal*/) { throw Error(ErrorCode::unavailable, reason); }

std::vector<Gpu> describe_cuda_gpus(const std::vector<int>& /*ordinals*/) {
  throw Error(ErrorCode::unavailable, reason);
}

void connect_cuda_gpus(std::vector<Gpu>& /*gpus*/) {}

std::unique_ptr<Device> open_cuda_device(const Platform& /*platform*/, Owner /*owner*/,
                                         const Options& /*options*/) {
  throw Error(ErrorCode::unavailable, reason);
}

std::shared_ptr<const DeviceEvent> record_on_foreign_stream(int /*ordinal*/, void* /*stream*/) {
  throw Error(ErrorCode::unavailable, reason);
}

void make_foreign_stream_wait(int /*ordinal*/, void* /*stream*/, const DeviceEvent& /*event*/) {
  throw Error(ErrorCode::unavailable, reason);
}

bool is_reachable_from_gpu(int /*ordinal*/, const void* /*data*/, Memory /*memory*/) {
  return false;
}

bool is_open_to_peers(int /*ordinal*/, const void* /*data*/) { return false; }

void free_cuda_pinned(void* /*data*/) noexcept {}

bool nsight_is_attached() { return false; }
void push_range(const char* /*name*/) {}
void pop_range() {}
std::uint64_t start_range(const char* /*name*/) { return 0; }
void end_range(std::uint64_t /*id*/) {}

bool can_compile_for(const DeviceProperties& /*gpu*/) { return false; }
bool has_hopper_kernels_for(const DeviceProperties& /*gpu*/) { return false; }
bool has_cudnn_for(const DeviceProperties& /*gpu*/) { return false; }

}  // namespace troupe::detail
