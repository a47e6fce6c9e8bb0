// Products against three plain loops.
#include <cmath>
#include <numeric>

#include "support/array.hpp"

namespace troupe::test {
namespace {

Sizes with(Sizes batch, std::int64_t rows, std::int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Array product(const Array& a, const Array& b, const Sizes& sizes) {
  return tabulate(sizes, [&](const Sizes& at) {
    Sizes left = at;
    Sizes right = at;
    double sum = 0;
    for (std::int64_t k = 0; k < a.columns(); ++k) {
      left[at.size() - 1] = right[at.size() - 2] = k;
      sum += a.at(left) * b.at(right);
    }
    return sum;
  });
}

DType result_type(Cases& random, DType type) {
  return size_of(type) == 2 && random.one_in(2) ? DType::f32 : type;
}

TROUPE_BACKEND_SUITE(Products);

TEST_P(Products, MatchTheReferenceInEveryTypeLayoutAndBatch) {
  Cases random(worker(), 1);
  for (int round = 0; round < 300; ++round) {
    const DType type = floating_types[round % 4];
    const DType result = result_type(random, type);
    const Sizes batch = random.sizes(0, 2, 6);
    const Sizes mkn = random.sizes(3, 3, 20'000);
    const bool left_is_whole = random.one_in(2);
    const Array a = random.values(
        with(left_is_whole ? batch : random.shrunk(batch), mkn[0], mkn[1]), type, -1, 1);
    const Array b = random.values(
        with(left_is_whole ? random.shrunk(batch) : batch, mkn[1], mkn[2]), type, -1, 1);
    const Tensor left = random.place(a, type);
    const Tensor right = random.place(b, type);
    Array expected = product(a, b, with(batch, mkn[0], mkn[2]));
    const Tolerance tolerance = tolerance_of(result, 2 + std::sqrt(mkn[1]));
    ASSERT_TRUE(
        random.check([&](const Into& out) { return matmul(left, right, {.dtype = result}, out); },
                     expected, result, tolerance))
        << a.shape() << b.shape();

    const Array before = random.values(expected.sizes, result);
    for (std::int64_t i = 0; i < expected.count(); ++i) {
      expected.values[i] = (0.5 * expected.values[i]) - (2 * before.values[i]);
    }
    const Tensor sum =
        matmul(left, right, {.alpha = 0.5, .beta = -2}, into(random.place(before, result)));
    ASSERT_TRUE(matches(sum, expected, tolerance)) << a.shape() << b.shape();
  }
}

double activated(double x, Activation activation) {
  if (activation == Activation::relu) return x < 0 ? 0 : x;
  if (activation == Activation::sigmoid) return logistic(x);
  return activation == Activation::none ? x : plain_gelu(x);
}

// Where a layer is not one kernel, the product is rounded before the bias is added.
Tolerance layer_tolerance(DType type, std::int64_t inputs) {
  Tolerance tolerance = tolerance_of(type, 8 + std::sqrt(inputs));
  tolerance.absolute += 4 * epsilon(type);
  tolerance.relative *= 2;
  return tolerance;
}

TEST_P(Products, LinearAddsItsBiasAndActivates) {
  Cases random(worker(), 2);
  for (int round = 0; round < 240; ++round) {
    const DType type = floating_types[round % 4];
    const auto activation = static_cast<Activation>(round / 4 % 4);
    const Sizes mkn = random.sizes(3, 3, 20'000);
    const Array x = random.values(with(random.sizes(0, 1, 3), mkn[0], mkn[1]), type, -1, 1);
    const Array w = random.values({mkn[1], mkn[2]}, type, -1, 1);
    const bool biased = !random.one_in(4);
    const Array bias = biased ? random.values({mkn[2]}, type) : Array({mkn[2]});
    Sizes sizes = x.sizes;
    sizes.back() = mkn[2];
    const Array plain = product(x, w, sizes);
    const Array expected = tabulate(
        sizes, [&](const Sizes& at) { return activated(plain.at(at) + bias.at(at), activation); });
    const auto run = [&](const Into& out) {
      return linear(random.place(x, type), transpose(random.place(w, type)),
                    biased ? random.place(bias, type) : Tensor(), activation, out);
    };
    ASSERT_TRUE(random.check(run, expected, type, layer_tolerance(type, mkn[1])))
        << x.shape() << w.shape() << round;
  }
}

// Rows that start on 16 bytes, with NaN between them.
Tensor padded(const Worker& worker, const Array& array, DType type) {
  const Tensor whole = worker.full({array.sizes[0] + 1, array.sizes[1] + 8}, NAN, type);
  return copy_(slice(slice(whole, 0, 0, array.sizes[0]), 1, 0, array.sizes[1]),
               upload(worker, array, type));
}

TEST_P(Products, AFewRowsOfAHalfTypeMatchTheReferenceAndKeepTheirNaNToThemselves) {
  Cases random(worker(), 3);
  const std::vector<Sizes> shapes{{1, 1024, 128},  {1, 1032, 131},  {3, 2056, 259},
                                  {8, 1064, 150},  {9, 1024, 1075}, {16, 3080, 391},
                                  {17, 1024, 128}, {2, 1048, 1229}};
  for (std::size_t round = 0; round < 2 * shapes.size(); ++round) {
    const DType type = round % 2 == 0 ? DType::f16 : DType::bf16;
    const auto activation = static_cast<Activation>(round % 4);
    const Sizes& mkn = shapes[round / 2];
    Array x = random.values({mkn[0], mkn[1]}, type, -1, 1);
    if (mkn[0] > 2) x.values[mkn[1] + 3] = NAN;
    const Array w = random.values({mkn[2], mkn[1]}, type, -1, 1);
    const Array bias = random.values({mkn[2]}, type);
    Array scaled({mkn[0], mkn[2]});
    Array layer = scaled;
    for (std::int64_t i = 0; i < scaled.count(); ++i) {
      const auto row = x.values.begin() + (i / mkn[2] * mkn[1]);
      const double sum =
          std::inner_product(row, row + mkn[1], w.values.begin() + (i % mkn[2] * mkn[1]), 0.0);
      scaled.values[i] = -0.5 * sum;
      layer.values[i] = activated(sum + bias.values[i % mkn[2]], activation);
    }
    const Tensor left = padded(worker(), x, type);
    const Tensor right = padded(worker(), w, type);
    ASSERT_TRUE(random.check(
        [&](const Into& out) { return matmul(left, transpose(right), {.alpha = -0.5}, out); },
        scaled, type, tolerance_of(type, 2 + std::sqrt(mkn[1]))))
        << x.shape() << w.shape();
    ASSERT_TRUE(random.check(
        [&](const Into& out) {
          return linear(left, right, random.place(bias, type), activation, out);
        },
        layer, type, layer_tolerance(type, mkn[1])))
        << x.shape() << w.shape();
  }
}

TEST_P(Products, NaNReachesTheResultThroughEveryActivation) {
  for (const DType type : floating_types) {
    const Tensor x = worker().full({64, 64}, 1, type);
    const Tensor weight = clone(x);
    fill_(select(select(x, 0, 3), 0, 5), NAN);
    for (const auto activation :
         {Activation::none, Activation::relu, Activation::gelu, Activation::sigmoid}) {
      const Tensor y = linear(x, weight, select(weight, 0, 0), activation);
      EXPECT_TRUE(matches(select(y, 0, 3), Array({64}, NAN))) << static_cast<int>(activation);
      EXPECT_TRUE(
          matches(select(y, 0, 4), Array({64}, activated(65, activation)), tolerance_of(type)));
    }
  }
}

TEST_P(Products, VectorsAreRowsOnTheLeftAndColumnsOnTheRight) {
  const Tensor v = vector_on(worker(), {1, 2});
  const Tensor m = worker().upload(std::vector<float>{1, 2, 3, 4, 5, 6, 7, 8}, {2, 2, 2});
  EXPECT_TRUE(matches(matmul(v, v), Array({}, 5)));
  EXPECT_TRUE(matches(matmul(v, m), Array({2, 2}, {7, 10, 19, 22})));
  EXPECT_TRUE(matches(matmul(m, v), Array({2, 2}, {5, 11, 17, 23})));
  EXPECT_TRUE(matches(matmul(transpose(m), v), Array({2, 2}, {7, 10, 19, 22})));
}

TEST_P(Products, MayWriteOverAnOperandAndIgnoreWhatTheOutputHeld) {
  const Tensor x = worker().upload(std::vector<float>{1, 2, 3, 4}, {2, 2});
  EXPECT_THAT(floats(matmul(x, x, into(worker().full({2, 2}, NAN)))), ElementsAre(7, 10, 15, 22));
  EXPECT_THAT(floats(matmul(x, x, {.beta = 1}, into(x))), ElementsAre(8, 12, 18, 26));
}

TEST_P(Products, F32IsFullPrecisionUnlessTf32IsAskedFor) {
  const float fine = 1 + 0x1p-12F;  // TF32 keeps ten bits of the fraction.
  const float coarse = on_cuda() && worker().properties().compute_major >= 8 ? 1 : fine;
  for (const bool by_default : {false, true}) {
    start({.workers = 1, .tf32 = by_default});
    const Tensor a = worker().full({256, 256}, fine);
    const Tensor b = worker().full({256, 256}, 0x1p-8);
    EXPECT_EQ(floats(matmul(a, b))[0], by_default ? coarse : fine);
    EXPECT_EQ(floats(matmul(a, b, {.tf32 = !by_default}))[0], by_default ? fine : coarse);
  }
}

TEST_P(Products, HalfTypesAccumulateInF32) {
  for (const DType type : {DType::f16, DType::bf16}) {
    const Tensor ones = worker().full({8, 32'768}, 1, type);
    EXPECT_TRUE(matches(matmul(ones, transpose(ones)), Array({8, 8}, 32'768)));
  }
}

TEST_P(Products, BadArgumentsSayWhatToChange) {
  const Tensor x = worker().zeros({2, 3});
  EXPECT_REJECTED(matmul(x, x), "matmul", "3 and 2", "f32[2, 3] on worker 0");
  EXPECT_REJECTED(matmul(x, transpose(x), into(x)), "must have shape [2, 2]");
  EXPECT_REJECTED(matmul(x, transpose(x), {.beta = 1}), "into");
  EXPECT_REJECTED(matmul(x, transpose(x), {.dtype = DType::f16}), "cannot give f16");
  EXPECT_REJECTED(matmul(x, worker(1).zeros({3, 2})), "workers 0 and 1");
  EXPECT_REJECTED(matmul(worker().zeros({2, 1, 1}), worker().zeros({3, 1, 1})), "[2] and [3]");
  EXPECT_REJECTED(matmul(cast(x, DType::i32), cast(transpose(x), DType::i32)), "floating");
  EXPECT_REJECTED(linear(x, transpose(x)), "[outputs, inputs]");
  EXPECT_REJECTED(linear(x, x, worker().zeros({3})), "the bias must have shape [2]");
}

}  // namespace
}  // namespace troupe::test
