// Plain allocations on either back end.
#include "support/allocator.hpp"

#include <cstdlib>

#ifdef TROUPE_TEST_CUDA
#include <cuda_runtime_api.h>
#endif

namespace troupe::test {
namespace {

class SmallAllocator final : public Allocator {
 public:
  SmallAllocator(Ledger& ledger, std::size_t capacity) : ledger_(ledger), capacity_(capacity) {}
  ~SmallAllocator() override { ledger_.shut_down = true; }

  void* allocate(std::size_t bytes, void* stream) override {
    if (bytes == cursed_size) throw std::runtime_error("cursed");
    if (ledger_.held + bytes > capacity_) return nullptr;
    ledger_.held += bytes;
    ++ledger_.allocations;
    ledger_.streams.insert(stream);
#ifdef TROUPE_TEST_CUDA
    if (void* data = nullptr; stream != nullptr)
      return cudaMalloc(&data, bytes) == cudaSuccess ? data : nullptr;
#endif
    return std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  }

  void deallocate(void* data, std::size_t bytes, [[maybe_unused]] void* stream) noexcept override {
    ledger_.held -= bytes;
#ifdef TROUPE_TEST_CUDA
    if (stream != nullptr) return static_cast<void>(cudaFree(data));
#endif
    std::free(data);
  }

 private:
  Ledger& ledger_;
  std::size_t capacity_;
};

}  // namespace

Options with_capacity(Ledger& ledger, std::size_t capacity) {
  return {.workers = 1, .make_allocator = [&ledger, capacity](int /*worker*/) {
            return std::make_unique<SmallAllocator>(ledger, capacity);
          }};
}

}  // namespace troupe::test
