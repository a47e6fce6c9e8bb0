// Shares out a step's attention, so that it fills a GPU evenly. Plain logic.
#pragma once

#include <vector>

#include "api/ops/generation.hpp"

namespace troupe::detail {

/// Takes a span for each sequence, with only its tokens, first page and position. It cuts those
/// into spans of at most `most_tokens`, and if they are fewer than `wanted`, or uneven, their keys
/// into parts. The result has the longest first, so parts come before all others. They are at most
/// `wanted`.
std::vector<op::KeySpan> plan_spans(std::span<const op::KeySpan> sequences, std::int64_t wanted);

}  // namespace troupe::detail
