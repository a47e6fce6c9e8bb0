// Seeded random expressions, with views, broadcasts, reused values, writes and several workers.
#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Expressions);

/// The same seed always sends the same ops. Every value is [4, 4], and every op is smooth.
class Expression {
 public:
  Expression(const std::vector<Worker>& workers, unsigned seed, const Tensors& inputs)
      : workers_(workers), random_(seed) {
    for (const Tensor& input : inputs) values_.push_back(broadcast_to(input, {4, 4}));
  }

  Tensor result() {
    for (int i = 0; i < 10; ++i)
      values_.push_back(below(5) == 0 ? recompute([&] { return tanh(next()); }) : next());
    return add(values_.back(), beside(values_.back()));
  }

 private:
  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  Tensor any() {
    const Tensor& x = values_[values_.size() - 1 - below(below(2) == 0 ? 2 : values_.size())];
    const int axis = below(2), index = below(4);
    switch (below(6)) {
      case 0:
        return transpose(x);
      case 1:
        return broadcast_to(slice(x, axis, index, index + 1), {4, 4});
      default:
        return x;
    }
  }

  Tensor beside(const Tensor& x) {
    const Tensor other = any();
    return other.worker() == x.worker() ? other : other.to(x.worker());
  }

  Tensor written(const Tensor& a, const Tensor& b, int axis) {
    Tensor own = sin(a);
    const Tensor before = own * b;
    const auto half = [&](const Tensor& x) {
      const int first = below(2);
      return below(2) == 0 ? slice(x, axis, first, first + 2) : slice(x, axis, first, 4, 2);
    };
    const Tensor to = half(own), from = half(below(2) == 0 ? own : b);
    const int how = below(4);
    if (how == 0) copy_(to, from);
    if (how == 1) mul_(to, from);
    if (how == 2) tanh(from, into(to));
    if (how == 3) fill_(to, 0.5);
    return add_(own, before);
  }

  Tensor summed_over_workers(const Tensor& a, const Tensor& b) {
    const Tensors all{clone(a), b.to(workers_[(a.worker().index() + 1) % workers_.size()])};
    all_reduce(all, below(2) == 0 ? ReduceOp::sum : ReduceOp::mean);
    return all[below(2)];
  }

  Tensor next() {
    const Tensor a = any(), b = beside(a);
    const int axis = below(2);
    switch (below(14)) {
      case 0:
        return a + b;
      case 1:
        return a - (b * 0.5);
      case 2:
        return sin(a) * b;
      case 3:
        return matmul(sin(a), b) / 4;
      case 4:
        return linear(a, cos(b), select(a, axis, 1), Activation::gelu) / 4;
      case 5:
        return softmax(a);
      case 6:
        return a - mean(b, keep(axis));
      case 7:
        return layer_norm(a, select(b, axis, 0), select(b, axis, 3), 0.5);
      case 8:
        return concatenate({split(a, 2, axis)[1], split(b, 2, axis)[0]}, axis);
      case 9:
        return a.to(workers_[below(workers_.size())]);
      case 10:
        return gather_rows(a, a.worker().arange(3, -1, -1) * below(2));
      case 11:
        return summed_over_workers(a, b);
      default:
        return written(a, b, axis);
    }
  }

  const std::vector<Worker>& workers_;
  std::mt19937 random_;
  Tensors values_;
};

void check_expression(const std::vector<Worker>& workers, unsigned seed) {
  SCOPED_TRACE(testing::Message() << "seed " << seed);
  Tensors inputs;
  for (const Sizes& sizes : {Sizes{4}, Sizes{4, 4}, Sizes{}, Sizes{4, 4}}) {
    Cases cases(workers[inputs.size() % workers.size()], (4 * seed) + inputs.size());
    inputs.push_back(cases.place(cases.values(sizes, DType::f64, -1, 1), DType::f64));
  }
  const auto function = [&](const Tensors& x) { return Expression(workers, seed, x).result(); };
  EXPECT_NO_THROW(check_gradients(function, inputs, {.most_elements = 3}));

  // That gave each element of the result a weight, so these take other paths.
  const ValueAndGrad wanted = value_and_grad(
      [&](const Tensors& x) { return sum(function(x) * cos(function(x) * 0)); }, inputs);
  Tensors places;
  for (const Tensor& input : inputs) places.push_back(fill_(empty_like(input), 7));
  ValueAndGrad recorded;
  const Program program = record([&] { recorded = value_and_grad(function, inputs); });
  program.run();
  program.run();
  const bool adds = seed % 2 == 0;
  value_and_grad(function, inputs, {places, adds});
  EXPECT_TRUE(matches(recorded.value, download(wanted.value), {1e-9, 1e-9}));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Array gradient = download(wanted.gradients[i]);
    EXPECT_TRUE(matches(recorded.gradients[i], gradient, {1e-9, 1e-9})) << "input " << i;
    EXPECT_TRUE(matches(places[i] - (adds ? 7 : 0), gradient, {1e-9, 1e-9})) << "input " << i;
  }
}

TEST_P(Expressions, MatchFiniteDifferencesOpByOpAndRecorded) {
  const std::vector<Worker> workers = start({.workers = 3, .simulated_gpus = 2}).workers();
  for (int seed = 0; seed < setting("TROUPE_TEST_SEEDS", on_cuda() ? 30 : 150); ++seed)
    check_expression(workers, seed);
}

TEST(CheckedExpressions, MatchFiniteDifferencesInAnyOrderOfTheStreams) {
  for (unsigned seed = 1000; seed < 1020; ++seed) {
    const Runtime runtime({.workers = 3, .simulated_gpus = 3, .check = Checking{seed}});
    check_expression(runtime.workers(), seed);
  }
}

}  // namespace
}  // namespace troupe::test
