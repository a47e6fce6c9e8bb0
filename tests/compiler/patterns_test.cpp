// Each entry of the table of patterns, and random orders of the ops that they merge.
#include <numbers>

#include "compiler/checks.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Patterns);

// x and y are [24, 32], w [32, 32] and v [32].
struct PatternInputs {
  Tensor x, y, w, v;
};
struct PatternCase {
  const char* name;
  Tensors (*function)(const PatternInputs&);
};

Tensor spelled_rms_norm(const Tensor& x) { return x * rsqrt(mean(pow(x, 2), keep(-1)) + 1e-5); }

// clang-format off
#define TROUPE_CASE(name, ...) PatternCase{name, [](const PatternInputs& in) { const auto& [x, y, w, v] = in; return Tensors{__VA_ARGS__}; }}
const std::array pattern_cases{
    TROUPE_CASE("accumulation", add_(y, matmul(x, w))),
    TROUPE_CASE("scaled accumulation", axpby(0.5, y, 2, matmul(x, w), into(y))),
    TROUPE_CASE("bias", v + matmul(x, w)),
    TROUPE_CASE("residual", linear(x, w, v) + y),
    TROUPE_CASE("residual and relu", relu(linear(x, w, v) + y)),
    TROUPE_CASE("relu", relu(matmul(x, w) + v)),
    TROUPE_CASE("gelu", gelu(matmul(x, w))),
    PatternCase{"gelu and its input", [](const PatternInputs& in) { const Tensor z = linear(in.x, in.w, in.v); return Tensors{gelu(z), z}; }},
    TROUPE_CASE("gelu's gradient", gelu_grad(matmul(x, w), y)),
    TROUPE_CASE("sum after a norm's gradient", y + layer_norm_grad(x, y, v, 1e-5).x),
    PatternCase{"scaled loss", [](const PatternInputs& in) { return Tensors{cross_entropy(in.x, in.v.worker().arange(0, 24)).gradient * 0.25}; }},
    TROUPE_CASE("rms norm", v * spelled_rms_norm(x)),
    PatternCase{"layer norm", [](const PatternInputs& in) { const Tensor d = in.x - mean(in.x, keep(-1)); return Tensors{(d / sqrt(mean(d * d, keep(-1)) + 1e-5) * in.v) + in.v}; }},
    PatternCase{"softmax", [](const PatternInputs& in) { const Tensor e = exp(in.x - max(in.x, keep(-1))); return Tensors{e / sum(e, keep(-1))}; }},
    TROUPE_CASE("spelled gelu", 0.5 * x * (1 + tanh(0.7978845608028654 * (x + (0.044715 * pow(x, 3)))))),
    TROUPE_CASE("gelu with no power", 0.5 * x * (1 + tanh(0.7978845608 * (x + (0.044715 * x * x * x))))),
    TROUPE_CASE("factored gelu", 0.5 * x * (1 + tanh(x * 0.7978845608 * (1 + (0.044715 * x * x))))),
    TROUPE_CASE("exact gelu", x * 0.5 * (1 + erf(x / std::numbers::sqrt2))),
};
#undef TROUPE_CASE
// clang-format on

TEST_P(Patterns, EachMakesOneNodeThatIsAsExact) {
  start({.workers = 1, .skipped_passes = {"regions", "fuse"}});
  for (const auto& [name, own] : pattern_cases) {
    const Tensors inputs = draw_inputs(worker(), {{24, 32}, {24, 32}, {32, 32}, {32}}, DType::f16);
    const Function function = [own](const Tensors& in) {
      return own({in[0], clone(in[1]), in[2], in[3]});
    };
    const Recorded recorded = run_recorded(function, inputs);
    const std::int64_t others =
        count_lines(recorded.dump, ": clone(") + count_lines(recorded.dump, ": arange(");
    EXPECT_EQ(count_nodes(recorded.dump) - others, 1) << name << '\n' << recorded.dump;
    EXPECT_TRUE(is_as_exact(recorded.results, function, inputs)) << name;
  }
}

TEST_P(Patterns, ASpelledOutOpAndItsGradientAreOneNodeEach) {
  start({.workers = 1, .skipped_passes = {"regions", "fuse"}});
  using Form = Tensor (*)(const Tensor&);
  const auto both_passes = [](Form form) -> Function {
    return [form](const Tensors& in) {
      const auto loss = [&](const Tensors& own) { return sum(matmul(form(own[0]), in[1])); };
      return value_and_grad(loss, {in[0]}).gradients;
    };
  };
  const std::vector<std::pair<Form, Form>> forms{
      {[](const Tensor& x) { return softmax(x); },
       [](const Tensor& x) {
         const Tensor e = exp(x - max(x, keep(-1)));
         return e / sum(e, keep(-1));
       }},
      {[](const Tensor& x) { return exact_gelu(x); },
       [](const Tensor& x) { return x * 0.5 * (1 + erf(x / std::numbers::sqrt2)); }},
      {[](const Tensor& x) { return exact_gelu(x); },
       [](const Tensor& x) { return x * (0.5 * (1 + erf(x * std::sqrt(0.5)))); }}};
  const Tensors inputs = draw_inputs(worker(), {{24, 32}, {32, 32}}, DType::f16);
  for (const auto& [own, spelled] : forms) {
    const Recorded recorded = run_recorded(both_passes(spelled), inputs);
    EXPECT_EQ(count_nodes(recorded.dump), count_nodes(run_recorded(both_passes(own), inputs).dump))
        << recorded.dump;
    EXPECT_TRUE(is_as_exact(recorded.results, both_passes(spelled), inputs));
  }
}

TEST_P(Patterns, ASumOfTwoProductsJoinsTheOneThatNothingElseReads) {
  const Function function = [](const Tensors& in) {
    const Tensor kept = matmul(in[0], in[1]);
    return Tensors{kept + matmul(kept, in[1]), kept};
  };
  const Tensors inputs = draw_inputs(worker(), {{24, 32}, {32, 32}}, DType::bf16);
  const Recorded recorded = run_recorded(function, inputs);
  EXPECT_EQ(count_nodes(recorded.dump), 2) << recorded.dump;
  EXPECT_TRUE(is_as_exact(recorded.results, function, inputs));
}

TEST_P(Patterns, LeaveAloneWhatOnlyLooksAlike) {
  const std::vector<Function> functions{
      [](const Tensors& in) { return Tensors{in[0] * rsqrt(mean(in[0] * in[1], keep(-1)) + 9)}; },
      [](const Tensors& in) { return Tensors{in[0] * rsqrt(mean(in[0] * in[0], -1) + 1)}; },
      [](const Tensors& in) { return Tensors{in[0] * rsqrt(mean(in[0] * in[0], keep(0)) + 1)}; },
      [](const Tensors& in) { return Tensors{rms_norm(in[0], {}) * slice(in[1], 1, 0, 1)}; },
      [](const Tensors& in) {
        return Tensors{(rms_norm(in[0], {}) + select(in[1], 0, 0)) * select(in[1], 0, 1)};
      },
      [](const Tensors& in) { return Tensors{matmul(in[0], in[1]) + slice(in[1], 1, 0, 1)}; },
      [](const Tensors& in) {
        const Tensor x = clone(in[0]), scale = rsqrt(mean(x * x, keep(-1)) + 1);
        return Tensors{add_(x, 1) * scale};
      },
      [](const Tensors& in) {
        const Tensor e = exp(in[0] - max(in[0], keep(-1)));
        return Tensors{e / sum(e, keep(-1)), e};
      },
  };
  const Tensors inputs = draw_inputs(worker(), {{32, 32}, {32, 32}}, DType::f32);
  for (const Function& function : functions)
    EXPECT_TRUE(is_as_exact(run_recorded(function, inputs).results, function, inputs))
        << &function - functions.data();
}

/// An op mostly reads a recent result, so it may be merged. Others read or write that in between.
Tensors mergeable_ops(unsigned seed, const Tensors& inputs, const Tensor& labels) {
  std::mt19937 random(seed);
  Tensors values{clone(inputs[0]), clone(inputs[1])}, results;
  const Tensor &weight = inputs[2], row = select(inputs[0], 0, 0);
  const auto recent = [&] { return values[values.size() - 1 - (random() % 3 == 0 ? 1 : 0)]; };
  for (int i = 0; i < 12; ++i) {
    const Tensor a = recent(), b = values[random() % values.size()];
    const unsigned choice = random() % 14;
    if (choice <= 1) values.push_back(matmul(a, weight));
    if (choice == 2) values.push_back(linear(a, weight, row));
    if (choice == 3) values.push_back(a + b);
    if (choice == 4) values.push_back(b + a);
    if (choice == 5) values.push_back(gelu(a));
    if (choice == 6) values.push_back(gelu_grad(a, b));
    if (choice == 7) values.push_back(rms_norm_grad(a, b, row, 1).x);
    if (choice == 8) values.push_back(layer_norm_grad(a, b, {}, 1).x);
    if (choice == 9) values.push_back(cross_entropy(a, labels).gradient);
    if (choice == 10) values.push_back(a * 0.5);
    if (choice == 11) add_(b, a);
    if (choice == 12) results.push_back(a);
    if (choice == 13) results.insert(results.end(), {matmul(transpose(a), b), sum(recent(), 0)});
  }
  results.push_back(values.back());
  return results;
}

TEST_P(Patterns, ChangeResultsOnlyByRounding) {
  for (int seed = 0; seed < setting("TROUPE_TEST_SEEDS", 200); ++seed) {
    const std::int64_t rows = 24, columns = std::array{32, 7, 264}[seed % 3];
    Generator generator{.seed = static_cast<unsigned>(seed)};
    const auto draw = [&](const Shape& shape, double stddev) {
      return worker().random(shape, Normal{0, stddev}, DType::f16, &generator);
    };
    const Tensors inputs{draw({rows, columns}, 1), draw({rows, columns}, 1),
                         draw({columns, columns}, 1 / std::sqrt(columns))};
    const Tensor labels = argmax(inputs[1], 1);
    const Tensors wanted = mergeable_ops(seed, inputs, labels);
    Tensors got;
    record([&] { got = mergeable_ops(seed, inputs, labels); }).run();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const Tensor exact = cast(wanted[i], DType::f32);
      const Tensor error = norm(cast(got[i], DType::f32) - exact) / (norm(exact) + 0.01);
      ASSERT_LT(error.item<float>().get(), 0.02) << "seed " << seed << ", result " << i;
    }
  }
}

TEST_P(Patterns, ALossWritesItsGradientOverLogitsThatNothingElseNeeds) {
  const Tensor x = worker().random({64, 1}, Normal{}),
               weight = worker().random({1000, 1}, Normal{});
  const Tensor labels = worker().arange(0, 64);
  const auto loss = [&](const Tensors& w) {
    return mean(cross_entropy(linear(x, w[0]), labels).loss);
  };
  const Arena arena;
  Tensor gradient;
  record([&] { gradient = value_and_grad(loss, {weight}).gradients[0]; }, {.arena = arena}).run();
  EXPECT_TRUE(
      matches(gradient, download(value_and_grad(loss, {weight}).gradients[0]), {1e-4, 1e-7}));
  EXPECT_LT(arena.bytes(), 1.1 * 64 * 1000 * sizeof(float));
}

}  // namespace
}  // namespace troupe::test
