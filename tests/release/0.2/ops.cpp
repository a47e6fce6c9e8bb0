// Ops, differentiation and recorded functions.
#include <numbers>

#include "../0.1/check.hpp"

namespace frozen {
namespace {

void element_wise() {
  const Runtime runtime({.workers = 1, .collectives_in_graphs = false, .cudnn = false});
  CHECK(Options{}.collectives_in_graphs && Options{}.cudnn);
  const Tensor x = floats_on(runtime.worker(0), {1, 4}), two = runtime.worker(0).full({2}, 2);
  const Tensor out = clone(x);
  CHECK_VALUES(rsqrt(x, into(out)), {1, 0.5});
  CHECK_VALUES(rsqrt_grad(two, out), {-1, -0.125});
  CHECK_VALUES(sin(x), {0.841471, -0.7568025});
  CHECK_VALUES(cos(x), {0.5403023, -0.6536436});
  CHECK_VALUES(erf(x), {0.8427008, 1});
  CHECK_VALUES(silu(x), {0.7310586, 3.928055});
  CHECK_VALUES(exact_gelu(x), {0.8413447, 3.999873});
  CHECK_VALUES(sin_grad(two, x), {1.080605, -1.307287});
  CHECK_VALUES(cos_grad(two, x), {-1.682942, 1.513605});
  CHECK_VALUES(erf_grad(two, x), {0.830215, 0});
  CHECK_VALUES(silu_grad(two, x), {1.855341, 2.105329});
  CHECK_VALUES(exact_gelu_grad(two, x, into(out)), {2.166631, 2.001007});
  const Value stored = x + 1;
  CHECK_VALUES(mul(two, stored), {4, 10});
}

void rows_and_views() {
  const Runtime runtime({.workers = 1});
  const Worker worker = runtime.worker(0);
  const Tensor x = floats_on(worker, {1, 7, 3, 4, 5, 6}, {3, 2}), first = select(x, 0, 0);
  CHECK_VALUES(cumsum(x), {1, 8, 3, 7, 5, 11});
  CHECK_VALUES(cumsum(x, 0), {1, 7, 4, 11, 9, 17});
  CHECK_VALUES(sum(cast(x, DType::bf16), 0, into(worker.zeros({2}))), {9, 17});
  CHECK_VALUES(split(x, 3).at(1), {3, 4});
  CHECK_VALUES(split(x, {2, 1}).at(1), {5, 6});
  CHECK(squeeze(split(x, std::vector<std::int64_t>{1, 1}, 1).at(0), 1).shape() == Shape{3});

  const Tensor starts = ints_on(worker, {0, 2, 2, 3});
  CHECK_VALUES(pool_sequences(x, starts), {2, 5.5, 0, 0, 5, 6});
  CHECK_VALUES(pool_sequences(x, starts, Pooling::mean), {2, 5.5, 0, 0, 5, 6});
  CHECK_VALUES(pool_sequences(x, starts, Pooling::max), {3, 7, 0, 0, 5, 6});
  CHECK_VALUES(pool_sequences(x, starts, Pooling::first), {1, 7, 0, 0, 5, 6});
  CHECK_VALUES(pool_sequences(x, starts, Pooling::last), {3, 4, 0, 0, 5, 6});
  CHECK_VALUES(scatter_rows_(worker.zeros({2, 2}), ints_on(worker, {1, 0, 1}), x), {3, 4, 5, 6});

  CHECK_VALUES(rms_norm(first), {0.2, 1.4});
  CHECK_VALUES(rms_norm(first, worker.full({2}, 2), 75), {0.2, 1.4});
  const auto [to_x, to_gain] = rms_norm_grad(floats_on(worker, {1, 0}), first, worker.full({2}, 1));
  CHECK_VALUES(to_x, {0.196, -0.028});
  CHECK_VALUES(to_gain, {0.2, 0});

  Generator generator(1);
  CHECK_VALUES(sample(x, {.temperature = 0}), {1, 1, 1});
  CHECK_VALUES(sample(x, {.top_k = 1}, &generator), {1, 1, 1});
  CHECK(sample(x).dtype() == DType::i64 && SampleOptions{}.temperature == 1);

  static_cast<void>(worker.zeros({1 << 20}));
  worker.synchronize();
  const MemoryInfo before = worker.memory();
  worker.reset_peak_memory();
  CHECK(before.peak >= 4 << 20 && worker.memory().peak < before.peak);
  CHECK(worker.memory().peak_scratch <= before.peak_scratch);
}

void attending() {
  const Runtime runtime({.workers = 1});
  const Worker worker = runtime.worker(0);
  const Tensor q = worker.full({1, 2, 1, 1}, 1), v = floats_on(worker, {2, 6}, {1, 2, 1, 1});
  const Tensor k = floats_on(worker, {0, std::log(3.0F)}, {1, 2, 1, 1}), one = ints_on(worker, {1});
  CHECK_VALUES(attention(q, k, v), {5, 5});
  CHECK_VALUES(attention(q, k, v, {.causal = true, .scale = 2}), {2, 5.6});
  CHECK_VALUES(attention(q, k, v, {.key_lengths = one, .query_lengths = one}), {2, 0});
  CHECK_VALUES(attention(squeeze(q, 0), squeeze(k, 0), squeeze(v, 0),
                         {.starts = ints_on(worker, {0, 1, 2})}),
               {2, 6});
  const auto [y, log_sums] = attention_with_log_sums(q, k, v);
  CHECK_VALUES(log_sums, {std::log(4.0), std::log(4.0)});
  const auto [to_q, to_k, to_v] = attention_grad(q, q, k, v, Attended{y, log_sums});
  CHECK_VALUES(to_q, {0.8239592, 0.8239592});
  CHECK_VALUES(to_k, {-1.5, 1.5});
  CHECK_VALUES(to_v, {0.5, 1.5});

  const Tensor x = floats_on(worker, {1, 1, 0, 0}, {1, 1, 4});
  CHECK_VALUES(rotary(x, one), {std::cos(1.0), std::cos(0.01), std::sin(1.0), std::sin(0.01)});
  CHECK_VALUES(rotary_grad(rotary(x, one, {.base = 4}), one, {.base = 4}), {1, 1, 0, 0});
  const Tensor quarter_turns = worker.full({2}, std::numbers::pi / 2);
  CHECK_VALUES(rotary(x, one, {.interleaved = true, .frequencies = quarter_turns}), {-1, 1, 0, 0});
}

void differentiation() {
  const Runtime runtime({.workers = 1});
  const Tensor x = floats_on(runtime.worker(0), {1, 2}), total = runtime.worker(0).full({2}, 1);
  const auto squares = [](const Tensors& in) { return recompute([&] { return in[0] * in[0]; }); };
  const auto [value, gradients] = value_and_grad(squares, {x});
  CHECK_VALUES(value, {5});
  CHECK_VALUES(gradients.at(0), {2, 4});

  int ready = 0;
  const GradOptions adding{
      .into = {total}, .adds = true, .on_ready = [&](std::size_t, const Tensor&) { ++ready; }};
  value_and_grad([](const Tensors& in) { return in[0] * stop_gradient(in[0]); }, {x}, adding);
  CHECK_VALUES(total, {2, 3});
  CHECK(ready == 1);

  const GradientRule wrong = [](const Tensors& errors, const Tensors&, const Tensors&) {
    return Tensors{errors[0] * 3};
  };
  const auto doubled = [&](const Tensors& in) {
    return with_gradient([](const Tensors& own) { return Tensors{own[0] * 2}; }, wrong, in).at(0);
  };
  const ValueAndGrad by_rule = value_and_grad(doubled, {x});
  CHECK_VALUES(by_rule.gradients.at(0), {3, 3});
  check_gradients(squares, {cast(x, DType::f64)});
  CHECK_REFUSED(check_gradients(doubled, {x}, {.step = 0.1, .tolerance = 0.1, .most_elements = 1}));
}

void recorded_functions() {
  const Runtime runtime({.workers = 1});
  const RecordedFunction next([](const Tensors& in) { return Tensors{in[0] + 1}; });
  const Tensor first = next({floats_on(runtime.worker(0), {1, 2})}).at(0);
  CHECK_VALUES(next({first}).at(0), {3, 4});
  CHECK_VALUES(next({floats_on(runtime.worker(0), {7})}).at(0), {8});
  CHECK_VALUES(first, {2, 3});
}

}  // namespace
}  // namespace frozen

int main() {
  using namespace frozen;
  return run_checks({element_wise, rows_and_views, attending, differentiation, recorded_functions});
}
