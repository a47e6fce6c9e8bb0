// Saying what a file is, when it is not what was asked for.
#pragma once

#include "io/file.hpp"

namespace troupe::detail {

/// Throws if the file is empty, or only stands in for one that has not been downloaded.
void refuse_placeholder(const InputFile& file);
/// The same, and also if it starts as a well-known kind of file does. Call it only for a file that
/// is about to be refused anyway.
void refuse_known_kind(const InputFile& file);

}  // namespace troupe::detail
