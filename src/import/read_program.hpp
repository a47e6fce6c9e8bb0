// From an archive's JSON to an `ExportedProgram`.
#pragma once

#include "import/archive.hpp"
#include "import/exported.hpp"

namespace troupe::detail {

/// Every step of the result is one that troupe has, and reads only earlier values. Every weight
/// lies within its entry.
ExportedProgram read_program(const Archive& archive);

}  // namespace troupe::detail
