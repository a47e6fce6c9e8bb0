// Printing tensors.
#include <cmath>
#include <sstream>

#include "support/fixture.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Printing);

TEST_P(Printing, ShowsTheTypeShapeWorkerAndValues) {
  std::ostringstream text;
  text << worker(1).upload(std::vector<float>{1, -2.5, NAN, 4e10}, {2, 2});
  EXPECT_EQ(text.str(), "f32[2, 2] on worker 1\n[[    1,  -2.5],\n [  nan, 4e+10]]");
  EXPECT_EQ(to_string(worker().arange(0, 2) > 0), "bool[2] on worker 0\n[false,  true]");
  EXPECT_EQ(to_string(worker().full({}, (std::int64_t{1} << 60) + 1, DType::i64)),
            "i64[] on worker 0\n1152921504606846977");
  EXPECT_EQ(to_string(worker().zeros({2, 0}, DType::bf16)), "bf16[2, 0] on worker 0\n[]");
}

TEST_P(Printing, LeavesOutTheMiddleOfALargeTensor) {
  const Tensor row = worker().arange(0, 1000);
  EXPECT_EQ(to_string(broadcast_to(row, {std::int64_t{1} << 40, 1, 1000})),
            "i64[1099511627776, 1, 1000] on worker 0\n"
            "[[[  0,   1,   2, ..., 997, 998, 999]],\n\n"
            " ...,\n\n"
            " [[  0,   1,   2, ..., 997, 998, 999]]]");
}

TEST_P(Printing, ShowsAFailureInPlaceOfTheValues) {
  const Tensor x = worker().zeros({2});
  spoil(x);
  EXPECT_EQ(to_string(x), "f32[2] on worker 0\nfailed: spoil on worker 0: boom");
  EXPECT_EQ(to_string(Tensor()), "undefined tensor");
}

}  // namespace
}  // namespace troupe::test
