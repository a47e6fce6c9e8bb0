// Moving a thread off a core.
#include "core/threads.hpp"

#include <gtest/gtest.h>
#include <sched.h>

namespace troupe::detail {
namespace {

cpu_set_t allowed_cores() {
  cpu_set_t cores;
  EXPECT_EQ(sched_getaffinity(0, sizeof(cores), &cores), 0);
  return cores;
}

TEST(LeaveCores, MovesTheThreadAndKeepsItsAffinity) {
  const cpu_set_t before = allowed_cores();
  if (CPU_COUNT(&before) < 2) GTEST_SKIP() << "there is only one core";
  int moves = 0;
  for (int round = 0; round < 20; ++round) {
    const int taken = current_core();
    leave_cores([&](int core) { return core == taken; });
    if (current_core() != taken) ++moves;
  }
  // The system may move it back at any time.
  EXPECT_GE(moves, 15);
  const cpu_set_t after = allowed_cores();
  EXPECT_TRUE(CPU_EQUAL(&before, &after));
}

TEST(LeaveCores, ChangesNothingIfAllAreTaken) {
  const cpu_set_t before = allowed_cores();
  leave_cores([](int /*core*/) { return true; });
  const cpu_set_t after = allowed_cores();
  EXPECT_TRUE(CPU_EQUAL(&before, &after));
}

}  // namespace
}  // namespace troupe::detail
