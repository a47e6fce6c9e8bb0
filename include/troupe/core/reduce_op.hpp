// How a collective combines its members' values.
#pragma once

#include <cstdint>

namespace troupe {

/// Integers wrap. `mean` needs a floating type. With a NaN, `min` and `max` give either value.
enum class ReduceOp : std::uint8_t { sum, mean, min, max, product };

/// What `pool_sequences` takes from a sequence's tokens.
enum class Pooling : std::uint8_t { mean, max, first, last };

}  // namespace troupe
