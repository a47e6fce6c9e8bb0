// What every process of a job does in these tests, whether it is a thread or was started by mpirun.
#pragma once

#include "support/collectives.hpp"

namespace troupe::test {

using Scenario = void (*)(Runtime&);

std::vector<std::pair<const char*, Scenario>> job_scenarios();
std::vector<std::pair<const char*, Scenario>> run_scenarios();
std::vector<std::pair<const char*, Scenario>> layout_scenarios();
/// For a job of two processes with three workers each, or with one each.
std::vector<std::pair<const char*, Scenario>> stage_scenarios();

inline void forget_failures(const Runtime& runtime) {
  try {
    runtime.synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the test has seen them.
  }
}

/// The trainer's model throws "boom" while `throws` is set. `step` takes a number of rows.
template <class Trainer>
void throw_in_one_process_and_recover(const Runtime& runtime, Trainer& trainer, bool& throws,
                                      const std::function<void(int)>& step) {
  throws = runtime.process() == 1;
  if (throws) {
    EXPECT_THROW(step(2), std::runtime_error);
  } else {
    step(2);
  }
  throws = false;
  step(1);
  EXPECT_FAILS(user_function, trainer.take_loss().get(), "boom");
  EXPECT_TRUE(trainer.clear_error().intact);
}

}  // namespace troupe::test
