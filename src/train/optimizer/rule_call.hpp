// Calling an update rule, and checking what it does.
#pragma once

#include "train/optimizer/settings.hpp"

namespace troupe::detail {

Updated call_rule(const UpdateRule& rule, UpdateInputs inputs);

/// Throws what would otherwise come to light only in a step, or never. It sends nothing.
void rehearse_rules(const Settings& settings, const std::vector<Parameter>& parameters);

}  // namespace troupe::detail
