// The 8-bit floats: their bits, casts, scaling and products.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Float8);

constexpr std::array float8_types{DType::e4m3, DType::e5m2};
constexpr float without_end = std::numeric_limits<float>::infinity();

// By the formats' definitions, in rising order.
std::vector<float> finite_magnitudes(DType type) {
  const int steps = type == DType::e4m3 ? 8 : 4, bias = type == DType::e4m3 ? 7 : 15;
  std::vector<float> all;
  for (int code = 0; code < (type == DType::e4m3 ? 127 : 124); ++code) {
    const int exponent = code / steps;
    all.push_back(std::ldexp(
        static_cast<float>((code % steps) + (exponent > 0 ? steps : 0)) / static_cast<float>(steps),
        std::max(exponent, 1) - bias));
  }
  return all;
}

Tensor in_f64(const Tensor& x) { return cast(x, DType::f64); }
double greatest_of(const Tensor& x) { return max(abs(in_f64(x))).item<double>().get(); }

TEST_P(Float8, CastsRoundToTheNearestAndTiesToEven) {
  for (const DType type : float8_types) {
    const std::vector<float> exact = finite_magnitudes(type);
    std::vector<float> given, wanted;
    for (std::size_t i = 0; i + 1 < exact.size(); ++i) {
      const float tie = (exact[i] + exact[i + 1]) / 2;
      given.insert(given.end(), {exact[i], std::nextafter(tie, 0.0F), tie,
                                 std::nextafter(tie, without_end), exact[i + 1]});
      wanted.insert(wanted.end(),
                    {exact[i], exact[i], exact[i + (i % 2)], exact[i + 1], exact[i + 1]});
    }
    const Tensor x = vector_on(worker(), given);
    EXPECT_EQ(floats(cast(cast(x, type), DType::f32)), wanted);
    EXPECT_EQ(floats(-cast(cast(-x, type), DType::f32)), wanted);
    for (std::size_t i = 0; i < given.size(); ++i) {
      ASSERT_EQ(type == DType::e4m3 ? static_cast<float>(Float8E4M3(given[i]))
                                    : static_cast<float>(Float8E5M2(given[i])),
                wanted[i]);
    }
  }
}

TEST_P(Float8, WhatIsTooLargeIsNeverClamped) {
  const Tensor x = vector_on(worker(), {464, 465, -61'440, without_end, NAN});
  const auto nan = testing::IsNan();
  EXPECT_THAT(floats(cast(cast(x, DType::e4m3), DType::f32)), ElementsAre(448, nan, nan, nan, nan));
  EXPECT_THAT(floats(cast(cast(x, DType::e5m2), DType::f32)),
              ElementsAre(448, 448, -without_end, without_end, nan));
  EXPECT_REJECTED(worker().full({2}, 500, DType::e4m3), "500 is too large for e4m3");
  EXPECT_REJECTED(worker().full({2}, -without_end, DType::e4m3), "-inf is too large for e4m3");
}

TEST_P(Float8, TheyAreMovedFilledPrintedAndSaved) {
  const Tensor x = cast(reshape(worker().arange(0, 6, 1, DType::f32), {2, 3}) / 2, DType::e4m3);
  const auto moved = [&](const Tensors& given) {
    const Tensor joined =
        concatenate({transpose(given[0]), worker().full({1, 2}, -0.25, DType::e4m3)});
    return Tensors{cast(index_select(joined, 0, worker().arange(1, 4)).to(worker(1)), DType::f32)};
  };
  const RecordedFunction recorded(moved);
  for (int run = 0; run < 3; ++run)
    EXPECT_THAT(floats((run == 0 ? moved({x}) : recorded({x}))[0]),
                ElementsAre(0.5, 2, 1, 2.5, -0.25, -0.25));
  EXPECT_THAT(to_string(x), HasSubstr("2.5"));
  EXPECT_EQ(static_cast<float>(x.download<Float8E4M3>().get()[3]), 1.5);

  const Scratch folder;
  save_safetensors(folder / "x", NamedTensors{{"x", x}});
  EXPECT_THAT(read_file(folder / "x"), HasSubstr("F8_E4M3"));
  EXPECT_EQ(floats(cast(SafetensorsFile(folder / "x").read("x", worker()), DType::f32)),
            floats(cast(x, DType::f32)));
  EXPECT_REJECTED(save_npy(folder / "y", x.download().get()), ".npy has no e4m3");
}

TEST_P(Float8, ArithmeticAndGradientsAreRefused) {
  const Tensor x = worker().full({2, 2}, 1.5, DType::e5m2);
  EXPECT_REJECTED(x + 0.5, "e5m2 is only for storage");
  EXPECT_REJECTED(max(x), "e5m2 is only for storage");
  EXPECT_REJECTED(cumsum(x, 0), "e5m2 is only for storage");
  EXPECT_REJECTED(runtime().world().all_reduce({x, x.to(worker(1))}), "e5m2 is only for storage");
  EXPECT_REJECTED(index_select(x, 0, select(x, 0, 0)), "indices need an integer type");
  const Tensors inputs{worker().full({2, 2}, 1.5)};
  EXPECT_REJECTED(
      value_and_grad(
          [](const Tensors& w) { return sum(cast(cast(w[0], DType::e4m3), DType::f32)); }, inputs),
      "no gradient passes");
  EXPECT_REJECTED(value_and_grad([](const Tensors& w) { return quantize(w[0]).scale; }, inputs),
                  "no gradient passes");
}

TEST_P(Float8, QuantizeFillsTheRangeAndRoundsAsACastDoes) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Cases random(worker(), seed);
    const DType type = float8_types.at(seed % 2);
    const Tensor wide =
        worker().random({random.between(1, 200), random.pick(Sizes{7, 64, 136})}, Normal{});
    const Tensor x =
        slice(cast(wide * 100, random.pick(std::vector{DType::bf16, DType::f16, DType::f32})), 1, 0,
              wide.size(1) / random.between(1, 2));
    const auto [values, scale] = quantize(x, type);
    EXPECT_EQ(greatest_of(values), finite_magnitudes(type).back());
    EXPECT_NEAR(greatest_of(values) * greatest_of(scale) / greatest_of(x), 1, 1e-6);
    EXPECT_EQ(floats(cast(values, DType::f32)),
              floats(cast(cast(cast(x, DType::f32) * (1 / scale), type), DType::f32)));
  }
}

TEST_P(Float8, OnlyAnInfinityOrNanSpoilsAProduct) {
  for (const double value : {0.0, 1e-38, 1e-30, 1e36, double{without_end}, double{NAN}}) {
    SCOPED_TRACE(value);
    const Tensor x = worker().full({16, 16}, value < 1 ? value : 1, DType::bf16);
    fill_(select(select(x, 0, 3), 0, 5), value);
    const Quantized a = quantize(x), b = quantize(worker().full({16, 16}, 2, DType::bf16));
    const double got = greatest_of(scaled_matmul(a.values, b.values, a.scale, b.scale));
    EXPECT_EQ(std::isfinite(got), std::isfinite(value));
    if (value == 1e36 || value == 1e-30) {
      EXPECT_NEAR(got / value, value > 1 ? 2 : 32, 0.02 * got / value);
    }
  }
}

TEST_P(Float8, ProductsAreThoseOfTheirValues) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Cases random(worker(), seed);
    const std::int64_t inner = random.pick(Sizes{0, 5, 32, 144}),
                       columns = random.pick(Sizes{3, 48, 64});
    const DType type = random.pick(std::vector{DType::bf16, DType::f16, DType::f32});
    const Quantized a = quantize(worker().random({2, random.between(1, 40), inner}, Normal{}),
                                 random.pick(float8_types)),
                    b = quantize(worker().random({columns, inner}, Normal{}),
                                 random.pick(float8_types));
    const Tensor right = seed % 3 == 0 ? contiguous(transpose(b.values)) : transpose(b.values);
    const Tensor bias = seed % 2 == 0 ? cast(worker().random({columns}, Normal{}), type) : Tensor();
    Tensor wanted = matmul(in_f64(a.values) * in_f64(a.scale), in_f64(right) * in_f64(b.scale));
    if (bias.defined()) wanted = wanted + in_f64(bias);
    const Tensor got = scaled_matmul(a.values, right, a.scale, b.scale, {bias, type});
    EXPECT_EQ(got.dtype(), type);
    // Hopper adds up a few terms at a time in about 14 bits.
    const double tolerance = type == DType::bf16                ? 5e-3
                             : type == DType::f32 && !on_cuda() ? 1e-6
                                                                : 1e-3;
    EXPECT_LE(greatest_of(in_f64(got) - wanted), tolerance * greatest_of(wanted));
  }
}

TEST_P(Float8, WhatDoesNotFitIsNamed) {
  const Tensor x = worker().zeros({4, 8}), eight = cast(x, DType::e4m3),
               one = worker().full({}, 1.0);
  EXPECT_REJECTED(quantize(x, DType::i8), "e4m3 or e5m2, not i8");
  EXPECT_REJECTED(quantize(eight), "f16, bf16 or f32, not e4m3");
  EXPECT_REJECTED(scaled_matmul(x, transpose(eight), one, one), "convert them with quantize");
  EXPECT_REJECTED(scaled_matmul(eight, eight, one, one), "[inner, columns]");
  EXPECT_REJECTED(scaled_matmul(eight, transpose(eight), x, one), "one element of f32");
  EXPECT_REJECTED(scaled_matmul(eight, transpose(eight), one, one, {.bias = x}), "the bias");
}

TEST_P(Float8, AServerTakesAFixedScaleButNoneThatRequestsShare) {
  const auto serve = [&](bool is_fixed) {
    const auto model = [is_fixed](const Tensors& weights, const Tensors& inputs) {
      const Quantized x =
          is_fixed ? Quantized{cast(inputs[0], DType::e4m3), weights[1]} : quantize(inputs[0]);
      return Tensors{scaled_matmul(x.values, weights[0], x.scale, weights[1])};
    };
    const Server server(std::vector{worker()}, {{{4}}},
                        {worker().full({4, 2}, 1, DType::e4m3), worker().full({}, 1.0)}, model);
  };
  EXPECT_NO_THROW(serve(true));
  EXPECT_REJECTED(serve(false), "request depends on");
}

}  // namespace
}  // namespace troupe::test
