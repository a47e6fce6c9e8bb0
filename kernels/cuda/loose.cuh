// Wide accesses to rows at any address. Loads are of whole aligned words, so they may take in a few
// bytes before and after the row, which are then ignored. Those are always on the row's own page.
#pragma once

#include "kernels/cuda/common.cuh"

namespace troupe::detail::kernels {

/// How far the address is past an aligned one.
__device__ __forceinline__ int misalignment(const void* address) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % pack_bytes);
}

/// The bytes [at, at + 16) of a row, as far as it has them. `at` is above -16. Making one only
/// starts the loads, so that several can be in flight. Unless it is `Loose`, the row is made of
/// aligned words.
template <bool Loose>
class Fetch {
 public:
  Fetch() = default;
  __device__ __forceinline__ Fetch(const void* row, int at, int bytes) {
    const std::byte* first = static_cast<const std::byte*>(row) + at;
    if constexpr (Loose) {
      shift_ = misalignment(first);
      first -= shift_;
      at -= shift_;
      if (shift_ != 0 && at + pack_bytes < bytes) high_ = reinterpret_cast<const uint4*>(first)[1];
    }
    if (at < bytes && (!Loose || at > -pack_bytes)) low_ = *reinterpret_cast<const uint4*>(first);
  }

  __device__ __forceinline__ uint4 words() const {
    if constexpr (!Loose) return low_;
    std::array<unsigned, 8> all{low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) all[i] = (shift_ & 8) != 0 ? all[i + 2] : all[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) all[i] = (shift_ & 4) != 0 ? all[i + 1] : all[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) all[i] = __funnelshift_r(all[i], all[i + 1], 8 * shift_);
    return {all[0], all[1], all[2], all[3]};
  }

 private:
  uint4 low_{}, high_{};
  int shift_ = 0;
};

template <class T, int N = pack_size<T>>
__device__ __forceinline__ Pack<T, N> as_pack_of(uint4 words) {
  Pack<T, N> pack;
  memcpy(&pack, &words, sizeof(pack));
  return pack;
}

/// A bit for each of the N elements from `first` on that lies in [0, count).
template <int N>
__device__ __forceinline__ unsigned inside_mask(int first, int count) {
  return ((1U << min(max(count - first, 0), N)) - 1) & (~0U << max(-first, 0));
}

/// The part of a row, of any length, around `first`. It is counted from `base`, in ints.
struct Nearby {
  __device__ __forceinline__ Nearby(Index first, Index length)
      : base(greater_of<Index>(first, 0)),
        first(static_cast<int>(first - base)),
        count(static_cast<int>(lesser_of<Index>(length - base, 1 << 20))) {}

  Index base;
  int first, count;
};

/// Stores the elements that `mask` has. `address` is aligned.
template <class T, int N>
__device__ __forceinline__ void write_masked(T* address, const Pack<T, N>& pack, unsigned mask) {
  if (mask == (1U << N) - 1) return write_pack(address, pack);
  if (mask == 0) return;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if ((mask >> j & 1) != 0) address[j] = pack.at[j];
  }
}

}  // namespace troupe::detail::kernels
