// NVTX ranges. A host-only build has none.
#pragma once

#include <cstdint>

namespace troupe::detail {

bool nsight_is_attached();
/// These nest, on one thread.
void push_range(const char* name);
void pop_range();
/// These need not.
std::uint64_t start_range(const char* name);
void end_range(std::uint64_t id);

}  // namespace troupe::detail
