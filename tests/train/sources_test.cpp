// A loader whose samples come from a function.
#include <numeric>
#include <set>

#include "support/fixture.hpp"
#include "train/data/sample_order.hpp"

namespace troupe::test {
namespace {

std::vector<HostArray> its_number(std::int64_t sample) {
  return {HostArray(std::array{sample}, {})};
}

std::vector<std::int64_t> next_numbers(Loader& loader) {
  std::vector<std::int64_t> all;
  for (const Tensors& shard : loader.next())
    std::ranges::copy(shard[0].download<std::int64_t>().get(), std::back_inserter(all));
  return all;
}

TROUPE_BACKEND_SUITE(Sources);

TEST_P(Sources, ComeInTheOrderOfArraysAndResume) {
  std::vector<std::int64_t> numbers(11);
  std::iota(numbers.begin(), numbers.end(), 0);
  Loader arrays(runtime().world(), {HostArray(numbers, {11})}, {.batch = 4, .seed = 3});
  Loader function(runtime().world(), 11, its_number, {.batch = 4, .seed = 3});
  for (int batch = 0; batch < 7; ++batch) EXPECT_EQ(next_numbers(function), next_numbers(arrays));
  Loader resumed(worker(), 11, its_number, {.batch = 4});
  resumed.seek(arrays.position(), 3);
  EXPECT_EQ(next_numbers(resumed), next_numbers(arrays));
  EXPECT_REJECTED(resumed.seek(INT64_MAX - 1), "2^62");
}

TEST_P(Sources, MayHaveMoreSamplesThanMemoryCouldList) {
  constexpr std::int64_t size = std::int64_t{1} << 40;
  Loader loader(worker(), size, its_number, {.batch = 100});
  const std::vector<std::int64_t> first = next_numbers(loader);
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), 100);
  EXPECT_LT(std::ranges::max(first), size);
  EXPECT_NEAR(std::reduce(first.begin(), first.end()) / 100.0, size / 2.0, size / 8.0);
  loader.seek(50);
  EXPECT_EQ(next_numbers(loader)[0], first[50]);
}

TEST(SampleOrders, OneThatIsNotListedIsAPermutationThatNeverChanges) {
  for (const std::int64_t count : {1, 2, 7, 64, 1000}) {
    const detail::SampleOrder order(count, {.seed = 1}, /*epoch=*/2, /*listed=*/false);
    std::set<std::int64_t> seen;
    for (std::int64_t position = 0; position < count; ++position) seen.insert(order[position]);
    EXPECT_EQ(std::ssize(seen), count);
    EXPECT_EQ(*seen.rbegin(), count - 1);
  }
  // Checkpoints depend on it.
  EXPECT_EQ(detail::SampleOrder(1'000'000'000, {.seed = 1}, 2, false)[3], 698'398'267);
}

TEST_P(Sources, AnErrorComesWithItsBatchAndLosesNoSample) {
  std::atomic<int> flaw = 1;
  std::optional<Loader> loader;
  const auto source = [&](std::int64_t sample) {
    if (sample == 3 && flaw == 1) throw std::runtime_error("disk");
    if (sample == 4 && flaw != 0) return std::vector{HostArray({2}, DType::i64)};
    return its_number(sample);
  };
  loader.emplace(worker(), 6, source, LoaderOptions{.batch = 2, .shuffle = false});
  EXPECT_THAT(next_numbers(*loader), ElementsAre(0, 1));
  EXPECT_THROW(loader->next(), std::runtime_error);
  flaw = 2;

  EXPECT_THAT(next_numbers(*loader), ElementsAre(2, 3));
  EXPECT_REJECTED(loader->next(), "sample 4 has i64[2], but sample 0 has i64[]");
  EXPECT_EQ(loader->position(), 4);
  EXPECT_REJECTED(Loader(worker(), 0, its_number), "the size is 0");
}

}  // namespace
}  // namespace troupe::test
