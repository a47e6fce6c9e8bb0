// Cutting a program into a trainer's layers.
#pragma once

#include <troupe/imported_model.hpp>

#include "import/exported.hpp"

namespace troupe::detail {

std::vector<DataParallel::Layer> cut_into_layers(
    const std::shared_ptr<const ExportedProgram>& program, const std::vector<std::string>& cuts,
    const ImportedModel::Loss& loss);

}  // namespace troupe::detail
