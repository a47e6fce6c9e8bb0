// Sorting, through CUB.
#include <cub/device/device_merge_sort.cuh>

#include <troupe/core/error.hpp>

#include "kernels/cuda/launch.hpp"
#include "kernels/portable/rows.hpp"

namespace troupe::detail::kernels {
namespace {

struct Rising {
  __device__ bool operator()(const SortItem& a, const SortItem& b) const { return a < b; }
};

// With no `spare`, it only works out how much is needed.
std::size_t sort(Queue& queue, void* spare, std::size_t spare_bytes, SortItem* items, Index count) {
  const cudaError_t status =
      cub::DeviceMergeSort::SortKeys(spare, spare_bytes, items, count, Rising{}, queue.stream());
  if (status != cudaSuccess) {
    throw Error(ErrorCode::device, std::string(cudaGetErrorName(status)) + " in CUB's sort");
  }
  return spare_bytes;
}

}  // namespace

SortItem* sort_space(Queue& queue, Index count) {
  const std::size_t spare_bytes = sort(queue, nullptr, 0, nullptr, count);
  return reinterpret_cast<SortItem*>(queue.scratch((count * sizeof(SortItem)) + spare_bytes));
}

void launch_sort(Queue& queue, SortItem* items, Index count) {
  if (queue.stream() == nullptr) return;
  sort(queue, items + count, sort(queue, nullptr, 0, nullptr, count), items, count);
}

}  // namespace troupe::detail::kernels
