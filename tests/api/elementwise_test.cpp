// Element-wise ops against plain doubles.
#include <cmath>
#include <numbers>

#include "support/array.hpp"

namespace troupe::test {
namespace {

enum class Takes : std::uint8_t { floats, numbers, anything, bools };
using Inputs = const std::vector<Tensor>&;
using Doubles = const std::vector<double>&;

struct Case {
  const char* name;
  int arity;
  Takes takes;
  Tensor (*op)(Inputs, const Into&);
  double (*reference)(Doubles);
  bool compares = false;
};

double either_nan(Doubles x, double otherwise) {
  return std::isnan(x[0]) || std::isnan(x[1]) ? NAN : otherwise;
}

double share_below(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

double plain_gelu_slope(double x) {
  if (std::isinf(x)) return x > 0 ? 1 : 0;
  const double k = std::sqrt(2 / std::numbers::pi);
  const double u = k * (x + (0.044715 * x * x * x));
  const double sech = 1 / std::cosh(u);
  return (std::exp(u) * sech / 2) + (x / 2 * sech * sech * k * (1 + (3 * 0.044715 * x * x)));
}

// clang-format off
#define OP(expression) [](Inputs x, const Into& out) { return expression; }
#define IS(expression) [](Doubles x) -> double { return expression; }
const std::vector<Case>& cases() {
  static const std::vector<Case> all{
      {"add", 2, Takes::numbers, OP(add(x[0], x[1], out)), IS(x[0] + x[1])},
      {"sub", 2, Takes::numbers, OP(sub(x[0], x[1], out)), IS(x[0] - x[1])},
      {"mul", 2, Takes::numbers, OP(mul(x[0], x[1], out)), IS(x[0] * x[1])},
      {"div", 2, Takes::floats, OP(div(x[0], x[1], out)), IS(x[0] / x[1])},
      {"scalar on the left", 1, Takes::numbers, OP(sub(3, x[0], out)), IS(3 - x[0])},
      {"scalar on the right", 1, Takes::floats, OP(div(x[0], 0.3, out)), IS(x[0] / 0.3)},
      {"axpby", 2, Takes::numbers, OP(axpby(2, x[0], 3, x[1], out)), IS((2 * x[0]) + (3 * x[1]))},
      {"axpby of tensors", 4, Takes::numbers, OP(axpby(x[0], x[1], x[2], x[3], out)), IS((x[0] * x[1]) + (x[2] * x[3]))},
      {"maximum", 2, Takes::numbers, OP(maximum(x[0], x[1], out)), IS(either_nan(x, std::fmax(x[0], x[1])))},
      {"minimum", 2, Takes::numbers, OP(minimum(x[0], x[1], out)), IS(either_nan(x, std::fmin(x[0], x[1])))},
      {"clamp", 3, Takes::numbers, OP(clamp(x[0], x[1], x[2], out)), IS(std::isnan(x[2]) ? NAN : either_nan(x, std::fmin(std::fmax(x[0], x[1]), x[2])))},
      {"clamp to numbers", 1, Takes::numbers, OP(clamp(x[0], 1, 3, out)), IS(x[0] < 1 ? 1 : x[0] > 3 ? 3 : x[0])},
      {"neg", 1, Takes::numbers, OP(neg(x[0], out)), IS(-x[0])},
      {"abs", 1, Takes::numbers, OP(abs(x[0], out)), IS(std::fabs(x[0]))},
      {"exp", 1, Takes::floats, OP(exp(x[0], out)), IS(std::exp(x[0]))},
      {"log", 1, Takes::floats, OP(log(x[0], out)), IS(std::log(x[0]))},
      {"log_floored", 1, Takes::floats, OP(log_floored(x[0], out)), IS(x[0] <= 0 ? -126 * std::numbers::ln2 : std::log(x[0]))},
      {"sqrt", 1, Takes::floats, OP(sqrt(x[0], out)), IS(std::sqrt(x[0]))},
      {"pow", 2, Takes::floats, OP(pow(x[0], x[1], out)), IS(std::pow(x[0], x[1]))},
      {"not_equal", 2, Takes::anything, OP(not_equal(x[0], x[1], out)), IS(x[0] != x[1]), true},
      {"less", 2, Takes::anything, OP(less(x[0], x[1], out)), IS(x[0] < x[1]), true},
      {"less_equal", 2, Takes::anything, OP(less_equal(x[0], x[1], out)), IS(x[0] <= x[1]), true},
      {"greater", 2, Takes::anything, OP(greater(x[0], x[1], out)), IS(x[0] > x[1]), true},
      {"greater_equal", 2, Takes::anything, OP(greater_equal(x[0], x[1], out)), IS(x[0] >= x[1]), true},
      {"logical_and", 2, Takes::bools, OP(logical_and(x[0], x[1], out)), IS(x[0] + x[1] == 2)},
      {"logical_or", 2, Takes::bools, OP(logical_or(x[0], x[1], out)), IS(x[0] + x[1] > 0)},
      {"logical_not", 1, Takes::bools, OP(logical_not(x[0], out)), IS(1 - x[0])},
      {"where", 3, Takes::anything, OP(where(x[0] >= 1, x[1], x[2], out)), IS(x[0] >= 1 ? x[1] : x[2])},
      {"tanh", 1, Takes::floats, OP(tanh(x[0], out)), IS(std::tanh(x[0]))},
      {"tanh_grad", 2, Takes::floats, OP(tanh_grad(x[0], x[1], out)), IS(x[0] * (1 - (x[1] * x[1])))},
      {"gelu_grad", 2, Takes::floats, OP(gelu_grad(x[0], x[1], out)), IS(x[0] * plain_gelu_slope(x[1]))},
      {"equal", 2, Takes::anything, OP(equal(x[0], x[1], out)), IS(x[0] == x[1]), true},
      {"relu", 1, Takes::numbers, OP(relu(x[0], out)), IS(x[0] < 0 ? 0 : x[0])},
      {"relu_grad", 2, Takes::floats, OP(relu_grad(x[0], x[1], out)), IS(x[1] <= 0 ? 0 : x[0])},
      {"sigmoid", 1, Takes::floats, OP(sigmoid(x[0], out)), IS(logistic(x[0]))},
      {"sigmoid_grad", 2, Takes::floats, OP(sigmoid_grad(x[0], x[1], out)), IS(x[0] * x[1] * (1 - x[1]))},
      {"gelu", 1, Takes::floats, OP(gelu(x[0], out)), IS(plain_gelu(x[0]))},
      {"silu", 1, Takes::floats, OP(silu(x[0], out)), IS(x[0] * logistic(x[0]))},
      {"silu_grad", 2, Takes::floats, OP(silu_grad(x[0], x[1], out)), IS(x[0] * (logistic(x[1]) + (std::isinf(x[1]) ? 0 : x[1] / 4 / std::pow(std::cosh(x[1] / 2), 2))))},
      {"exact_gelu", 1, Takes::floats, OP(exact_gelu(x[0], out)), IS(x[0] * share_below(x[0]))},
      {"exact_gelu_grad", 2, Takes::floats, OP(exact_gelu_grad(x[0], x[1], out)), IS(x[0] * (share_below(x[1]) + (std::isinf(x[1]) ? 0 : x[1] * std::exp(-x[1] * x[1] / 2) / std::sqrt(2 * std::numbers::pi))))},
      {"erf", 1, Takes::floats, OP(erf(x[0], out)), IS(std::erf(x[0]))},
      {"erf_grad", 2, Takes::floats, OP(erf_grad(x[0], x[1], out)), IS(x[0] * 2 * std::numbers::inv_sqrtpi * std::exp(-x[1] * x[1]))},
      {"sin", 1, Takes::floats, OP(sin(x[0], out)), IS(std::sin(x[0]))},
      {"sin_grad", 2, Takes::floats, OP(sin_grad(x[0], x[1], out)), IS(x[0] * std::cos(x[1]))},
      {"cos", 1, Takes::floats, OP(cos(x[0], out)), IS(std::cos(x[0]))},
      {"cos_grad", 2, Takes::floats, OP(cos_grad(x[0], x[1], out)), IS(-x[0] * std::sin(x[1]))},
      {"rsqrt", 1, Takes::floats, OP(rsqrt(x[0], out)), IS(1 / std::sqrt(x[0]))},
      {"rsqrt_grad", 2, Takes::floats, OP(rsqrt_grad(x[0], x[1], out)), IS(-x[0] * std::pow(x[1], 3) / 2)},
  };
  return all;
}
#undef OP
#undef IS
// clang-format on

bool takes(const Case& op, DType type) {
  if (op.takes == Takes::floats) return is_floating(type);
  return op.takes == Takes::anything || (op.takes == Takes::bools) == (type == DType::boolean);
}

testing::AssertionResult check_once(Cases& random, const Case& op, DType type) {
  const Sizes sizes = random.sizes(0, random.one_in(5) ? 8 : 3);
  const std::int64_t whole = random.between(0, op.arity - 1);
  std::vector<Array> arrays;
  std::vector<Tensor> tensors;
  for (int i = 0; i < op.arity; ++i) {
    arrays.push_back(random.awkward_values(i == whole ? sizes : random.shrunk(sizes), type));
    tensors.push_back(random.place(arrays.back(), type));
  }
  const DType result = op.compares ? DType::boolean : type;
  std::vector<double> arguments(op.arity);
  const Array expected = tabulate(sizes, [&](const Sizes& at) {
    for (int i = 0; i < op.arity; ++i) arguments[i] = arrays[i].at(at);
    return rounded(op.reference(arguments), result);
  });
  // A sum of terms up to 81 in size may cancel.
  return random.check([&](const Into& out) { return op.op(tensors, out); }, expected, result,
                      tolerance_of(result, op.arity == 4 ? 16 : 2));
}

TROUPE_BACKEND_SUITE(Elementwise);

TEST_P(Elementwise, EveryOpMatchesTheReferenceInEveryTypeAndLayout) {
  Cases random(worker(), 1);
  for (const Case& op : cases()) {
    for (const DType type : all_types) {
      if (!takes(op, type)) continue;
      for (int round = 0; round < 12; ++round) ASSERT_TRUE(check_once(random, op, type)) << op.name;
    }
  }
}

TEST_P(Elementwise, EveryOpRejectsTheTypesThatItLacks) {
  for (const Case& op : cases()) {
    for (const DType type : all_types) {
      if (takes(op, type)) continue;
      EXPECT_REJECTED(op.op(std::vector(op.arity, worker().zeros({2}, type)), {}), "cast")
          << op.name;
    }
  }
}

TEST_P(Elementwise, GradientsMatchFiniteDifferences) {
  Cases random(worker(), 2);
  const Array x = random.values({3, 5}, DType::f64);
  const Array error = random.values({3, 5}, DType::f64);
  const Tensor input = upload(worker(), x, DType::f64);
  const Tensor upstream = upload(worker(), error, DType::f64);
  const auto through = [&](Tensor (*activation)(const Tensor&, const Into&)) {
    return [&, activation](const Array& at) {
      return dot(error, download(activation(upload(worker(), at, DType::f64), {})));
    };
  };
  EXPECT_TRUE(is_gradient(download(relu_grad(upstream, relu(input))), through(relu), x));
  EXPECT_TRUE(is_gradient(download(sigmoid_grad(upstream, sigmoid(input))), through(sigmoid), x));
  EXPECT_TRUE(is_gradient(download(tanh_grad(upstream, tanh(input))), through(tanh), x));
  EXPECT_TRUE(is_gradient(download(gelu_grad(upstream, input)), through(gelu), x));
  EXPECT_TRUE(is_gradient(download(silu_grad(upstream, input)), through(silu), x));
  EXPECT_TRUE(is_gradient(download(exact_gelu_grad(upstream, input)), through(exact_gelu), x));
  EXPECT_TRUE(is_gradient(download(erf_grad(upstream, input)), through(erf), x));
  EXPECT_TRUE(is_gradient(download(sin_grad(upstream, input)), through(sin), x));
  EXPECT_TRUE(is_gradient(download(cos_grad(upstream, input)), through(cos), x));
  const Array positive = random.values({3, 5}, DType::f64, 0.5, 4);
  EXPECT_TRUE(
      is_gradient(download(rsqrt_grad(upstream, rsqrt(upload(worker(), positive, DType::f64)))),
                  through(rsqrt), positive));
}

TEST_P(Elementwise, AnOutputThatOverlapsAnInputSeesItsOldValues) {
  const std::int64_t n = 3000;
  const Array ramp = tabulate({n}, [](const Sizes& at) { return at[0]; });
  const Tensor x = upload(worker(), ramp, DType::f32);
  add_(slice(x, 0, 1, n), slice(x, 0, 0, n - 1));
  EXPECT_TRUE(matches(x, tabulate({n}, [](const Sizes& at) {
                        return std::max<std::int64_t>((2 * at[0]) - 1, 0);
                      })));

  const Tensor square = worker().upload(std::vector<float>{1, 2, 3, 4}, {2, 2});
  EXPECT_THAT(floats(sub_(square, transpose(square))), ElementsAre(0, -1, 1, 0));
  EXPECT_THAT(floats(add_(square, select(square, 0, 0))), ElementsAre(0, -2, 1, -1));
  EXPECT_THAT(floats(div_(mul_(square, square), 2)), ElementsAre(0, 2, 0.5, 0.5));
}

TEST_P(Elementwise, LargeIntegersStayExactAndWrap) {
  const std::int64_t large = (std::int64_t{1} << 62) + 1;
  const Tensor x = worker().full({1}, large, DType::i64);
  EXPECT_EQ(add(x, large - 3).item<std::int64_t>().get(), std::numeric_limits<std::int64_t>::max());
  EXPECT_EQ(mul(x, 4).item<std::int64_t>().get(), 4);
  EXPECT_FALSE(equal(x, large - 1).item<bool>().get());
}

TEST_P(Elementwise, BadArgumentsSayWhatToChange) {
  const Tensor x = worker().zeros({2, 3});
  const Tensor bytes = worker().zeros({2}, DType::u8);
  EXPECT_REJECTED(add(x, worker().zeros({2})), "add", "do not broadcast", "f32[2, 3] on worker 0");
  EXPECT_REJECTED(add(x, worker().zeros({3}, DType::f16)), "f32 and f16 differ", "cast");
  EXPECT_REJECTED(add(x, worker(1).zeros({3})), "workers 0 and 1", "Tensor::to");
  EXPECT_REJECTED(add_(select(x, 0, 0), x), "add_", "must have shape [2, 3], not [3]");
  EXPECT_REJECTED(relu(x, into(worker().zeros({2, 3}, DType::f64))), "must have type f32");
  EXPECT_REJECTED(add_(broadcast_to(x, {2, 2, 3}), 1), "broadcast view");
  EXPECT_REJECTED(mul(bytes, 0.5), "u8 cannot hold the scalar 0.5");
  EXPECT_REJECTED(add(bytes, 256), "u8 cannot hold the scalar 256");
  EXPECT_REJECTED(mul(x, 1e300), "too large for f32");
  EXPECT_REJECTED(add(1, 2), "must be a tensor");
  EXPECT_REJECTED(worker().full({1}, 1e6, DType::f16), "too large for f16");
}

TEST_P(Elementwise, OperatorsAreTheOpsOfTheSameMeaning) {
  const Tensor x = vector_on(worker(), {1, 2, 4});
  EXPECT_THAT(floats((-x + 10) * x / 2 - 1), ElementsAre(3.5, 7, 11));
  x += 2;
  x *= x;
  x -= 1;
  x /= 0.5;
  EXPECT_THAT(floats(x), ElementsAre(16, 30, 70));
  const auto bits = [](const Tensor& mask) { return mask.download<std::uint8_t>().get(); };
  EXPECT_THAT(bits(x < 30), ElementsAre(1, 0, 0));
  EXPECT_THAT(bits(x <= 30), ElementsAre(1, 1, 0));
  EXPECT_THAT(bits(x > 30), ElementsAre(0, 0, 1));
  EXPECT_THAT(bits(30 >= x), ElementsAre(1, 1, 0));
  EXPECT_THAT(bits(x == 30), ElementsAre(0, 1, 0));
  EXPECT_THAT(floats(where(x != 30, 0.5, -1)), ElementsAre(0.5, -1, 0.5));
  EXPECT_REJECTED(where(x, x, x), "condition must be bool");
}

TEST_P(Elementwise, ArangeCountsExactly) {
  const std::int64_t large = std::int64_t{1} << 62;
  EXPECT_THAT(worker().arange(large, large + 3).download<std::int64_t>().get(),
              ElementsAre(large, large + 1, large + 2));
  EXPECT_THAT(floats(worker().arange(1, 0, -0.375, DType::f32)), ElementsAre(1, 0.625, 0.25));
  EXPECT_TRUE(matches(worker().arange(9, 0, -4, DType::u8), Array({3}, {9, 5, 1})));
  EXPECT_EQ(worker().arange(3, 3).count() + worker().arange(3, 1).count(), 0);
  Cases random(worker(), 3);
  for (const DType type : std::span(all_types).subspan(1)) {
    const auto run = [&](const Into& out) {
      return out.tensor().defined() ? arange_(out.tensor(), 2, 3)
                                    : worker().arange(2, 100, 3, type);
    };
    for (int i = 0; i < 4; ++i) {
      EXPECT_TRUE(
          random.check(run, tabulate({33}, [](const Sizes& at) { return 2 + (3 * at[0]); }), type));
    }
  }
  EXPECT_REJECTED(worker().arange(0, 5, 0), "step is 0");
  EXPECT_REJECTED(worker().arange(0, 5, 0.5), "floating type");
  EXPECT_REJECTED(worker().arange(0, 300, 1, DType::u8), "u8 cannot hold");
  EXPECT_REJECTED(worker().arange(0, INFINITY, 1, DType::f32), "not finite");
  EXPECT_REJECTED(arange_(worker().empty({3}, DType::i64), 0, large), "overflows");
}

}  // namespace
}  // namespace troupe::test
