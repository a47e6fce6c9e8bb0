// Rows go in powers of two. Tokens go in finer steps, since batches of them are seldom quite full.
#include "serve/batch_sizes.hpp"

#include <algorithm>
#include <bit>

namespace troupe::detail {
namespace {

constexpr std::int64_t token_multiple = 16;
// Even an empty sequence takes some time. So each number of tokens has a size for sequences that
// are this long on average, and another for as many as there can be.
constexpr std::int64_t usual_length = 32;

// At least nine tenths of it, unless that is less than one step.
std::int64_t fewer_tokens(std::int64_t tokens) {
  const std::int64_t steps = (tokens - (tokens / 10) + token_multiple - 1) / token_multiple;
  return token_multiple * std::min(steps, (tokens - 1) / token_multiple);
}

}  // namespace

BatchSizes::BatchSizes(const ServerOptions& options, bool of_sequences) {
  for (std::int64_t rows = options.max_batch; !of_sequences && rows > 0;
       rows = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(rows - 1))))
    all_.push_back({rows, 0});
  for (std::int64_t tokens = options.max_tokens; of_sequences && tokens > 0;
       tokens = fewer_tokens(tokens)) {
    const std::int64_t most = std::min(tokens, options.max_batch),
                       usual = (tokens + usual_length - 1) / usual_length;
    if (usual < most) all_.push_back({tokens, usual});
    all_.push_back({tokens, most});
  }
}

std::size_t BatchSizes::fitting(std::int64_t rows, std::int64_t requests) const {
  const auto end =
      std::ranges::partition_point(all_, [&](const BatchSize& size) { return size.rows >= rows; });
  const std::size_t last = end - all_.begin() - 1;
  const bool fewer_will_do =
      last > 0 && all_[last - 1].rows == all_[last].rows && all_[last - 1].sequences >= requests;
  return fewer_will_do ? last - 1 : last;
}

}  // namespace troupe::detail
