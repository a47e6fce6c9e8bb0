// The test program. With --need-gpu it reports a skip, and the reason, where there is none.
#include <cstdlib>
#include <iostream>
#include <string_view>

#include <gtest/gtest.h>

#include <troupe/troupe.hpp>

#include "job/channels.hpp"

int main(int argc, char** argv) {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads these yet.
  // NCCL stays on this machine.
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  // Streams that share a hardware queue would hold each other up in the tests of overlap.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  // NOLINTEND(concurrency-mt-unsafe)
  if (argc > 3 && argv[1] == troupe::test::dying_flag) {
    troupe::test::die_in_a_collective(
        argv[2] == std::string_view("cuda") ? troupe::Backend::cuda : troupe::Backend::host,
        std::stoi(argv[3]));
  }

  testing::InitGoogleTest(&argc, argv);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  if (argc > 1 && argv[1] == std::string_view("--need-gpu")) {
    try {
      const troupe::Runtime probe({.workers = 1, .backend = troupe::Backend::cuda});
    } catch (const troupe::Error& error) {
      std::cout << "Skipping the CUDA tests. " << error.what() << '\n';
      return error.code() == troupe::ErrorCode::unavailable ? 77 : 1;
    }
  }
  return RUN_ALL_TESTS();
}
