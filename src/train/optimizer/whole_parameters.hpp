// Updating by a rule that is not element-wise, wherever a parameter's pieces lie.
#pragma once

#include "train/optimizer/model_part.hpp"
#include "train/optimizer/update.hpp"

namespace troupe::detail {

/// For one section of a stage. `updates` go by the stage's parts, and then by their copies. Each
/// worker that has a piece of a parameter gets all of it, calls the rule, and keeps its piece.
///
/// With no updates, it only takes part in the other processes' collectives.
void update_whole_parameters(std::span<const ModelPart> stage, std::size_t section,
                             const std::vector<std::vector<const Update*>>& updates);

}  // namespace troupe::detail
