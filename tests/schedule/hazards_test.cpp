// Hazards and marks, as plain logic.
#include "schedule/hazards.hpp"

#include <random>
#include <set>

#include "schedule/marks.hpp"
#include "support/fixture.hpp"

namespace troupe::test {
namespace {

using namespace detail;
using testing::IsEmpty;

std::vector<Point> conflicts(const AccessLog& log, Range range, bool writes) {
  std::vector<Point> points;
  log.conflicts(range, writes, points);
  return points;
}

TEST(AccessLog, ReadsFollowWritesAndWritesFollowEverything) {
  AccessLog log;
  log.add({0, 8}, true, {0, 1});
  log.add({0, 8}, false, {1, 5});
  EXPECT_THAT(conflicts(log, {4, 6}, false), ElementsAre(Point{0, 1}));
  EXPECT_THAT(conflicts(log, {4, 6}, true), ElementsAre(Point{0, 1}, Point{1, 5}));
}

TEST(AccessLog, RangesThatOnlyTouchDoNotConflict) {
  AccessLog log;
  log.add({8, 16}, true, {0, 1});
  EXPECT_THAT(conflicts(log, {0, 8}, true), IsEmpty());
  EXPECT_THAT(conflicts(log, {16, 24}, true), IsEmpty());
  EXPECT_THAT(conflicts(log, {12, 12}, true), IsEmpty());
}

TEST(AccessLog, APartialWriteLeavesTheRestToTheEarlierOne) {
  AccessLog log;
  log.add({0, 16}, true, {0, 1});
  log.add({0, 8}, true, {1, 1});
  EXPECT_THAT(conflicts(log, {8, 16}, false), ElementsAre(Point{0, 1}));
}

TEST(AccessLog, StaysSmallInALoopAndForgetsFinishedWork) {
  AccessLog log;
  for (std::uint64_t tick = 1; tick <= 100; ++tick)
    log.add({0, 8}, false, {tick % 2 == 0 ? 0U : 1U, tick});
  EXPECT_EQ(log.size(), 2);
  log.forget(std::vector<std::uint64_t>{100, 98});
  EXPECT_THAT(conflicts(log, {0, 8}, true), ElementsAre(Point{1, 99}));
}

TEST(RangeSet, FindsAndCutsWhatAListWould) {
  struct Entry {
    Range range;
    int id;
  };
  std::mt19937 random(1);  // NOLINT(*-msc*, bugprone-random-generator-seed)
  const auto any_range = [&] {
    const std::size_t begin = random() % 400;
    return Range{begin, begin + 1 + (random() % (1U << (random() % 8)))};
  };
  RangeSet<Entry> set;
  // By byte, the entries that cover it.
  std::vector<std::set<int>> model(600);
  for (int step = 0; step < 2000; ++step) {
    const Range range = any_range(), asked = any_range();
    const auto is_odd = [](int id) { return id % 2 == 1; };
    const bool cuts = step % 5 == 4;
    cuts ? set.cut(range, [&](const Entry& entry) { return is_odd(entry.id); })
         : set.insert({range, step});
    for (std::size_t at = range.begin; at < range.end; ++at)
      cuts ? static_cast<void>(std::erase_if(model[at], is_odd))
           : static_cast<void>(model[at].insert(step));
    std::set<int> found, wanted;
    set.for_each(asked, [&](const Entry& entry) { found.insert(entry.id); });
    for (std::size_t at = asked.begin; at < asked.end; ++at)
      wanted.insert(model[at].begin(), model[at].end());
    ASSERT_EQ(found, wanted) << step;
  }
}

VerdictPtr failed() {
  return std::make_shared<Verdict>(
      std::make_shared<Failure>(Error(ErrorCode::device, "x"), nullptr));
}

bool spoiled(MarkSet& marks, Range range) {
  Upstream upstream;
  marks.collect(range, upstream);
  return upstream.failure != nullptr;
}

TEST(MarkSet, OverwritingTheMiddleLeavesBothEnds) {
  MarkSet marks;
  marks.add({Layout::row_major({12}), DType::u8}, failed(), true);
  marks.overwrite({Layout::row_major({4}, 4), DType::u8});
  EXPECT_TRUE(spoiled(marks, {3, 4}));
  EXPECT_FALSE(spoiled(marks, {4, 8}));
  EXPECT_TRUE(spoiled(marks, {8, 9}));
}

TEST(MarkSet, AViewWithGapsClearsOnlyItsOwnElements) {
  const Layout even{{4}, {2}, 0};
  const Layout odd{{4}, {2}, 1};
  MarkSet marks;
  marks.add({even, DType::f32}, failed(), true);
  marks.overwrite({odd, DType::f32});
  EXPECT_TRUE(spoiled(marks, {8, 12}));
  marks.overwrite({even, DType::f32});
  EXPECT_TRUE(marks.empty());
}

TEST(Verdict, FailsWithTheFirstCauseUpstream) {
  FailurePtr cause = failed()->failure();
  Upstream first;
  Upstream second;
  second.add(first.verdict([&] { return cause; }));
  const VerdictPtr last = second.verdict([] { return failed()->failure(); });
  EXPECT_TRUE(last->open());
  EXPECT_EQ(last->settle(), cause);
}

}  // namespace
}  // namespace troupe::test
