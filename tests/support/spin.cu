// The kernel that keeps a CUDA stream busy.
#include <cuda/std/chrono>

#include "support/hold.hpp"

namespace troupe::test {
namespace {

__global__ void spin(const volatile int* flag, std::int64_t nanoseconds) {
  using Clock = ::cuda::std::chrono::system_clock;
  const auto end = Clock::now() + ::cuda::std::chrono::nanoseconds(nanoseconds);
  while (Clock::now() < end && (flag == nullptr || *flag == 0)) {
  }
}

}  // namespace

void spin_on_gpu(void* stream, const int* flag, std::chrono::nanoseconds time) {
  spin<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(flag, time.count());
}

}  // namespace troupe::test
