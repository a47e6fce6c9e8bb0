// Shares out a step's attention, so that it fills a GPU evenly. Plain logic.
#pragma once

#include <vector>

#include "api/ops/generation.hpp"

namespace troupe::detail {

/// Into how many parts, at most, so many keys are cut, whose edges are multiples of `key_step`. For
/// only a few steps, merging would take longer than it saves.
std::int64_t most_parts_of(std::int64_t keys, std::int64_t key_step);

/// Takes a span for each sequence, with only its tokens, first page and position. It cuts those
/// into spans of at most `most_tokens`, and if they are fewer than `wanted`, or uneven, their keys
/// into parts. The result has the longest first, so parts come before all others. They are at most
/// `wanted`.
std::vector<op::KeySpan> plan_spans(std::span<const op::KeySpan> sequences, std::int64_t wanted,
                                    std::int64_t key_step);

}  // namespace troupe::detail
