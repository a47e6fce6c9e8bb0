// How often a batch's thread spins, when that does or does not pay.
#include "serve/spin_backoff.hpp"

#include <gtest/gtest.h>

namespace troupe::detail {
namespace {

int spins_among(int batches, SpinBackoff& backoff, bool run_out) {
  int spins = 0;
  for (int batch = 0; batch < batches; ++batch) {
    if (!backoff.should_spin()) continue;
    ++spins;
    backoff.note_spin(run_out);
  }
  return spins;
}

TEST(SpinBackoff, OneSpinThatRunsOutCostsOneBatch) {
  SpinBackoff backoff;
  EXPECT_EQ(spins_among(100, backoff, false), 100);
  for (int time = 0; time < 3; ++time) {
    EXPECT_EQ(spins_among(1, backoff, true), 1);
    EXPECT_EQ(spins_among(100, backoff, false), 99);
  }
}

TEST(SpinBackoff, SpinsBecomeRareWhileTheyRunOutAndThenComeBack) {
  SpinBackoff backoff;
  EXPECT_LT(spins_among(10'000, backoff, true), 50);
  EXPECT_GE(spins_among(1'000, backoff, false), 1'000 - 256);
}

}  // namespace
}  // namespace troupe::detail
