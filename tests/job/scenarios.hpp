// What every process of a job does in these tests, whether it is a thread or was started by mpirun.
#pragma once

#include "support/collectives.hpp"

namespace troupe::test {

using Scenario = void (*)(Runtime&);

std::vector<std::pair<const char*, Scenario>> job_scenarios();

/// A vector of two on each of this process's members.
Tensors filled(const Group& group, double value);

}  // namespace troupe::test
