// Stride arithmetic, against lists of the places themselves.
#include "core/layout.hpp"

#include <set>

#include "core/operand.hpp"
#include "support/array.hpp"

namespace troupe::test {
namespace {

using detail::Layout;

Sizes places(const Layout& layout) {
  Sizes result;
  for_each_position({layout.shape.begin(), layout.shape.end()}, [&](const Sizes& position) {
    result.push_back(std::inner_product(position.begin(), position.end(), layout.strides.begin(),
                                        layout.offset));
  });
  return result;
}

// A slice of a 4 x 4 x 6 block, perhaps with two axes swapped.
Layout random_view(std::mt19937& random) {
  Layout layout = Layout::row_major({4, 4, 6});
  for (int axis = 0; axis < 3; ++axis) {
    if (random() % 2 == 0) continue;
    const auto start = static_cast<std::int64_t>(random() % layout.shape[axis]);
    const auto step = static_cast<std::int64_t>(1 + (random() % 2));
    layout.offset += start * layout.strides[axis];
    layout.shape[axis] = detail::divide_up(layout.shape[axis] - start, step);
    layout.strides[axis] *= step;
  }
  const auto other = static_cast<int>(random() % 3);
  std::swap(layout.shape[0], layout.shape[other]);
  std::swap(layout.strides[0], layout.strides[other]);
  return layout;
}

TEST(Layout, ReshapesExactlyWhenStridesCanExpressIt) {
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    const Layout layout = random_view(random);
    const Sizes all = places(layout);
    Shape target;
    std::int64_t left = layout.count();
    for (int axis = 0; axis < 3; ++axis) {
      target.push_back(std::gcd(left, static_cast<std::int64_t>(1 + (random() % 12))));
      left /= target[axis];
    }
    target.push_back(left);

    // The only strides that could work are the distances to each axis's second element.
    Layout candidate = Layout::row_major(target, layout.offset);
    for (int axis = 0; axis < 4; ++axis) {
      if (target[axis] > 1) candidate.strides[axis] = all[candidate.strides[axis]] - all[0];
    }
    const std::optional<Layout> reshaped = layout.reshaped(target);
    ASSERT_EQ(reshaped.has_value(), places(candidate) == all) << layout.shape << " to " << target;
    ASSERT_EQ(places(reshaped.value_or(layout)), all);
  }
}

TEST(Layout, NeverClaimsToIncludeAPlaceThatItLacks) {
  std::mt19937 random(2);
  int included = 0;
  for (int round = 0; round < 5000; ++round) {
    const Layout outer = random_view(random);
    const Layout inner = random_view(random);
    if (!outer.includes(inner)) continue;
    ++included;
    const Sizes all = places(outer);
    const std::set<std::int64_t> known(all.begin(), all.end());
    for (const std::int64_t place : places(inner)) ASSERT_TRUE(known.contains(place));
  }
  EXPECT_GT(included, 500);
}

TEST(OperandList, KeepsOperandsThatSpillOutOfItsWords) {
  detail::OperandList list;
  std::mt19937 random(3);
  std::vector<Layout> layouts;
  for (std::uint64_t id = 0; id < 9; ++id) {
    layouts.push_back(random_view(random));
    list.push_back({id, 100 + id, 7}, DType::i16, detail::Access::update, layouts.back());
    std::vector<detail::Operand> operands;
    detail::OperandList(list).unpack(operands);
    ASSERT_EQ(operands.size(), id + 1);
    for (std::uint64_t i = 0; i <= id; ++i) {
      EXPECT_EQ(operands[i].buffer.id, i);
      EXPECT_EQ(operands[i].buffer.bytes, 100 + i);
      EXPECT_TRUE(operands[i].layout.same_places(layouts[i]));
    }
  }
}

TEST(Layouts, ThoseThatInterleaveShareNoElement) {
  std::mt19937 random(
      1);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed): it must repeat.
  const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
  int found = 0;
  for (int round = 0; round < 20'000; ++round) {
    const auto any = [&] {
      return Layout{{1 + below(4), 1 + below(4)}, {below(4) * 4, below(4)}, below(20)};
    };
    const Layout a = any(), b = any();
    if (!a.interleaves(b)) continue;
    ++found;
    const Sizes taken = places(a);
    for (const std::int64_t place : places(b)) ASSERT_EQ(std::ranges::count(taken, place), 0);
  }
  EXPECT_GT(found, 1000);
}

}  // namespace
}  // namespace troupe::test
