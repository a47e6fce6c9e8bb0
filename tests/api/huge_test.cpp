// Tensors of more than 2^32 elements. A wrapped index would land on another part of the pattern, or
// miss the few elements that are set near the end.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

constexpr std::int64_t count = (std::int64_t{1} << 32) + (std::int64_t{1} << 20);

class Huge : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    if (worker().memory().free < 10 * count) GTEST_SKIP() << "it needs 43 GB of free GPU memory";
  }

  /// Zeros, but for a 3 at `count - 5`, a 2 at 2^31 + 1, and a 1 at 7.
  Tensor marked() {
    Tensor x = worker().zeros({count}, DType::bf16);
    fill_(select(x, 0, count - 5), 3);
    fill_(select(x, 0, (std::int64_t{1} << 31) + 1), 2);
    fill_(select(x, 0, 7), 1);
    return x;
  }
};
INSTANTIATE_TEST_SUITE_P(On, Huge, testing::ValuesIn(gpu_targets()), target_name);

double at(const Tensor& x, std::int64_t index) {
  return download(select(reshape(x, {-1}), 0, index)).values[0];
}
double only(const Tensor& x) { return at(x, 0); }

TEST_P(Huge, ElementwiseOpsReachEveryElement) {
  const Tensor x = marked();
  const Tensor y = x + 1;
  EXPECT_EQ(at(y, count - 5), 4);
  EXPECT_EQ(at(y, count - 1), 1);
  EXPECT_EQ(only(sum(y == 1)), count - 3);
  add_(slice(y, 0, 1, count), slice(x, 0, 0, count - 1));  // Unaligned, so the strided kernel.
  EXPECT_EQ(at(y, count - 4), 4);
  EXPECT_EQ(only(sum(y == 1)), count - 6);
  add(reshape(x, {-1, 16}), worker().arange(0, 16, 1, DType::bf16), into(reshape(y, {-1, 16})));
  EXPECT_EQ(at(y, count - 5), 3 + 11);
}

TEST_P(Huge, ReductionsSeeEveryElement) {
  const Tensor x = marked();
  EXPECT_EQ(only(sum(x)), 6);
  EXPECT_EQ(only(argmax(x)), count - 5);
  for (const std::int64_t width : {16, 4096}) {
    const Tensor matrix = reshape(x, {-1, width});
    const std::int64_t last = matrix.size(0) - 1;
    EXPECT_EQ(at(sum(matrix, 1), last), 3);
    EXPECT_EQ(at(argmax(matrix, 1), last), width - 5);
    EXPECT_EQ(at(sum(matrix, 0), width - 5), 3);
    EXPECT_EQ(at(argmax(matrix, 0), width - 5), last);
  }
}

TEST_P(Huge, SoftmaxCoversEveryRow) {
  const Tensor x = marked();
  for (const std::int64_t width : {std::int64_t{16}, std::int64_t{4096}, count}) {
    const Tensor y = softmax(reshape(x, {-1, width}));
    const double total = static_cast<double>(width - 1) + std::exp(3);
    EXPECT_NEAR(at(y, count - 5) * total, std::exp(3), 0.2) << width;
    EXPECT_NEAR(at(y, count - 1) * total, 1, 0.01) << width;
  }
}

TEST_P(Huge, CopiesMoveEveryElement) {
  const Tensor x = marked();
  for (const std::int64_t width : {16, 4096}) {
    const Tensor turned = clone(transpose(reshape(x, {-1, width})));
    EXPECT_EQ(at(turned, ((width - 4) * (count / width)) - 1), 3);
    EXPECT_EQ(only(sum(turned)), 6);
  }
  const Tensor bytes = cast(x.to(worker(1)), DType::u8);
  const std::vector<std::uint8_t> on_host = bytes.download<std::uint8_t>().get();
  EXPECT_EQ(on_host[count - 5], 3);
  EXPECT_EQ(std::ranges::count(on_host, 0), count - 3);
}

}  // namespace
}  // namespace troupe::test
