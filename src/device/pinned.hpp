// Freeing pinned memory after its worker has ended. Any thread may do it.
#pragma once

namespace troupe::detail {

void free_cuda_pinned(void* data) noexcept;

}  // namespace troupe::detail
