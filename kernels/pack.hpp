// Several adjacent elements that move in one access.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels/numeric.hpp"

namespace troupe::detail::kernels {

/// The widest access that a GPU's thread has.
inline constexpr int pack_bytes = 16;

template <class T>
inline constexpr int pack_size = pack_bytes / sizeof(T);

template <class T, int N>
struct alignas(std::min<std::size_t>(sizeof(T) * N, pack_bytes)) Pack {
  T at[N];  // NOLINT(*-avoid-c-arrays): a std::array would lose the wide access.
};

/// Left to itself, the compiler splits a pack of small structs into narrow accesses. So a GPU moves
/// it as these.
#ifdef __CUDA_ARCH__
template <std::size_t Bytes>
using Word = std::conditional_t<
    (Bytes >= 16), uint4,
    std::conditional_t<
        Bytes == 8, uint2,
        std::conditional_t<Bytes == 4, unsigned,
                           std::conditional_t<Bytes == 2, std::uint16_t, std::uint8_t>>>>;
#endif

template <int N, class T>
TROUPE_SHARED Pack<T, N> load_pack(const T* address) {
  Pack<T, N> pack;
#ifdef __CUDA_ARCH__
  using Unit = Word<sizeof(pack)>;
#pragma unroll
  for (unsigned i = 0; i < sizeof(pack) / sizeof(Unit); ++i) {
    const Unit word = reinterpret_cast<const Unit*>(address)[i];
    memcpy(&pack.at[i * sizeof(Unit) / sizeof(T)], &word, sizeof(word));
  }
#else
  std::copy_n(address, N, pack.at);
#endif
  return pack;
}

template <class T, int N>
TROUPE_SHARED void store_pack(T* address, const Pack<T, N>& pack) {
#ifdef __CUDA_ARCH__
  using Unit = Word<sizeof(pack)>;
#pragma unroll
  for (unsigned i = 0; i < sizeof(pack) / sizeof(Unit); ++i) {
    Unit word;
    memcpy(&word, &pack.at[i * sizeof(Unit) / sizeof(T)], sizeof(word));
    reinterpret_cast<Unit*>(address)[i] = word;
  }
#else
  std::copy_n(pack.at, N, address);
#endif
}

/// For global memory. Given a plain store, the compiler may write each word as soon as it has it.
template <class T, int N>
TROUPE_SHARED void write_pack(T* address, const Pack<T, N>& pack) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(pack) >= pack_bytes) {
#pragma unroll
    for (int j = 0; j < N; j += pack_size<T>) {
      uint4 words;
      memcpy(&words, &pack.at[j], sizeof(words));
      asm("st.global.wb.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address + j), "r"(words.x),
          "r"(words.y), "r"(words.z), "r"(words.w)
          : "memory");
    }
  } else
#endif
  {
    store_pack(address, pack);
  }
}

template <int N, class T>
TROUPE_SHARED bool starts_pack(const T* address) {
  return reinterpret_cast<std::uintptr_t>(address) % alignof(Pack<T, N>) == 0;
}

/// For any address. Only the first `count` elements need exist, and the others are zeros.
template <int N, class T>
TROUPE_SHARED Pack<T, N> load_some(const T* address, Index count) {
  if (count >= N && starts_pack<N>(address)) return load_pack<N>(address);
  Pack<T, N> pack;
  TROUPE_UNROLL
  for (int j = 0; j < N; ++j) pack.at[j] = j < count ? address[j] : T{};
  return pack;
}

template <class T, int N>
TROUPE_SHARED void write_some(T* address, const Pack<T, N>& pack, Index count) {
  if (count >= N && starts_pack<N>(address)) return write_pack(address, pack);
  TROUPE_UNROLL
  for (int j = 0; j < N; ++j) {
    if (j < count) address[j] = pack.at[j];
  }
}

/// `narrow` for each. A GPU converts halves several times faster in pairs, with the same bits.
template <class T, class W, int N>
TROUPE_SHARED Pack<T, N> narrow_pack(const Pack<W, N>& values) {
  Pack<T, N> result;
#ifdef __CUDA_ARCH__
  if constexpr (is_half<T> && N % 2 == 0) {
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      if constexpr (std::is_same_v<T, Half>) {
        const __half2_raw pair = __floats2half2_rn(values.at[j], values.at[j + 1]);
        memcpy(&result.at[j], &pair, sizeof(pair));
      } else {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values.at[j], values.at[j + 1]);
        memcpy(&result.at[j], &pair, sizeof(pair));
      }
    }
  } else
#endif
  {
    TROUPE_UNROLL
    for (int j = 0; j < N; ++j) result.at[j] = narrow<T>(values.at[j]);
  }
  return result;
}

/// Whether rows that start at `data`, `stride` elements apart, all start on a pack of `n`.
inline bool packs_align(const void* data, DType type, Index stride, int n) {
  return reinterpret_cast<std::uintptr_t>(data) % (n * size_of(type)) == 0 && stride % n == 0;
}

}  // namespace troupe::detail::kernels
