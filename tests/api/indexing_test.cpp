// Ops that move elements by index, against plain loops.
#include <bit>

#include "support/array.hpp"

namespace troupe::test {
namespace {

Sizes joined(Sizes first, const Sizes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

TROUPE_BACKEND_SUITE(Indexing);

TEST_P(Indexing, GatherRowsMatchesTheReference) {
  Cases random(worker(), 1);
  for (int round = 0; round < 200; ++round) {
    const DType type = all_types[round % all_types.size()];
    const DType index_type = random.pick(integer_types);
    const std::int64_t rows = random.between(1, 20);
    const Sizes row = random.sizes(0, 2, 300);
    const Array table = random.awkward_values(joined({rows}, row), type);
    const Array indices =
        random.values(random.sizes(0, 2, 40), index_type, 0, static_cast<double>(rows - 1));
    const Array expected = tabulate(joined(indices.sizes, row), [&](const Sizes& at) {
      const auto split = at.begin() + std::ssize(indices.sizes);
      const auto index = static_cast<std::int64_t>(indices.at({at.begin(), split}));
      return table.at(joined({index}, {split, at.end()}));
    });
    const auto run = [&](const Into& out) {
      return gather_rows(random.place(table, type), random.place(indices, index_type), out);
    };
    ASSERT_TRUE(random.check(run, expected, type));
  }
}

TEST_P(Indexing, GatherRowsFetchesFromAnotherWorkersPinnedTable) {
  const Tensor table = copy_(worker(0).empty_pinned({3}), vector_on(worker(0), {10, 20, 30}));
  const Tensor rows =
      gather_rows(table, slice(vector_on<std::int32_t>(worker(1), {9, 2, 0}), 0, 1, 3));
  EXPECT_EQ(rows.worker(), worker(1));
  EXPECT_THAT(floats(rows), ElementsAre(30, 10));
}

TEST_P(Indexing, ABadIndexFailsTheGatherAndNothingElse) {
  const Tensor table = worker().full({3, 2}, 1);
  for (const std::int64_t bad : {std::int64_t{3}, std::int64_t{-1}, std::int64_t{1} << 40}) {
    const Tensor rows = gather_rows(table, vector_on<std::int64_t>(worker(), {0, bad}));
    EXPECT_FAILS(bad_index, floats(rows), "gather_rows", std::to_string(bad));
  }
  EXPECT_FAILS(bad_index,
               floats(gather_rows(worker().zeros({0, 2}), worker().zeros({1}, DType::u8))),
               "[0, 0)");
  EXPECT_THAT(floats(table), testing::Each(1));
  EXPECT_REJECTED(gather_rows(table, table), "integer type");
}

TEST_P(Indexing, ScatterAddRowsCountsEveryRepeat) {
  Cases random(worker(), 2);
  for (int round = 0; round < 180; ++round) {
    const DType type = all_types[1 + (round % 9)];
    const DType index_type = random.pick(integer_types);
    const std::int64_t height = random.between(1, 20);
    const Sizes row = random.sizes(0, 2, 100);
    const Array table = random.awkward_values(joined({height}, row), type);
    const Array indices = random.values(round % 20 == 0 ? Sizes{3000} : random.sizes(0, 2, 100),
                                        index_type, 0, static_cast<double>(height - 1));
    const Array rows = random.values(joined(indices.sizes, row), type);
    Array expected = table;
    const std::int64_t width = table.count() / height;
    for (std::int64_t i = 0; i < rows.count(); ++i) {
      expected
          .values[(static_cast<std::int64_t>(indices.values[i / width]) * width) + (i % width)] +=
          rows.values[i];
    }
    for (double& value : expected.values) value = rounded(value, type);
    const Tensor result = scatter_add_rows_(
        random.place(table, type), random.place(indices, index_type), random.place(rows, type));
    ASSERT_TRUE(
        matches(result, expected, tolerance_of(type, static_cast<double>(indices.count()))));
  }
}

TEST_P(Indexing, ScatterAddRowsReadsFirstAndAddsNothingIfAnIndexIsBad) {
  const Tensor table = vector_on(worker(), {1, 2, 3});
  scatter_add_rows_(table, vector_on<std::int32_t>(worker(), {1, 2, 0}), table);
  EXPECT_THAT(floats(table), ElementsAre(4, 3, 5));
  for (const std::int32_t bad : {-1, 3}) {
    scatter_add_rows_(table, vector_on<std::int32_t>(worker(), {0, bad}), worker().full({2}, 1));
    EXPECT_FAILS(bad_index, floats(table), "scatter_add_rows_", std::to_string(bad));
    table.clear_error().get();
    EXPECT_THAT(floats(table), ElementsAre(4, 3, 5));
  }
  EXPECT_REJECTED(scatter_add_rows_(table, worker().zeros({2}, DType::i32), table),
                  "must have shape [2]");
}

TEST_P(Indexing, ScatterAddRowsAddsUpRunsOfEveryLengthAndWidensHalves) {
  Cases random(worker(), 7);
  for (const std::int64_t width : {8, 3}) {
    for (const std::int64_t count : {300, 5000, 12'000}) {
      // Each index is half as common as the one before.
      const Array indices = tabulate({count}, [&](auto&) {
        return std::countr_zero(static_cast<unsigned>(random.between(1, 4096)));
      });
      const Array rows = tabulate({count, width}, [&](auto&) { return random.between(0, 9); });
      Array expected({13, width}, 0.25);
      for (std::int64_t i = 0; i < rows.count(); ++i)
        expected
            .values[(static_cast<std::int64_t>(indices.values[i / width]) * width) + (i % width)] +=
            rows.values[i];
      for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
        ASSERT_TRUE(matches(
            scatter_add_rows_(worker().full({13, width}, 0.25),
                              upload(worker(), indices, DType::i16), upload(worker(), rows, type)),
            expected));
      }
    }
  }
  const Tensor index = worker().zeros({1}, DType::i32);
  EXPECT_REJECTED(scatter_add_rows_(worker().zeros({1}, DType::bf16), index, worker().zeros({1})),
                  "cast");
  EXPECT_REJECTED(scatter_rows_(worker().zeros({1}), index, worker().zeros({1}, DType::bf16)),
                  "cast");
}

TEST_P(Indexing, ScatterRowsKeepsTheLastOfEachIndex) {
  Cases random(worker(), 8);
  for (int round = 0; round < 150; ++round) {
    const DType type = all_types[round % all_types.size()], index_type = random.pick(integer_types);
    const std::int64_t height = random.between(1, 40);
    const Sizes row = random.sizes(0, 2, 300);
    const Array table = random.awkward_values(joined({height}, row), type);
    const Array indices =
        random.values(random.sizes(0, 2, 60), index_type, 0, static_cast<double>(height - 1));
    const Array rows = random.awkward_values(joined(indices.sizes, row), type);
    Array expected = table;
    const std::int64_t width = table.count() / height;
    for (std::int64_t i = 0; i < rows.count(); ++i)
      expected
          .values[(static_cast<std::int64_t>(indices.values[i / width]) * width) + (i % width)] =
          rows.values[i];
    ASSERT_TRUE(matches(scatter_rows_(random.place(table, type), random.place(indices, index_type),
                                      random.place(rows, type)),
                        expected));
  }
}

TEST_P(Indexing, ScatterRowsReadsFirstAndWritesNothingIfAnIndexIsBad) {
  const Tensor table = vector_on(worker(), {1, 2, 3}),
               indices = vector_on<int>(worker(), {1, 2, 0});
  const Program turn = record([&] { scatter_rows_(table, indices, table); });
  turn.run();
  EXPECT_THAT(floats(table), ElementsAre(3, 1, 2));
  fill_(select(indices, 0, 1), 3);
  scatter_rows_(table, indices, worker().zeros({3}));
  EXPECT_FAILS(bad_index, floats(table), "scatter_rows_", "index 3");
  table.clear_error().get();
  EXPECT_THAT(floats(table), ElementsAre(3, 1, 2));
}

TEST_P(Indexing, OneHotMatchesTheReference) {
  Cases random(worker(), 3);
  for (int round = 0; round < 60; ++round) {
    const std::int64_t classes = random.between(1, 100);
    const DType label_type = random.pick(integer_types);
    const Array labels =
        random.values(random.sizes(0, 2, 50), label_type, 0, static_cast<double>(classes - 1));
    const Array expected = tabulate(joined(labels.sizes, {classes}), [&](const Sizes& at) {
      return labels.at({at.begin(), at.end() - 1}) == static_cast<double>(at.back());
    });
    const Tensor input = random.place(labels, label_type);
    ASSERT_TRUE(random.check([&](auto& out) { return one_hot(input, classes, out); }, expected,
                             DType::f32));
    const Tensor typed = random.place(Array(expected.sizes), all_types[round % all_types.size()]);
    ASSERT_TRUE(matches(one_hot(input, classes, into(typed)), expected));
  }
  const Tensor labels = vector_on<std::int8_t>(worker(), {0, 2});
  EXPECT_FAILS(bad_index, floats(one_hot(labels, 2)), "one_hot", "index 2");
  EXPECT_REJECTED(one_hot(labels, 0), "use 1 or more");
}

TEST_P(Indexing, ConcatenateMatchesTheReference) {
  Cases random(worker(), 4);
  for (int round = 0; round < 100; ++round) {
    const DType type = all_types[round % all_types.size()];
    const Array whole = random.awkward_values(random.sizes(1, 4), type);
    const auto axis = static_cast<int>(random.between(0, std::ssize(whole.sizes) - 1));
    std::vector<Tensor> parts;
    for (std::int64_t begin = 0; parts.empty() || begin < whole.sizes[axis];
         begin += parts.back().size(axis)) {
      Sizes sizes = whole.sizes;
      sizes[axis] = random.between(0, sizes[axis] - begin);
      const auto element = [&](Sizes at) {
        at[axis] += begin;
        return whole.at(at);
      };
      parts.push_back(random.place(tabulate(sizes, element), type));
    }
    ASSERT_TRUE(
        random.check([&](auto& out) { return concatenate(parts, axis, out); }, whole, type));
  }
  const Tensor x = vector_on(worker(), {1, 2, 3});
  EXPECT_THAT(floats(concatenate({slice(x, 0, 1, 3), slice(x, 0, 0, 1)}, 0, into(x))),
              ElementsAre(2, 3, 1));
  EXPECT_REJECTED(concatenate({}), "at least one");
  EXPECT_REJECTED(concatenate({x, worker().zeros({3, 1})}), "only along axis 0");
  std::vector<Tensor> many(20, x);
  many.push_back(worker(1).zeros({1}));
  EXPECT_REJECTED(concatenate(many), "workers 0 and 1", "and 11 more");
}

TEST_P(Indexing, AnOverlapIsFoundInAnyOfManyOperands) {
  for (int overlapping = 1; overlapping < 20; ++overlapping) {
    const Tensor out = worker().full({20}, 7);
    Tensors parts(20, worker().zeros({1}));
    parts[overlapping] = slice(out, 0, 0, 1);
    EXPECT_EQ(floats(concatenate(parts, 0, into(out)))[overlapping], 7) << overlapping;
  }
}

TEST_P(Indexing, FramesAreExpandedAndRearranged) {
  Cases random(worker(), 5);
  for (int round = 0; round < 100; ++round) {
    const DType type = all_types[round % all_types.size()];
    const Array x = random.awkward_values(random.sizes(2, 2, 600), type);
    const std::int64_t rows = x.sizes[0];
    const std::int64_t width = x.columns();
    const std::int64_t context = random.between(0, 5);
    const Array expanded = tabulate({rows, ((2 * context) + 1) * width}, [&](const Sizes& at) {
      return x.at({std::clamp<std::int64_t>(at[0] + (at[1] / width) - context, 0, rows - 1),
                   at[1] % width});
    });
    ASSERT_TRUE(
        random.check([&](auto& out) { return expand_frames(random.place(x, type), context, out); },
                     expanded, type));

    const std::int64_t step = (2 * context) + 1;
    const Array rearranged = tabulate(expanded.sizes, [&](const Sizes& at) {
      return expanded.at({at[0], (at[1] / step) + (at[1] % step * expanded.columns() / step)});
    });
    ASSERT_TRUE(random.check(
        [&](auto& out) { return rearrange_frames(random.place(expanded, type), step, out); },
        rearranged, type));
  }
  const Tensor x = worker().zeros({2, 6});
  EXPECT_REJECTED(rearrange_frames(x, 4), "divisor");
  EXPECT_REJECTED(expand_frames(x, -1), "use 0 or more");
  EXPECT_REJECTED(expand_frames(x, std::int64_t{1} << 62), "overflows");
  EXPECT_REJECTED(expand_frames(select(x, 0, 0), 1), "matrix");
}

}  // namespace
}  // namespace troupe::test
