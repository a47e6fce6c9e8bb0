// What every process of a job does in these tests, whether it is a thread or was started by mpirun.
#pragma once

#include "support/collectives.hpp"

namespace troupe::test {

using Scenario = void (*)(Runtime&);

std::vector<std::pair<const char*, Scenario>> job_scenarios();
std::vector<std::pair<const char*, Scenario>> run_scenarios();
std::vector<std::pair<const char*, Scenario>> layout_scenarios();

inline void forget_failures(const Runtime& runtime) {
  try {
    runtime.synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the test has seen them.
  }
}

}  // namespace troupe::test
