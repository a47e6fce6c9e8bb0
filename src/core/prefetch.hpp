// Asking for cache lines ahead of their use. Memory that another core or a GPU has touched takes a
// tenth of a microsecond to come, and requests that are made together overlap.
#pragma once

#include <cstddef>

namespace troupe::detail {

inline constexpr std::size_t cache_line_bytes = 64;

/// The addresses need not be valid.
inline void prefetch_for_reading(const void* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += cache_line_bytes)
    __builtin_prefetch(static_cast<const std::byte*>(data) + at);
}

inline void prefetch_for_writing(const void* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += cache_line_bytes) {
    const std::byte* line = static_cast<const std::byte*>(data) + at;
#ifdef __x86_64__
    // The built-in asks only to read, unless the whole library is compiled for a later processor.
    asm volatile("prefetchw (%0)" ::"r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

}  // namespace troupe::detail
