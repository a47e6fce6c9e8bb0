// Draws a program's ops. No expression draws twice, since their order would be the compiler's.
#include "support/play.hpp"

#include <bit>
#include <cmath>

#include "support/hold.hpp"

namespace troupe::test {
namespace {

const std::vector<Shape> shapes{{64},      {1027},    {6, 16},      {5, 7},
                                {3, 4, 8}, {2, 3, 5}, {2, 2, 3, 4}, {1}};
const std::vector<std::vector<DType>> type_sets{
    {DType::f32},
    {DType::bf16},
    {DType::f32, DType::f16, DType::bf16},
    {DType::f32, DType::u8, DType::i16},
    {DType::f64, DType::f32, DType::i32, DType::i64, DType::i8, DType::f16}};

}  // namespace

Play::Play(const Runtime& runtime, unsigned seed, const Shape& shape)
    : seed_(seed),
      shape_(shape.rank() != 0 ? shape : shapes[seed % shapes.size()]),
      types_(type_sets[seed % type_sets.size()]) {
  Shape roomy = shape_;
  roomy[roomy.rank() - 1] = (4 * roomy[roomy.rank() - 1]) + 8;
  for (const Worker& worker : runtime.workers()) {
    worker.set_generator({.seed = seed, .subsequence = stocks_.size()});
    Stock& stock = stocks_.emplace_back();
    for (const DType type : types_)
      stock.lasting.push_back(cast(worker.random(roomy, Normal{.stddev = 3}), type));
  }
}

Tensor Play::view(int worker, int type) {
  const std::int64_t columns = shape_[shape_.rank() - 1];
  const std::int64_t step = pick(8) == 0 ? 2 : 1;
  // Mostly one of a few places, so that ops meet on the very same elements.
  const std::int64_t begin = pick(6) == 0 ? pick(8) : pick(3) * columns;
  return slice(stocks_[worker].lasting[type], -1, begin, begin + (columns * step), step);
}

Tensor Play::input(bool may_broadcast) {
  const std::vector<Tensor>& temporaries = stocks_[worker_].temporaries;
  if (!temporaries.empty() && pick(2) == 0) {
    const Tensor& x = pick(2) == 0 ? temporaries.back() : temporaries[pick(temporaries.size())];
    const Tensor typed = x.dtype() == types_[type_] ? x : cast(x, types_[type_]);
    return may_broadcast ? typed : broadcast_to(typed, shape_);
  }
  Tensor x = view(worker_, type_);
  while (may_broadcast && pick(6) == 0) x = slice(x, pick(x.rank()), 0, 1);
  return x;
}

Into Play::output() { return pick(3) == 0 ? into(view(worker_, type_)) : Into{}; }

Tensor Play::elementwise() {
  const Tensor a = input();
  const Tensor b = input();
  const Into out = output();
  const bool floating = is_floating(a.dtype());
  const double k = floating ? (pick(200) / 64.0) + 0.1 : pick(5);
  switch (pick(floating ? 18 : 10)) {
    case 0:
      return add(a, b, out);
    case 1:
      return sub(k, a, out);
    case 2:
      return clamp(a * b, 0, 9, out);
    case 3:
      return maximum(a, b, out);
    case 4:
      return axpby(k, a, 1, b, out);
    case 5:
      return where(logical_or(a > b, logical_not(a < k)), b, a, out);
    case 6:
      return add_(view(worker_, type_), a);
    case 7:
      return copy_(view(worker_, pick(types_.size())), a);
    case 8:
      return cast(cast(a, DType::boolean), a.dtype());
    case 9:
      return sub(b, abs(a), out);
    case 10:
      return tanh(a, out);
    case 11:
      return sigmoid_grad(b, sigmoid(a), out);
    case 12:
      return div(a, abs(b) + k, out);
    case 13:
      return gelu(a, out);
    case 14:
      return log(sqrt(abs(a)) + 1, out);
    case 15:
      return pow(k, tanh(b), out);
    case 16:
      return mul(k, gelu_grad(b, a), out);
    default:
      return add(exp(-abs(a)), b, out);
  }
}

Tensor Play::interlude() {
  Tensor x = input(false);
  const Worker worker = x.worker();
  const std::int64_t columns = x.size(-1);
  const int other = pick(stocks_.size());
  switch (pick(8)) {
    case 0:
      copy_(view(other, type_), x);
      return x;
    case 1:
      if (other != worker_) all_reduce({view(worker_, type_), view(other, type_)});
      return x;
    case 2:
      delay(worker, {.reads = {x}, .capturable = pick(2) == 0}, std::chrono::microseconds(100));
      return x;
    case 3:
      return worker.random(shape_, Uniform{-2, 2});
    case 4:
      return max(x, keep(pick(x.rank())));
    case 5:
      return gather_rows(x, worker.arange(x.size(0) - 1, -1, -1));
    default: {
      if (columns > 64) return x;
      const Tensor signs = cast(x > 0, DType::f32);
      const Tensor bias = worker.arange(-2, columns - 2, 1, DType::f32);
      const Tensor weight = cast(unsqueeze(bias, 1) > bias, DType::f32);
      const Tensor sums = signs * 3;
      const Tensor product = matmul(signs, weight);
      return pick(2) == 0 ? relu(product + bias) : axpby(0.5, sums, 2, product, into(sums));
    }
  }
}

void Play::perform(int steps, const std::function<void()>& between) {
  random_.seed(seed_);
  int stream = 0;
  for (int step = 0; step < steps; ++step) {
    between();
    if (step == 0 || pick(12) == 0) worker_ = pick(stocks_.size());
    if (step == 0 || pick(5) == 0) type_ = pick(types_.size());
    if (pick(16) == 0) stream = pick(streams);
    Stock& stock = stocks_[worker_];
    const StreamGuard guard(stock.lasting[0].worker().stream(stream));
    stock.temporaries.push_back(pick(10) == 0 ? interlude() : elementwise());
    if (stock.temporaries.size() > 1 + (seed_ % 7 == 0 ? 30U : 3U)) {
      stock.temporaries.erase(stock.temporaries.begin() + pick(stock.temporaries.size() - 1));
    }
  }
  for (Stock& stock : stocks_) stock.temporaries.clear();
}

std::vector<std::uint64_t> Play::outcome() const {
  std::vector<std::uint64_t> bits;
  for (const Stock& stock : stocks_) {
    for (const Tensor& tensor : stock.lasting) {
      for (const double value : cast(tensor, DType::f64).download<double>().get()) {
        bits.push_back(std::isnan(value) ? ~std::uint64_t{0} : std::bit_cast<std::uint64_t>(value));
      }
    }
  }
  return bits;
}

}  // namespace troupe::test
