// Sorting pairs by key, stably: a few by counting, and many through CUB.
#include <cub/device/device_radix_sort.cuh>

#include <troupe/core/error.hpp>

#include "kernels/cuda/common.cuh"

namespace troupe::detail::kernels {
namespace {

// CUB takes five launches or more, in whose time a GPU can compare this many with each other.
constexpr int most_counted = 10'240;
constexpr int place_bits = 14;
constexpr int pairs_each = 4;

// A warp finds the places of a few pairs, by counting those that come before each.
__global__ void __launch_bounds__(block_threads)
    sort_by_counting(const __grid_constant__ SortSpace space) {
  follow_predecessor();
  const Team warp(warp_threads);
  const int count = static_cast<int>(space.count),
            first = static_cast<int>(warp.index()) * pairs_each;
  if (first >= count) return;
  const auto rank_of = [&](int at) { return (space.keys[at] << place_bits) | at; };
  std::array<std::uint64_t, pairs_each> own;
  std::array<int, pairs_each> before{};
#pragma unroll
  for (int i = 0; i < pairs_each; ++i) own[i] = rank_of(min(first + i, count - 1));
#pragma unroll 8
  for (int at = warp.lane; at < count; at += warp_threads) {
    const std::uint64_t other = rank_of(at);
#pragma unroll
    for (int i = 0; i < pairs_each; ++i) before[i] += other < own[i] ? 1 : 0;
  }
#pragma unroll
  for (int i = 0; i < pairs_each; ++i) {
    const int place = warp.sum(before[i]);
    if (warp.lane != i || first + i >= count) continue;
    space.sorted_keys[place] = own[i] >> place_bits;
    space.sorted_values[place] = space.values[first + i];
  }
}

// With no spare space, it only works out how much is needed.
std::size_t radix_sort(Queue& queue, const SortSpace& space, int bits) {
  std::size_t bytes = space.spare_bytes;
  const cudaError_t status = cub::DeviceRadixSort::SortPairs(
      space.spare, bytes, space.keys, space.sorted_keys, space.values, space.sorted_values,
      space.count, 0, bits, queue.stream());
  if (status != cudaSuccess) {
    throw Error(ErrorCode::device, std::string(cudaGetErrorName(status)) + " in CUB's sort");
  }
  return bytes;
}

}  // namespace

SortSpace sort_space(Queue& queue, Index count, std::size_t more) {
  const auto padded = [](std::size_t bytes) { return (bytes + 255) / 256 * 256; };
  SortSpace space{.count = count};
  space.spare_bytes = padded(radix_sort(queue, space, 64));
  const std::size_t each = padded(count * sizeof(Index));
  std::byte* next = queue.scratch((4 * each) + space.spare_bytes + more);
  const auto take = [&]<class T>(T*& array, std::size_t bytes) {
    array = reinterpret_cast<T*>(std::exchange(next, next + bytes));
  };
  take(space.keys, each);
  take(space.sorted_keys, each);
  take(space.values, each);
  take(space.sorted_values, each);
  take(space.spare, space.spare_bytes);
  take(space.more, more);
  return space;
}

void launch_sort(Queue& queue, const SortSpace& space, int bits) {
  if (space.count <= most_counted && bits + place_bits <= 64) {
    launch_kernel(queue, sort_by_counting,
                  Team::grid_for(divide_up(space.count, pairs_each), warp_threads), space);
  } else if (queue.stream() != nullptr) {
    radix_sort(queue, space, bits);
  }
}

}  // namespace troupe::detail::kernels
