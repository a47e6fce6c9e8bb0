// Softmax, the loss and the update against plain doubles.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

Array plain_log_softmax(Array x) {
  for (std::int64_t first = 0; first < x.count(); first += x.columns()) {
    const std::span row = std::span(x.values).subspan(first, x.columns());
    const double peak = *std::ranges::max_element(row);
    long double sum = 0;
    for (const double value : row) sum += std::exp(value - peak);
    for (double& value : row) value = value - peak - std::log(static_cast<double>(sum));
  }
  return x;
}

Array exponentials(Array x) {
  for (double& value : x.values) value = std::exp(value);
  return x;
}

void check_softmaxes(Cases& random, const Array& x, const Tensor& tensor) {
  const DType type = tensor.dtype();
  const Array logs = plain_log_softmax(x);
  Tolerance tolerance = tolerance_of(type);
  if (type == DType::f64) tolerance.relative += std::sqrt(x.columns()) * epsilon(type);
  ASSERT_TRUE(random.check([&](auto& out) { return softmax(tensor, out); }, exponentials(logs),
                           type, tolerance));
  ASSERT_TRUE(random.check([&](auto& out) { return log_softmax(tensor, out); }, logs, type,
                           tolerance_of(type, 8)));
}

TROUPE_BACKEND_SUITE(Softmax);

TEST_P(Softmax, MatchesTheReferenceInEveryTypeAndLayout) {
  Cases random(worker(), 1);
  for (int round = 0; round < 240 && !HasFailure(); ++round) {
    const DType type = floating_types[round % 4];
    const Array x = random.awkward_values(random.sizes(1, 4), type);
    check_softmaxes(random, x, random.place(x, type));
  }
}

TEST_P(Softmax, MatchesTheReferenceOnLongAndNarrowRows) {
  Cases random(worker(), 2);
  for (const Sizes& sizes : std::vector<Sizes>{{3, 40'000},
                                               {3, 20'001},
                                               {5, 8192},
                                               {9, 4099},
                                               {70'001, 3},
                                               {300, 5},
                                               {300, 10},
                                               {300, 13},
                                               {300, 21},
                                               {300, 32}}) {
    for (const DType type : floating_types) {
      Array x = random.awkward_values(sizes, type);
      // A masked stretch, long enough to fill whole parts of a row.
      std::fill_n(x.values.begin(), sizes[1] * 2 / 3, -INFINITY);
      check_softmaxes(random, x, upload(worker(), x, type));
    }
  }
}

TEST_P(Softmax, IsStableForLargeValues) {
  EXPECT_THAT(floats(softmax(vector_on(worker(), {1e30F, 1e30F, -1e30F}))),
              ElementsAre(0.5, 0.5, 0));
  EXPECT_THAT(floats(log_softmax(vector_on(worker(), {-1000, -2000}))), ElementsAre(0, -1000));
  EXPECT_REJECTED(softmax(worker().zeros({})), "softmax", "scalar");
}

// The sum over each row, at every place in that row.
Array row_sums(const Sizes& sizes, const std::function<double(const Sizes&)>& term) {
  Array sums = tabulate(sizes, term);
  for (std::int64_t first = 0; first < sums.count(); first += sums.columns()) {
    const std::span row = std::span(sums.values).subspan(first, sums.columns());
    std::ranges::fill(row, static_cast<double>(std::accumulate(row.begin(), row.end(), 0.0L)));
  }
  return sums;
}

TEST_P(Softmax, GradientsMatchTheReference) {
  Cases random(worker(), 5);
  for (int round = 0; round < 120; ++round) {
    const DType type = floating_types[round % 4];
    const Sizes sizes = random.sizes(1, 3);
    const Array e = random.awkward_values(sizes, type);
    const Array y = random.values(sizes, type, 0.01, 1);
    const Array weighted = row_sums(sizes, [&](auto& at) { return e.at(at) * y.at(at); });
    const Array plain = row_sums(sizes, [&](auto& at) { return e.at(at); });
    const Tolerance tolerance = tolerance_of(type, 8 + static_cast<double>(e.columns()));
    ASSERT_TRUE(random.check(
        [&](auto& out) { return softmax_grad(random.place(e, type), random.place(y, type), out); },
        tabulate(sizes, [&](auto& at) { return y.at(at) * (e.at(at) - weighted.at(at)); }), type,
        tolerance));
    ASSERT_TRUE(random.check(
        [&](auto& out) {
          return log_softmax_grad(random.place(e, type), random.place(y, type), out);
        },
        tabulate(sizes, [&](auto& at) { return e.at(at) - (std::exp(y.at(at)) * plain.at(at)); }),
        type, tolerance));
  }
}

TEST_P(Softmax, GradientsMatchFiniteDifferences) {
  Cases random(worker(), 6);
  const Array x = random.values({3, 5}, DType::f64);
  const Array error = random.values({3, 5}, DType::f64);
  const Tensor input = upload(worker(), x, DType::f64);
  const Tensor upstream = upload(worker(), error, DType::f64);
  EXPECT_TRUE(is_gradient(
      download(softmax_grad(upstream, softmax(input))),
      [&](const Array& at) { return dot(error, exponentials(plain_log_softmax(at))); }, x));
  EXPECT_TRUE(is_gradient(
      download(log_softmax_grad(upstream, log_softmax(input))),
      [&](const Array& at) { return dot(error, plain_log_softmax(at)); }, x));
}

TROUPE_BACKEND_SUITE(Layers);

Array plain_layer_norm(const Array& x, const Array& gain, const Array& bias, double epsilon) {
  const auto n = static_cast<double>(x.columns());
  const Array mean = row_sums(x.sizes, [&](auto& at) { return x.at(at) / n; });
  const Array variance =
      row_sums(x.sizes, [&](auto& at) { return std::pow(x.at(at) - mean.at(at), 2) / n; });
  return tabulate(x.sizes, [&](auto& at) {
    return ((x.at(at) - mean.at(at)) / std::sqrt(variance.at(at) + epsilon) * gain.at(at)) +
           bias.at(at);
  });
}

TEST_P(Layers, LayerNormMatchesTheReference) {
  Cases random(worker(), 7);
  for (int round = 0; round < 160; ++round) {
    const DType type = floating_types[round % 4];
    const Array x = random.awkward_values(random.sizes(1, 3), type);
    const bool affine = !random.one_in(4);
    const Array gain = affine ? random.values({x.columns()}, type) : Array({x.columns()}, 1);
    const Array bias = affine ? random.values({x.columns()}, type) : Array({x.columns()});
    const auto run = [&](const Into& out) {
      return layer_norm(random.place(x, type), affine ? random.place(gain, type) : Tensor(),
                        affine ? random.place(bias, type) : Tensor(), 0.25, out);
    };
    ASSERT_TRUE(
        random.check(run, plain_layer_norm(x, gain, bias, 0.25), type, tolerance_of(type, 16)));
  }
  const Tensor far = vector_on(worker(), {1e6 - 1, 1e6 + 1});
  EXPECT_THAT(floats(layer_norm(far, {}, {}, 0)), ElementsAre(-1, 1));
  EXPECT_REJECTED(layer_norm(far, worker().zeros({3})), "the gain must have shape [2]");
  EXPECT_REJECTED(layer_norm(far, {}, {}, -1), "epsilon is -1");
}

TEST_P(Layers, LayerNormGradientsMatchFiniteDifferencesInEveryTypeAndLayout) {
  Cases random(worker(), 8);
  for (int round = 0; round < 48; ++round) {
    const DType type = floating_types[round % 4];
    const Array x = random.values(random.sizes(1, 3, 70), type);
    const Array error = random.values(x.sizes, type, -1, 1);
    const Array gain = random.values({x.columns()}, type);
    const Array bias(gain.sizes);
    const auto loss = [&](const Array& a, const Array& b, const Array& c) {
      return dot(error, plain_layer_norm(a, b, c, 0.25));
    };
    const auto run = [&](DType as, const Into& a, const Into& b, const Into& c) {
      return layer_norm_grad(random.place(error, as), random.place(x, as), random.place(gain, as),
                             0.25, a, b, c);
    };
    const LayerNormGrad exact = run(DType::f64, {}, {}, {});
    ASSERT_TRUE(is_gradient(download(exact.x), [&](auto& at) { return loss(at, gain, bias); }, x));
    ASSERT_TRUE(
        is_gradient(download(exact.gain), [&](auto& at) { return loss(x, at, bias); }, gain));
    ASSERT_TRUE(
        is_gradient(download(exact.bias), [&](auto& at) { return loss(x, gain, at); }, bias));

    const Tolerance tolerance = tolerance_of(type, 16);
    ASSERT_TRUE(random.check([&](auto& out) { return run(type, out, {}, {}).x; }, download(exact.x),
                             type, tolerance));
    ASSERT_TRUE(random.check([&](auto& out) { return run(type, {}, out, {}).gain; },
                             download(exact.gain), type, tolerance));
    ASSERT_TRUE(random.check([&](auto& out) { return run(type, {}, {}, out).bias; },
                             download(exact.bias), type, tolerance));
  }
}

Array plain_rms_norm(const Array& x, const Array& gain, double epsilon) {
  const Array squares = row_sums(
      x.sizes, [&](auto& at) { return x.at(at) * x.at(at) / static_cast<double>(x.columns()); });
  return tabulate(x.sizes, [&](auto& at) {
    return x.at(at) / std::sqrt(squares.at(at) + epsilon) * gain.at(at);
  });
}

TEST_P(Layers, RmsNormMatchesTheReference) {
  Cases random(worker(), 11);
  for (int round = 0; round < 120; ++round) {
    const DType type = floating_types[round % 4];
    const Array x = random.awkward_values(random.sizes(1, 3), type);
    const bool scaled = !random.one_in(4);
    const Array gain = scaled ? random.values({x.columns()}, type) : Array({x.columns()}, 1);
    const auto run = [&](const Into& out) {
      return rms_norm(random.place(x, type), scaled ? random.place(gain, type) : Tensor(), 0.25,
                      out);
    };
    ASSERT_TRUE(random.check(run, plain_rms_norm(x, gain, 0.25), type, tolerance_of(type, 1)));
  }
  EXPECT_REJECTED(rms_norm(worker().zeros({2}), worker().zeros({3})), "rms_norm",
                  "the gain must have shape [2]");
}

TEST_P(Layers, RmsNormGradientsMatchFiniteDifferencesInEveryTypeAndLayout) {
  Cases random(worker(), 12);
  for (int round = 0; round < 48; ++round) {
    const DType type = floating_types[round % 4];
    const Array x = random.values(random.sizes(1, 3, 70), type);
    const Array error = random.values(x.sizes, type, -1, 1),
                gain = random.values({x.columns()}, type);
    const auto run = [&](DType as, const Into& a, const Into& b) {
      return rms_norm_grad(random.place(error, as), random.place(x, as), random.place(gain, as),
                           0.25, a, b);
    };
    const RmsNormGrad exact = run(DType::f64, {}, {});
    ASSERT_TRUE(is_gradient(
        download(exact.x), [&](auto& at) { return dot(error, plain_rms_norm(at, gain, 0.25)); },
        x));
    ASSERT_TRUE(is_gradient(
        download(exact.gain), [&](auto& at) { return dot(error, plain_rms_norm(x, at, 0.25)); },
        gain));
    const Tolerance tolerance = tolerance_of(type, 16);
    ASSERT_TRUE(random.check([&](auto& out) { return run(type, out, {}).x; }, download(exact.x),
                             type, tolerance));
    ASSERT_TRUE(random.check([&](auto& out) { return run(type, {}, out).gain; },
                             download(exact.gain), type, tolerance));
  }
}

TEST_P(Layers, TheNormsOfAHalfTypeCanGiveTheirParametersGradientsInF32) {
  const Tensor x =
      contiguous(broadcast_to(cast(vector_on(worker(), {-1, 1}), DType::bf16), {1001, 2}));
  const Tensor error = worker().full({1001, 2}, 1, DType::bf16), gain = worker().zeros({2}),
               bias = worker().zeros({2});
  record([&] { layer_norm_grad(error, x, {}, 0, {}, into(gain), into(bias)); }).run();
  EXPECT_THAT(floats(gain), ElementsAre(-1001, 1001));
  EXPECT_THAT(floats(bias), ElementsAre(1001, 1001));
  EXPECT_THAT(floats(rms_norm_grad(-error, x, {}, 0, {}, into(gain)).gain),
              ElementsAre(1001, -1001));
  EXPECT_REJECTED(rms_norm_grad(error, x, {}, 0, into(worker().zeros({1001, 2}))),
                  "must have type bf16");
}

TEST_P(Layers, DropoutScalesWhatItKeepsAndRepeatsWithItsGenerator) {
  Cases random(worker(), 9);
  for (int round = 0; round < 40; ++round) {
    const DType type = floating_types[round % 4];
    const Array x = random.awkward_values(random.sizes(0, 3), type);
    const auto run = [&](const Into& y, const Into& mask) {
      Generator generator{.seed = 3};
      return dropout(random.place(x, type), 0.2, &generator, y, mask);
    };
    const Tensor mask = run({}, {}).mask;
    const Array kept = download(mask);
    const Array expected =
        tabulate(x.sizes, [&](auto& at) { return kept.at(at) == 1 ? x.at(at) / 0.8 : 0; });
    ASSERT_TRUE(random.check([&](auto& out) { return run({}, out).mask; }, kept, DType::boolean));
    ASSERT_TRUE(random.check([&](auto& out) { return run(out, {}).y; }, expected, type,
                             tolerance_of(type)));
    ASSERT_TRUE(
        random.check([&](auto& out) { return dropout_grad(random.place(x, type), mask, 0.2, out); },
                     expected, type, tolerance_of(type)));
  }
  const Tensor ones = worker().full({100'000}, 1);
  EXPECT_NEAR(mean(cast(dropout(ones, 0.2).mask, DType::f32)).item<float>().get(), 0.8, 0.007);
  EXPECT_EQ(sum(dropout(ones, 0).y).item<float>().get(), 100'000);
  EXPECT_EQ(sum(dropout(ones, 1).y).item<float>().get(), 0);
  EXPECT_REJECTED(dropout(ones, 1.5), "use 0 to 1");
}

TEST_P(Layers, DropoutsGradientMatchesFiniteDifferences) {
  Cases random(worker(), 10);
  const Array x = random.values({20}, DType::f64);
  const Array error = random.values({20}, DType::f64);
  const auto run = [&](const Array& at) {
    Generator generator{.seed = 4};
    return dropout(upload(worker(), at, DType::f64), 0.4, &generator);
  };
  EXPECT_TRUE(is_gradient(
      download(dropout_grad(upload(worker(), error, DType::f64), run(x).mask, 0.4)),
      [&](const Array& at) { return dot(error, download(run(at).y)); }, x));
}

TROUPE_BACKEND_SUITE(Loss);

void check_cross_entropy(Cases& random, const Array& logits, DType type, const Array& labels,
                         DType label_type, std::int64_t ignored) {
  const DType wide = type == DType::f64 ? type : DType::f32;
  const Array logs = plain_log_softmax(logits);
  Array loss(labels.sizes);
  Array gradient = exponentials(logs);
  for (std::int64_t i = 0; i < logs.count(); ++i) {
    const auto label = static_cast<std::int64_t>(labels.values[i / logs.columns()]);
    const bool chosen = i % logs.columns() == label && label != ignored;
    if (chosen) loss.values[i / logs.columns()] = -logs.values[i];
    gradient.values[i] = label == ignored ? 0 : 0.25 * (gradient.values[i] - (chosen ? 1 : 0));
  }
  const auto run = [&](const Into& losses, const Into& errors) {
    return cross_entropy(random.place(logits, type), random.place(labels, label_type),
                         {.scale = 0.25, .ignore = ignored}, losses, errors);
  };
  ASSERT_TRUE(random.check([&](auto& out) { return run(out, {}).loss; }, loss, wide,
                           tolerance_of(wide, 4)));
  ASSERT_TRUE(random.check([&](auto& out) { return run({}, out).gradient; }, gradient, type,
                           tolerance_of(type, 1)));
}

TEST_P(Loss, CrossEntropyMatchesTheReferenceAndIgnoresItsLabel) {
  Cases random(worker(), 3);
  for (int round = 0; round < 160 && !HasFailure(); ++round) {
    const DType type = floating_types[round % 4];
    const DType label_type = random.pick(integer_types);
    const Sizes rows = random.sizes(0, 2, 60);
    Sizes sizes = rows;
    sizes.push_back(random.pick(Sizes{1, 3, 10, 100, 700}));
    const Array logits = random.values(sizes, type, -9, 9);
    const Array labels =
        random.values(rows, label_type, 0, std::min(99.0, static_cast<double>(sizes.back() - 1)));
    check_cross_entropy(random, logits, type, labels, label_type, round % 3);
  }
}

TEST_P(Loss, CrossEntropyFindsItsLabelInRowsOfAnyLengthAndValues) {
  Cases random(worker(), 5);
  for (const Sizes& sizes : std::vector<Sizes>{{2000, 7},
                                               {9, 8},
                                               {9, 128},
                                               {9, 3000},
                                               {5, 8191},
                                               {5, 8193},
                                               {3, 16'384},
                                               {2, 40'000}}) {
    for (const DType type : floating_types) {
      Array labels = random.values({sizes[0]}, DType::i32, 0, static_cast<double>(sizes[1] - 1));
      labels.values[0] = static_cast<double>(sizes[1] - 1);
      for (const Array& logits :
           {random.values(sizes, type, -9, 9), random.awkward_values(sizes, type)})
        check_cross_entropy(random, logits, type, labels, DType::i32, 0);
    }
  }
}

TEST_P(Loss, TheGradientMatchesFiniteDifferences) {
  const Array x = Cases(worker(), 4).values({3, 4}, DType::f64);
  const Tensor labels = vector_on<std::int64_t>(worker(), {2, -100, 0});
  const auto at = [&](const Array& logits) {
    return cross_entropy(upload(worker(), logits, DType::f64), labels, {.ignore = -100});
  };
  EXPECT_TRUE(is_gradient(
      download(at(x).gradient),
      [&](const Array& moved) { return sum(at(moved).loss).item<double>().get(); }, x));
}

TEST_P(Loss, ABadLabelFailsBothResults) {
  const Tensor logits = worker().zeros({2, 3});
  const auto [loss, gradient] = cross_entropy(logits, vector_on<std::int64_t>(worker(), {1, -1}));
  EXPECT_FAILS(bad_index, floats(loss), "cross_entropy", "index -1", "[0, 3)");
  EXPECT_FAILS(bad_index, floats(gradient), "cross_entropy");
  EXPECT_THAT(floats(logits), testing::Each(0));
  EXPECT_REJECTED(cross_entropy(logits, worker().zeros({2})), "integer type");
  EXPECT_REJECTED(cross_entropy(logits, worker().zeros({3}, DType::i32)), "must have shape [2]");
}

TEST_P(Loss, SgdFollowsItsMomentum) {
  const Tensor weights = vector_on(worker(), {1, 2});
  const Tensor velocity = worker().zeros({2});
  const Tensor gradient = vector_on(worker(), {4, -8});
  for (int step = 0; step < 2; ++step) sgd_(weights, velocity, gradient, 0.25, 0.5);
  EXPECT_REJECTED(sgd_(weights, velocity, gradient, NAN), "finite");
  EXPECT_REJECTED(sgd_(weights, weights, gradient, 1), "must not overlap");
  EXPECT_REJECTED(sgd_(weights, velocity, worker().zeros({1}), 1),
                  "the gradient must have shape [2]");
  EXPECT_THAT(floats(velocity), ElementsAre(6, -12));
  EXPECT_THAT(floats(weights), ElementsAre(-1.5, 7));
}

}  // namespace
}  // namespace troupe::test
