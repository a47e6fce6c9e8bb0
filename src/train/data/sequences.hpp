// Samples of different lengths, as rows of one length.
#pragma once

#include "train/data/samples.hpp"

namespace troupe::detail {

/// As `LoaderOptions::length` and `pack` say.
Samples sequences_from(std::int64_t count, Loader::Source source, const LoaderOptions& options);

}  // namespace troupe::detail
