// A program that never repeats a shape must not fill caches without end.
#include <malloc.h>

#include "support/fixture.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(ManyShapes);

TEST_P(ManyShapes, TenThousandLeaveMemoryBounded) {
  const Tensor source = worker().full({100, 100}, 1);
  const auto use_shapes = [&](int first, int end) {
    for (int i = first; i < end; ++i) {
      // The sizes are spread evenly over the whole series.
      const std::int64_t rows = 1 + (i * 37 % 100);
      const std::int64_t columns = 1 + (((i / 100) + i) % 100);
      const Tensor x = slice(slice(source, 0, 0, rows), 1, 0, columns);
      Tensor y;
      const auto work = [&] { y = min(matmul((x * 3) - 1, transpose(x)) + 1); };
      if (i % 4 == 0) {
        record(work).run();
      } else {
        work();
      }
      if (i % 500 == 0) {
        ASSERT_EQ(y.item<float>().get(), (2 * columns) + 1);
      }
    }
    worker().synchronize();
  };
  const auto usage = [&] {
    const MemoryInfo memory = worker().memory();
    EXPECT_LT(memory.in_use, mebibyte);
    EXPECT_LT(memory.cached, 256 * mebibyte);
    worker().release_cached_memory();
    return mallinfo2().uordblks;
  };
  use_shapes(0, 2500);
  const std::size_t early = usage();
  use_shapes(2500, 10'000);
  // A plan or a graph that was kept for each would take several times this.
  EXPECT_LT(usage(), early + (4 * mebibyte));
}

}  // namespace
}  // namespace troupe::test
