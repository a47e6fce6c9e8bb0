// What fusion saves, and that failures and shortages behave as they do without it.
#include <atomic>

#include "support/allocator.hpp"
#include "support/fixture.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

using testing::Each;

TROUPE_BACKEND_SUITE(Fusing);

TEST_P(Fusing, ADeadTemporaryIsNeverAllocated) {
  for (const bool fuse : {true, false}) {
    Ledger ledger;
    Options options = with_capacity(ledger, 1 << 20);
    options.fuse = fuse;
    options.cache_buffers = false;
    start(options);
    const Tensor x = worker().full({8, 4}, 2);
    const Tensor row = worker().full({4}, 9);
    worker().synchronize();
    Tensor y;
    {
      const Stall stall(worker());
      y = cast(where(x > 1, (x * x) + sqrt(row), 0) - 1, DType::f64);
    }
    EXPECT_THAT(y.download<double>().get(), Each(6));
    stop();
    EXPECT_EQ(ledger.allocations, fuse ? 3 : 9);
  }
}

TEST_P(Fusing, ATemporaryThatALaterOpReadsIsWritten) {
  const Tensor x = worker().full({4}, 2);
  Tensor y;
  Tensor total;
  {
    const Stall stall(worker());
    const Tensor doubled = x * 2;
    y = doubled + 1;
    total = sum(doubled);
  }
  EXPECT_THAT(floats(y), Each(5));
  EXPECT_THAT(floats(total), ElementsAre(16));
}

TEST_P(Fusing, AnOpThatIsHeldForCompanyStartsWithoutAWait) {
  std::atomic<int> seen = 0;
  const Tensor x = worker().zeros({1 << 22}, DType::i32);
  const Tensor first = copy_(worker().empty_pinned({1}, DType::i32), slice(add_(x, 7), 0, 0, 1));
  worker().launch({.reads = {first}}, [&seen, first](LaunchContext& context) {
    context.enqueue([&seen, value = context.read<int>(first)] { seen = *value; });
  });
  EXPECT_TRUE(eventually([&] { return seen == 7; }));
}

TEST_P(Fusing, AFailedInputSkipsOnlyItsOwnDependants) {
  const Tensor good = worker().full({4}, 1);
  const Tensor bad = worker().full({4}, 1);
  const Tensor model = worker().full({4}, 5);
  {
    const Stall stall(worker());
    spoil(bad);
    add_(good, 1);
    add_(model, bad * 2);
    add_(good, 1);
  }
  EXPECT_THAT(floats(good), Each(3));
  EXPECT_FAILS(user_function, floats(model), "boom");
  EXPECT_TRUE(model.clear_error().get().intact);
  EXPECT_THAT(floats(model), Each(5));
}

// The rehearsal has one op, so it fuses nothing.
TEST_P(Fusing, ARunThatIsFusedForTheFirstTimeWaitsForNoOtherStream) {
  rehearsed(worker(), [&](const Hold& hold) {
    const Tensor x = worker(0).zeros({2});
    worker(0).synchronize();
    hold.block(worker(1));
    worker(1).memory();
    {
      const Stall stall(worker(0));
      for (int i = 0; i < (hold.released() ? 1 : 2); ++i) add_(x, 1);
    }
    EXPECT_TRUE(x.download<float>().wait_for(patience));
  });
}

TEST_P(Fusing, ABadIndexFoundLaterFailsOnlyItsOwnDependants) {
  const Tensor table = worker().full({2}, 1);
  const Tensor indices = vector_on<int>(worker(), {0, 7});
  rehearsed(worker(), [&](const Hold& hold) {
    Tensor spoiled;
    Tensor unrelated;
    {
      const Stall stall(worker());
      hold.block(worker());
      const Tensor rows = gather_rows(table, indices);
      spoiled = (rows * 2) + table;
      unrelated = (table * 2) + 1;
    }
    worker().memory();
    hold.release();
    EXPECT_THAT(floats(unrelated), Each(3));
    EXPECT_FAILS(bad_index, floats(spoiled), "gather_rows", "7");
  });
}

TEST_P(Fusing, ResultsThatDoNotFitTogetherAreMadeOneByOne) {
  Ledger ledger;
  start(with_capacity(ledger, 2 * 4096));
  Tensor x = worker().full({1024}, 1);
  Tensor y = worker().full({1024}, 2);
  worker().synchronize();
  Tensor third;
  {
    const Stall stall(worker());
    add_(y, x);
    x = {};
    third = y * 2;
  }
  EXPECT_THAT(floats(third), Each(6));
  {
    const Stall stall(worker());
    add_(y, 1);
    x = y * 2;
  }
  EXPECT_THAT(floats(y), Each(4));
  EXPECT_FAILS(out_of_memory, floats(x), "mul on worker 0");
  stop();
}

}  // namespace
}  // namespace troupe::test
