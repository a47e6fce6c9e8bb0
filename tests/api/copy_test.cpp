// Views, copies and conversions.
#include <cmath>

#include "support/array.hpp"
#include "support/hold.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Views);

TEST_P(Views, ShareTheirTensorsData) {
  const Tensor x = worker().upload(std::vector<float>{0, 1, 2, 3, 4, 5}, {2, 3});
  EXPECT_THAT(floats(transpose(x)), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(floats(slice(x, -1, 0, 3, 2)), ElementsAre(0, 2, 3, 5));
  EXPECT_THAT(floats(broadcast_to(unsqueeze(select(x, 1, 2), -1), {2, 2})),
              ElementsAre(2, 2, 5, 5));
  EXPECT_EQ(permute(unsqueeze(x, 0), {2, 0, 1}).shape(), (Shape{3, 1, 2}));
  fill_(select(reshape(x, {-1, 2}), 0, 1), 9);
  EXPECT_THAT(floats(x), ElementsAre(0, 1, 9, 9, 4, 5));
  EXPECT_EQ(select(select(x, 0, 1), 0, 2).item<float>().get(), 5);
  EXPECT_EQ(slice(x, 0, 2, 2).count(), 0);
}

TEST_P(Views, SplitAndSqueezeShareItToo) {
  const Tensor x = reshape(worker().arange(0, 12, 1, DType::f32), {2, 1, 6});
  const Tensors thirds = split(x, 3, -1), uneven = split(x, {1, 0, 5}, 2);
  ASSERT_EQ(thirds.size(), 3);
  EXPECT_THAT(floats(thirds[1]), ElementsAre(2, 3, 8, 9));
  EXPECT_EQ(uneven[1].shape(), Shape({2, 1, 0}));
  fill_(squeeze(uneven[2], -2), -1);
  EXPECT_THAT(floats(thirds[0]), ElementsAre(0, -1, 6, -1));
  EXPECT_EQ(squeeze(x, 1).shape(), Shape({2, 6}));
  EXPECT_EQ(split(x, {2}).size(), 1);
  EXPECT_REJECTED(split(x, 4, 2), "split", "6 does not divide into 4");
  EXPECT_REJECTED(split(x, 0), "0 equal parts");
  EXPECT_REJECTED(split(x, {1, 2}, 2), "[1, 2] must add up to 6");
  EXPECT_REJECTED(split(x, {7, -1}, 2), "negative");
  EXPECT_REJECTED(squeeze(x, 0), "squeeze", "size 2");
}

TEST_P(Views, PaddedRowsStartOnMultiplesOf128Bytes) {
  const Tensor x = worker().empty_padded({3, 33});
  EXPECT_EQ(x.stride(0), 64);
  EXPECT_EQ(storage_view(x).count(), 3 * 64);
  EXPECT_EQ(sum(fill_(x, 1)).item<float>().get(), 99);
}

TEST_P(Views, BadArgumentsSayWhatToChange) {
  const Tensor x = worker().zeros({2, 3});
  const std::int64_t huge = std::int64_t{1} << 40;
  EXPECT_REJECTED(slice(x, 1, 2, 4), "[2, 4)", "[0, 3)");
  EXPECT_REJECTED(slice(x, 1, 2, 1), "not a range");
  EXPECT_REJECTED(slice(x, 0, 0, 1, 0), "step is 0");
  EXPECT_REJECTED(select(x, 2, 0), "no axis 2; use -2 to 1");
  EXPECT_REJECTED(select(x, 0, -1), "index -1");
  EXPECT_REJECTED(reshape(x, {4, -1}), "6 elements");
  EXPECT_REJECTED(reshape(x, {-1, -1}), "only one");
  EXPECT_REJECTED(reshape(transpose(x), {6}), "contiguous(x)");
  EXPECT_REJECTED(permute(x, {0, 0}), "only once");
  EXPECT_REJECTED(broadcast_to(x, {3, 3}), "[3, 3]");
  EXPECT_REJECTED(broadcast_to(x, {huge, huge, 2, 3}), "overflows");
  EXPECT_REJECTED(worker().empty({huge, huge}), "overflows");
  EXPECT_REJECTED(worker().empty({0, huge, huge}), "overflows");
  EXPECT_REJECTED(worker().empty({2, -1}), "negative");
  EXPECT_REJECTED((Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}), "at most 8 axes");
  EXPECT_REJECTED(x.size(2), "no axis 2");
}

TROUPE_BACKEND_SUITE(Copies);

double converted(double value, DType from, DType to) {
  if (!is_floating(from) || is_floating(to) || to == DType::boolean) return rounded(value, to);
  const double top = std::ldexp(1, static_cast<int>(8 * size_of(to)) - (to == DType::u8 ? 0 : 1));
  return std::isnan(value) ? 0 : std::clamp(std::trunc(value), to == DType::u8 ? 0 : -top, top - 1);
}

TEST_P(Copies, ConvertBetweenAllTypesAndLayoutsOnAnyRoute) {
  for (const bool peer_access : {true, false}) {
    start({.workers = 2, .simulated_gpus = 2, .peer_access = peer_access});
    Cases source(worker(0), 1);
    for (const DType from : all_types) {
      for (const DType to : all_types) {
        const Sizes sizes = source.sizes(0, 4);
        const Array values = source.awkward_values(source.shrunk(sizes), from);
        const Tensor x = source.place(values, from);
        const Array expected =
            tabulate(sizes, [&](auto& at) { return converted(values.at(at), from, to); });
        ASSERT_TRUE(matches(cast(broadcast_to(x, expected.shape()), to), expected));
        for (const Worker& target : runtime().workers()) {
          const auto copy = [&](const Into& out) {
            return copy_(out.tensor().defined() ? out.tensor() : target.empty(expected.shape(), to),
                         x);
          };
          ASSERT_TRUE(Cases(target, source.between(0, 999)).check(copy, expected, to))
              << to_string(from);
        }
      }
    }
  }
}

TEST_P(Copies, TransposeEveryShapeOfTile) {
  Cases random(worker(), 2);
  for (const Sizes& sizes : std::vector<Sizes>{{1, 304, 272},
                                               {3, 144, 80},
                                               {2, 67, 131},
                                               {1, 4112, 10},
                                               {1, 9, 3000},
                                               {1, 2048, 32},
                                               {1, 4400, 7},
                                               {2, 64, 520},
                                               {1, 9040, 48},
                                               {1, 160, 2}}) {
    for (const DType type : {DType::u8, DType::bf16, DType::f32, DType::f64}) {
      const Array x = random.values(sizes, type, -100, 100);
      const Array expected = tabulate({sizes[0], sizes[2], sizes[1]},
                                      [&](const Sizes& at) { return x.at({at[0], at[2], at[1]}); });
      ASSERT_TRUE(matches(clone(transpose(upload(worker(), x, type))), expected));
      ASSERT_TRUE(matches(clone(transpose(random.place(x, type))), expected));
    }
  }
}

TEST_P(Copies, GoThroughTheHostInPiecesWithoutPeerAccess) {
  runtime().set_peer_access(worker(1), worker(0), false);
  const Tensor x = worker(0).random({(5 << 20) + 1}, Uniform{});
  delay(worker(1), {});
  const Tensor y = x.to(worker(1));
  EXPECT_GE(worker(0).memory().pinned, 16 << 20);
  EXPECT_TRUE(floats(y) == floats(x));
}

TEST_P(Copies, ThatOverlapSeeTheOldValues) {
  const Tensor x = vector_on(worker(), {1, 2, 3, 4});
  copy_(slice(x, 0, 1, 4), slice(x, 0, 0, 3));
  EXPECT_THAT(floats(x), ElementsAre(1, 1, 2, 3));
  EXPECT_THAT(floats(copy_(reshape(x, {2, 2}), transpose(reshape(x, {2, 2})))),
              ElementsAre(1, 2, 1, 3));
}

TEST_P(Copies, ToTheSameWorkerAreStillCopies) {
  const Tensor x = worker().zeros({1});
  fill_(x.to(worker()), 1);
  EXPECT_THAT(floats(x), ElementsAre(0));
}

TEST_P(Copies, PinnedTensorsAreReachedFromTheHostAndFromEveryWorker) {
  const Tensor pinned = worker(0).empty_pinned({3});
  std::ranges::copy(std::array{1.F, 2.F, 3.F}, pinned.host_data<float>().get().begin());
  delay(worker(1), {});
  copy_(pinned, mul(pinned.to(worker(1)), 2));
  EXPECT_THAT(pinned.host_data<float>().get(), ElementsAre(2, 4, 6));
  EXPECT_THAT(floats(copy_(worker(1).empty_pinned({3}), pinned)), ElementsAre(2, 4, 6));
  EXPECT_REJECTED(worker().zeros({1}).host_data<float>(), "not pinned");
  spoil(pinned);
  EXPECT_FAILS(user_function, pinned.host_data<float>().get(), "boom");
}

TEST_P(Copies, DownloadsCheckTheTypeAndTheRoom) {
  const Tensor x = vector_on(worker(), {1, 2});
  std::array<float, 3> buffer{0, 0, 7};
  x.download(std::span<float>(buffer).first(2)).get();
  EXPECT_THAT(buffer, ElementsAre(1, 2, 7));
  EXPECT_THAT(floats(worker().zeros({0, 4})), testing::IsEmpty());
  EXPECT_REJECTED(x.download<float>(buffer), "2 elements", "room for 3");
  EXPECT_REJECTED(x.download<double>(), "holds f32, not f64");
  EXPECT_REJECTED(x.item<float>(), "item", "2 elements");
  EXPECT_REJECTED(worker().upload(buffer, {2, 2}), "needs 4 values, but 3");
  EXPECT_REJECTED(copy_(x, worker(1).zeros({3})), "f32[3] on worker 1", "[2]");
}

}  // namespace
}  // namespace troupe::test
