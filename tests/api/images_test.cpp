// Convolution against plain doubles, and what it and the ops around it do beside PyTorch's results.
// tests/python/test_ops_beside_torch.py compares those.
#include <cmath>

#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Images);

struct PlainConvolution {
  Sizes stride, padding, dilation;
  std::int64_t groups;

  /// Calls `visit` with the places in the image, the weight and the result of each product.
  template <class Visit>
  void for_each_product(const Sizes& x, const Sizes& w, const Sizes& y, const Visit& visit) const {
    std::int64_t in_result = -1;
    for_each_position(y, [&](const Sizes& at) {
      ++in_result;
      const std::int64_t taps = w[2] * w[3], first = at[1] / (w[0] / groups) * w[1];
      for (std::int64_t i = 0; i < w[1] * taps; ++i) {
        const std::int64_t row = (at[2] * stride[0]) - padding[0] + (i % taps / w[3] * dilation[0]),
                           column = (at[3] * stride[1]) - padding[1] + (i % w[3] * dilation[1]);
        if (row < 0 || row >= x[2] || column < 0 || column >= x[3]) continue;
        visit((((((at[0] * x[1]) + first + (i / taps)) * x[2]) + row) * x[3]) + column,
              (at[1] * w[1] * taps) + i, in_result);
      }
    });
  }
};

TEST_P(Images, AConvolutionAndItsGradientsAreThoseOfPlainLoops) {
  for (int seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    Cases random(worker(), seed);
    const DType type = floating_types.at(seed % 4);
    const auto pair = [&](int low, int high) {
      return Sizes{random.between(low, high), random.between(low, high)};
    };
    const PlainConvolution plain{pair(1, 3), pair(0, 2), pair(1, 2),
                                 random.pick(Sizes{1, 1, 2, 4})};
    const std::int64_t inputs = random.pick(Sizes{1, 3, 8}), outputs = random.pick(Sizes{1, 5, 8});
    const Array x = random.values(
        {random.between(1, 3), inputs * plain.groups, random.between(5, 12), random.between(5, 12)},
        type, -1, 1);
    const Array w = random.values(
        {outputs * plain.groups, inputs, random.between(1, 3), random.between(1, 3)}, type, -1, 1);
    const auto convolve = [&](const Tensors& in) {
      const auto both = [](const Sizes& sizes) { return Size2d(sizes[0], sizes[1]); };
      return conv2d(in[0], in[1], {}, both(plain.stride), both(plain.padding), both(plain.dilation),
                    plain.groups);
    };
    const Tensors given{random.place(x, type), random.place(w, type)};
    const Tensor y = convolve(given);
    const Array dy = random.values({y.shape().begin(), y.shape().end()}, type, -1, 1);
    Array wanted(dy.sizes), of_x(x.sizes), of_w(w.sizes);
    plain.for_each_product(x.sizes, w.sizes, dy.sizes, [&](auto in_x, auto in_w, auto in_y) {
      wanted.values[in_y] += x.values[in_x] * w.values[in_w];
      of_x.values[in_x] += dy.values[in_y] * w.values[in_w];
      of_w.values[in_w] += dy.values[in_y] * x.values[in_x];
    });
    const Tensor weights = upload(worker(), dy, type);
    const Tensors gradients =
        value_and_grad([&](const Tensors& in) { return convolve(in) * weights; }, given).gradients;
    const Tolerance tolerance{2 * epsilon(type), type == DType::f64 ? 1e-12 : 5e-5};
    EXPECT_TRUE(matches(y, wanted, tolerance));
    EXPECT_TRUE(matches(gradients[0], of_x, tolerance));
    EXPECT_TRUE(matches(gradients[1], of_w, tolerance));
    EXPECT_TRUE(matches(convolve({clone(given[0]), clone(given[1])}), download(y)));
  }
}

TEST_P(Images, AConvolutionOfManyWindowsAddsUpAllOfThem) {
  const Tensor x = worker().full({3, 40, 50, 50}, 1), w = worker().full({4, 40, 3, 3}, 1);
  const ValueAndGrad all =
      value_and_grad([](const Tensors& in) { return conv2d(in[0], in[1]); }, {x, w});
  EXPECT_EQ(all.value.item<float>().get(), 3 * 4 * 48 * 48 * 360);
  EXPECT_THAT(floats(all.gradients[1]), testing::Each(3 * 48 * 48));
  EXPECT_THAT(floats(slice(slice(all.gradients[0], 2, 2, 48), 3, 2, 48)), testing::Each(36));
}

TEST_P(Images, ChannelsStayLastFromOpToOpAndOnlyTheStridesShowIt) {
  const Tensor x = worker().random({2, 3, 8, 8}, Normal{}), gain = worker().full({4}, 2);
  const auto later_ops = [&](Tensor y) {
    y = relu(batch_norm(y, {}, {}, gain, gain, /*training=*/true));
    add_(y, worker().full({8}, 1));
    y = concatenate({max_pool2d(y, 2), cast(avg_pool2d(group_norm(y, 2), 2), DType::f32)}, 1);
    return 1 - interpolate(y, {.scale_factor = {2}});
  };
  const Tensor y = conv2d(x, worker().random({4, 3, 3, 3}, Normal{}), gain, 1, 1);
  const Tensor last = later_ops(y), plain = later_ops(contiguous(y));
  EXPECT_EQ(last.stride(1), 1);
  EXPECT_TRUE(plain.is_contiguous());
  EXPECT_TRUE(matches(reshape(last, {2, -1}), download(reshape(plain, {2, -1})), {1e-5, 1e-5}));
  EXPECT_REJECTED(fill_(reshape(last, {2, -1}), 0), "a copy that a reshape had to make");
  EXPECT_TRUE(relu(permute(x, {0, 3, 1, 2})).is_contiguous());
  EXPECT_REJECTED(y + worker().zeros({5, 1, 1}), "[2, 4, 8, 8]", "[5, 1, 1]");
}

TEST_P(Images, AMaxPoolGivesTheGradientToTheFirstOfEqualsAndPassesOnNaN) {
  const Tensor x = reshape(vector_on(worker(), {1.F, 1.F, -INFINITY, -INFINITY, NAN, 5.F}), {1, 6});
  const ValueAndGrad all =
      value_and_grad([](const Tensors& in) { return max_pool1d(in[0], 2); }, {x});
  EXPECT_THAT(floats(all.gradients[0]), ElementsAre(1, 0, 1, 0, 1, 0));
  EXPECT_THAT(floats(max_pool1d(x, 2)), ElementsAre(1, -INFINITY, testing::IsNan()));
}

TEST_P(Images, BatchNormKeepsASmallSpreadAroundALargeMean) {
  const Tensor x = reshape(vector_on(worker(), {4095.F, 4097.F, 4095.F, 4097.F}), {4, 1});
  const Tensor mean = worker().zeros({1}), variance = worker().zeros({1});
  EXPECT_THAT(floats(batch_norm(x, mean, variance, {}, {}, true, 0.75, 0)),
              ElementsAre(-1, 1, -1, 1));
  EXPECT_THAT(floats(mean), ElementsAre(3072));
  EXPECT_THAT(floats(variance), ElementsAre(testing::FloatEq(1)));
}

TEST_P(Images, RecomputingABatchNormMovesItsRunningStatisticsOnce) {
  const Tensor x = worker().random({4, 3, 5}, Normal{2, 1});
  const auto after_a_pass = [&](bool recomputes) {
    const Tensor mean = worker().zeros({3}), variance = worker().zeros({3});
    const auto pass = [&](const Tensors& in) {
      const auto layer = [&] { return sin(batch_norm(exp(in[0]), mean, variance, {}, {}, true)); };
      return recomputes ? recompute(layer) : layer();
    };
    const Tensor gradient = value_and_grad(pass, {x}).gradients[0];
    return floats(concatenate({reshape(gradient, {-1}), mean, variance}));
  };
  EXPECT_EQ(after_a_pass(true), after_a_pass(false));
}

TEST_P(Images, AnEmptyBatchHasNoGradientAndLeavesTheStatistics) {
  const Tensor mean = worker().full({2}, 7);
  const auto pass = [&](const Tensors& in) {
    return max_pool2d(batch_norm(conv2d(in[0], in[1]), mean, clone(mean), {}, {}, true), 2);
  };
  const Tensors inputs{worker().zeros({0, 3, 6, 6}), worker().full({2, 3, 3, 3}, 1)};
  EXPECT_EQ(pass(inputs).shape(), (Shape{0, 2, 2, 2}));
  EXPECT_THAT(floats(value_and_grad(pass, inputs).gradients[1]), testing::Each(0));
  EXPECT_THAT(floats(mean), testing::Each(7));
}

TEST_P(Images, WhatDoesNotFitIsNamed) {
  const Tensor x = worker().zeros({2, 3, 8, 8}), w = worker().zeros({4, 3, 3, 3}),
               three = worker().zeros({3});
  EXPECT_REJECTED(conv2d(permute(x, {0, 2, 3, 1}), w), "for 3 input channels", "has 8");
  EXPECT_REJECTED(conv2d(x, w, three), "the bias");
  EXPECT_REJECTED(conv2d(x, cast(w, DType::bf16)), "bf16");
  EXPECT_REJECTED(conv2d(cast(x, DType::u8), w), "conv2d");
  EXPECT_REJECTED(conv2d(x, w, {}, 0), "the stride is 0");
  EXPECT_REJECTED(conv2d(x, w, {}, 1, -1), "the padding is -1");
  EXPECT_REJECTED(conv2d(x, w, {}, 2, ConvPadding::same()), "stride of 1");
  EXPECT_REJECTED(conv2d(x, w, {}, 1, 0, 4), "spans 9");
  EXPECT_REJECTED(conv2d(x, w, {}, 1, 0, 1, 3), "3 groups");
  EXPECT_REJECTED(conv1d(x, w), "[batch, channels, length]");
  EXPECT_REJECTED(conv_transpose2d(x, transpose(w, 0, 1), {}, 2, 0, 2), "output_padding is 2");
  EXPECT_REJECTED(max_pool2d(x, 2, {}, 2), "at most half");
  EXPECT_REJECTED(avg_pool2d(x, 9), "spans 9");
  EXPECT_REJECTED(adaptive_avg_pool2d(x, 0), "the result's size is 0");
  EXPECT_REJECTED(interpolate(x, {}), "either a size or");
  EXPECT_REJECTED(interpolate(x, {.size = {2, 3, 4, 4}}), "only 2 axes");
  EXPECT_REJECTED(interpolate(x, {.scale_factor = {NAN}}), "scale factor");
  EXPECT_REJECTED(interpolate(x, {.size = {4}, .align_corners = true}), "align_corners");
  EXPECT_REJECTED(batch_norm(x, {}, {}), "running_mean");
  EXPECT_REJECTED(batch_norm(x, three, worker().zeros({8})), "axis 1");
  EXPECT_REJECTED(batch_norm(worker().zeros({1, 3}), {}, {}, {}, {}, true), "more than one value");
  EXPECT_REJECTED(batch_norm(x, three, three, {}, {}, true), "overlap");
  EXPECT_REJECTED(group_norm(x, 2), "3 channels");
}

TEST_P(Images, AServerKeepsImagesApartAndRefusesWhatMixesThem) {
  const Tensor w = worker().random({4, 3, 3, 3}, Normal{});
  const auto serve = [&](const std::function<Tensor(const Tensor&)>& layer) {
    return Server({worker()}, {{.row = {3, 6, 6}}}, {w},
                  [layer](const Tensors& weights, const Tensors& in) {
                    return Tensors{layer(conv2d(in[0], weights[0]))};
                  },
                  {.max_batch = 4});
  };
  const Tensor x = worker().random({2, 3, 6, 6}, Normal{});
  const auto apart = [](const Tensor& y) { return max_pool2d(group_norm(y, 2), 2); };
  EXPECT_THAT(serve(apart).submit({x.download().get()}).get()[0].to_vector<float>(),
              testing::Pointwise(testing::FloatNear(1e-4), floats(apart(conv2d(x, w)))));
  EXPECT_REJECTED(serve([](const Tensor& y) { return batch_norm(y, {}, {}, {}, {}, true); }),
                  "depends on");
  EXPECT_REJECTED(serve([](const Tensor& y) {
                    return transpose(avg_pool2d(transpose(y, 0, 2), 3, 1, 1), 0, 2);
                  }),
                  "depends on", "avg_pool2d");
}

}  // namespace
}  // namespace troupe::test
