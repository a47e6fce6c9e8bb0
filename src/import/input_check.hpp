// Checking a call's inputs against what the export has assumed of them.
#pragma once

#include <troupe/tensor.hpp>

#include "import/exported.hpp"

namespace troupe::detail {

/// Throws unless their number, types and sizes are ones for which the graph holds.
void check_inputs(const ExportedProgram& program, const Tensors& inputs);

}  // namespace troupe::detail
