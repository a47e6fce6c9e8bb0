// The kernels that only long rows or many elements reach, against the host back end.
#include "support/array.hpp"

namespace troupe::test {
namespace {

/// Runs an op on the same values in both places.
class LargeOps : public BackendTest {
 protected:
  using Op = std::function<Tensors(const Tensors&)>;

  /// Each input starts `shift` elements past an aligned address. `sums` scales the absolute error.
  void check(const Op& op, DType type, const std::vector<Shape>& shapes, double sums = 0,
             std::int64_t shift = 0) {
    Tensors on_gpu, on_host;
    for (const Shape& shape : shapes) {
      const Tensor all = cast(
          worker().random({shift + shape.count()}, Uniform{-4, 4}) * (is_floating(type) ? 1 : 30),
          type);
      on_gpu.push_back(reshape(slice(all, 0, shift, all.count()), shape));
      on_host.push_back(host_.worker(0).upload(on_gpu.back().download().get()));
    }
    const Tensors got = op(on_gpu), wanted = op(on_host);
    for (std::size_t i = 0; i < got.size(); ++i) {
      const Tolerance tolerance = sums == 0 ? Tolerance{} : tolerance_of(got[i].dtype(), sums);
      const Tensor want = cast(worker().upload(wanted[i].download().get()), DType::f64);
      const Tensor close = abs(cast(got[i], DType::f64) - want) <=
                           (abs(want) * tolerance.relative) + tolerance.absolute;
      EXPECT_EQ(sum(close).item<std::int64_t>().get(), want.count())
          << "result " << i << " of " << to_string(type) << shapes[0] << " + " << shift;
    }
  }

 private:
  Runtime host_{{.workers = 1, .backend = Backend::host}};
};
INSTANTIATE_TEST_SUITE_P(On, LargeOps, testing::ValuesIn(gpu_targets()), target_name);

Tensor numbers_below(const Tensor& any, std::int64_t limit) {
  return cast(abs(cast(any, DType::f64)) * (static_cast<double>(limit) / 4.01), DType::i32);
}

TEST_P(LargeOps, RowsOfEveryLengthAndAlignment) {
  const auto all = [](const Tensors& x) {
    const Tensor gain = select(x[1], 0, 0),
                 labels = numbers_below(select(x[1], 1, 0), x[0].size(1));
    const LayerNormGrad layer = layer_norm_grad(x[1], x[0], gain);
    const RmsNormGrad rms = rms_norm_grad(x[1], x[0], gain);
    const CrossEntropy loss = cross_entropy(x[0], labels);
    return Tensors{layer_norm(x[0], gain, select(x[1], 0, 1)),
                   rms_norm(x[0], gain),
                   layer.x,
                   layer.gain,
                   layer.bias,
                   rms.x,
                   rms.gain,
                   log_softmax(x[0]),
                   loss.loss,
                   loss.gradient,
                   softmax_grad(x[1], x[0] * (0.25 / static_cast<double>(x[0].size(1))))};
  };
  for (const Shape& shape :
       {Shape{3001, 10}, Shape{9000, 24}, Shape{2500, 203}, Shape{600, 768}, Shape{300, 1500},
        Shape{20, 8192}, Shape{140, 8201}, Shape{5, 16'384}, Shape{3, 50'257}, Shape{3, 140'001}}) {
    for (const DType type : {DType::f32, DType::bf16})
      check(all, type, {shape, shape}, 16 + (static_cast<double>(shape[0]) / 8),
            shape[1] == 1500 ? 3 : 0);
  }
  const auto chances = [](const Tensors& x) { return Tensors{softmax(x[0])}; };
  for (const Shape& shape : {Shape{70, 50'257}, Shape{70, 20'000}})
    check(chances, DType::f32, {shape}, 1e-9);
}

TEST_P(LargeOps, CopiesAndMapsOfViews) {
  const auto all = [](const Tensors& x) {
    const Tensor turned = permute(x[0], {0, 1, 3, 2}), cut = slice(x[0], 3, 1, x[0].size(3));
    return Tensors{clone(turned),
                   clone(permute(x[0], {0, 2, 1, 3})),
                   clone(permute(x[0], {3, 2, 1, 0})),
                   clone(cut),
                   cast(turned, DType::f64),
                   maximum(turned, clone(turned) - 1),
                   neg(cut),
                   x[0] < select(x[0], 0, 1),
                   where(clone(turned) > 0, turned, 1),
                   concatenate({cut, x[0]}, 3),
                   max(turned, 1),
                   argmax(permute(x[0], {2, 0, 3, 1}), keep(0))};
  };
  for (const Shape& shape : {Shape{4, 8, 128, 80}, Shape{3, 5, 133, 141}, Shape{40, 200, 12, 3}}) {
    for (const DType type : {DType::f32, DType::bf16, DType::i8, DType::i64})
      check(all, type, {shape}, 0, shape[0] % 2);
  }
}

TEST_P(LargeOps, TopKOfLongRowsWithTies) {
  for (const auto& [shape, k] : {std::pair{Shape{2, 128'256}, 50},
                                 {{3, 300'000}, 1000},
                                 {{2, 70'000}, 4096},
                                 {{2, 9000}, 5000},
                                 {{700, 300}, 8},
                                 {{9, 4097}, 1}}) {
    const auto best = [k = k](const Tensors& x) {
      const Ranked ranked = top_k(x[0], k);
      return Tensors{ranked.values, ranked.positions};
    };
    for (const DType type : {DType::f32, DType::bf16, DType::i8, DType::f64})
      check(best, type, {shape});
  }
}

TEST_P(LargeOps, RunningSumsAcrossTilesAndTheirGroups) {
  const auto running = [](const Tensors& x) { return Tensors{cumsum(x[0])}; };
  for (const Shape& shape :
       {Shape{1'300'000}, Shape{3, 700'001}, Shape{300, 4097}, Shape{100'000, 3}, Shape{500, 2048}})
    check(running, DType::i32, {shape});
  // Sums of small whole numbers are exact.
  const auto widened = [](const Tensors& x) {
    return Tensors{cumsum(cast(x[0], DType::bf16), -1, into(x[0].worker().empty(x[0].shape())))};
  };
  for (const Shape& shape : {Shape{2'300'000}, Shape{70, 10'001}})
    check(widened, DType::i8, {shape});
}

TEST_P(LargeOps, GathersAndScattersOfManyRows) {
  const auto all = [](const Tensors& x) {
    const Tensor indices = numbers_below(relu(select(x[0], 1, 0)), 1000),
                 table = slice(x[0], 0, 0, 1000);
    return Tensors{gather_rows(table, indices), scatter_rows_(clone(table), indices, x[0]),
                   expand_frames(table, 2), one_hot(slice(indices, 0, 0, 300), 1001),
                   scatter_add_rows_(cast(table, DType::f32), indices, x[0])};
  };
  for (const Shape& shape : {Shape{20'000, 64}, Shape{5000, 77}}) {
    for (const DType type : {DType::f32, DType::f16}) check(all, type, {shape}, 2000);
  }
}

}  // namespace
}  // namespace troupe::test
