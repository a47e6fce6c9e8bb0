// Pooling packed sequences, against plain loops.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Pools);

double pooled(const std::vector<double>& values, Pooling kind) {
  if (values.empty()) return 0;
  if (kind == Pooling::first) return values.front();
  if (kind == Pooling::last) return values.back();
  double total = 0, most = values[0];
  for (const double value : values) {
    total += value;
    if (value > most || std::isnan(value)) most = value;
  }
  return kind == Pooling::max ? most : total / static_cast<double>(values.size());
}

TEST_P(Pools, MatchTheReferenceInEveryTypeAndLayout) {
  Cases random(worker(), 21);
  for (int round = 0; round < 160; ++round) {
    const DType type = std::array{DType::f16, DType::bf16, DType::f32, DType::f64}[round % 4];
    const auto kind = static_cast<Pooling>(round / 4 % 4);
    std::vector<std::int64_t> starts{0};
    for (std::int64_t left = random.between(0, 6); left > 0; --left)
      starts.push_back(starts.back() + random.pick(std::array{0, 1, 2, 7, 33, 700}));
    Sizes sizes = random.pick(std::vector<Sizes>{{}, {3}, {13}, {16}, {2, 8}, {0}});
    const std::int64_t width = Array(sizes).count();
    sizes.insert(sizes.begin(), starts.back() + random.between(0, 3));
    Array x = round % 3 == 0 ? random.awkward_values(sizes, type) : random.values(sizes, type);
    std::fill(x.values.begin() + (starts.back() * width), x.values.end(), NAN);

    sizes[0] = std::ssize(starts) - 1;
    Array wanted(sizes);
    for (std::int64_t at = 0; at < wanted.count(); ++at) {
      std::vector<double> column;
      for (std::int64_t token = starts[at / width]; token < starts[(at / width) + 1]; ++token)
        column.push_back(x.values[(token * width) + (at % width)]);
      wanted.values[at] = pooled(column, kind);
    }
    const Tensor given = random.place(Array({std::ssize(starts)}, {starts.begin(), starts.end()}),
                                      round % 5 == 0 ? DType::i64 : DType::i32);
    ASSERT_TRUE(random.check(
        [&](auto& out) { return pool_sequences(random.place(x, type), given, kind, out); }, wanted,
        type, tolerance_of(type, 4)))
        << round;
  }
}

TEST_P(Pools, BadArgumentsSayWhatToChange) {
  const Tensor x = worker().zeros({5, 2});
  const auto by = [&](const std::vector<int>& starts) {
    return pool_sequences(x, vector_on<int>(worker(), starts));
  };
  EXPECT_FAILS(bad_index, floats(by({1, 5})), "pool_sequences", "a start is 1");
  EXPECT_FAILS(bad_index, floats(by({0, 3, 2})), "a start is 2", "never fall");
  EXPECT_FAILS(bad_index, floats(by({0, 3, 6})), "a start is 6", "not pass 5");
  EXPECT_FAILS(bad_index, floats(pool_sequences(slice(x, 0, 0, 0), worker().arange(0, 2))),
               "a start is 1");
  EXPECT_REJECTED(by({}), "one more element");
  EXPECT_REJECTED(pool_sequences(x, worker().zeros({2})), "integer");
  EXPECT_REJECTED(pool_sequences(cast(x, DType::i32), worker().arange(0, 2)), "floating");
}

}  // namespace
}  // namespace troupe::test
