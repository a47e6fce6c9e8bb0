// Checks a distribution, and takes counters for a draw.
#include "kernels/portable/random.hpp"

#include <cmath>

#include <troupe/troupe.hpp>

#include "api/ops/map.hpp"
#include "api/ops/random.hpp"
#include "api/send/observer.hpp"

namespace troupe {

using detail::Call;

namespace {

using Kind = detail::op::Distribution;
using Draw = detail::op::Random;

// The variant lists its alternatives in the order of `Kind`.
Draw parameters_of(const Distribution& distribution) {
  const auto kind = static_cast<Kind>(distribution.index());
  return std::visit(
      [&](const auto& parameters) -> Draw {
        if constexpr (sizeof(parameters) == sizeof(double)) {
          const auto [a] = parameters;
          return {kind, a, 0};
        } else {
          const auto [a, b] = parameters;
          return {kind, a, b};
        }
      },
      distribution);
}

void check(const Call& call, const Draw& draw, const Tensor& tensor) {
  const DType type = tensor.dtype();
  const double a = draw.a;
  const double b = draw.b;
  if (!std::isfinite(a) || !std::isfinite(b)) call.reject("the parameters must be finite");
  for (const double value : {a, b}) {
    detail::constant_for(call, value, is_floating(type) ? type : DType::f32);
  }
  if (draw.distribution == Kind::bernoulli) {
    if (a < 0 || a > 1) call.reject("p is {}; use 0 to 1", a);
    return;
  }
  if (draw.distribution == Kind::geometric) {
    if (a <= 0 || a > 1) call.reject("p is {}; use more than 0, up to 1", a);
    if (type == DType::boolean) call.reject("bool cannot count trials; use an integer type");
    return;
  }
  call.require_floating(tensor);
  if (draw.distribution == Kind::uniform) {
    const auto [least, greatest] = detail::kernels::interval_in(type, a, b);
    if (least > greatest) call.reject("[{}, {}) holds no value of {}", a, b, to_string(type));
  } else if (draw.distribution == Kind::exponential) {
    if (a <= 0) call.reject("the rate is {}; use more than 0", a);
  } else if (b < 0) {
    call.reject("the spread is {}; use 0 or more", b);
  }
}

Tensor draw(const Call& call, const Tensor& tensor, const Distribution& distribution,
            Generator* generator) {
  Draw draw = parameters_of(distribution);
  check(call, draw, tensor);
  if (tensor.count() == 0) return tensor;
  draw.generator = detail::take_counters(call, tensor, generator);
  const detail::Output output = call.output(tensor, tensor.shape(), Call::Form::contiguous);
  call.run(draw, {output.target});
  return call.finish(output);
}

}  // namespace

Generator detail::take_counters(const Call& call, const Tensor& tensor, Generator* generator) {
  return call.take_counters(generator,
                            divide_up(tensor.count(), kernels::draws_per_counter(tensor.dtype())));
}

Tensor random_(const Tensor& tensor, const Distribution& distribution, Generator* generator) {
  detail::Handles::of(tensor, "random_");
  const Into out = into(tensor);
  const Call call("random_", {}, {&out});
  call.require_writable(tensor);
  return draw(call, tensor, distribution, generator);
}

// The greatest of logit / temperature + Gumbel noise has the softmax's distribution.
Tensor sample(const Tensor& logits, const SampleOptions& options, Generator* generator,
              const Into& out) {
  const detail::TracingPause pause;
  const Call call("sample", {&logits}, {&out});
  const Shape rows = call.rows_of(logits);
  if (rows[1] == 0) call.reject("there are no classes to choose from");
  if (!std::isfinite(static_cast<float>(options.temperature)) || options.temperature < 0)
    call.reject("the temperature is {}; use 0 or more", options.temperature);
  const std::int64_t k = std::min(options.top_k.value_or(rows[1]), rows[1]);
  if (k < 1) call.reject("top_k is {}; use 1 or more, or leave it out", k);
  const Into result =
      into(call.result(out, detail::axes_of(logits.shape(), 0, logits.rank() - 1), DType::i64));
  if (options.temperature == 0 || rows[0] == 0) return argmax(logits, -1, result);

  const Ranked best = k < rows[1] ? top_k(logits, k) : Ranked{logits, {}};
  const DType wide = detail::wide_type(logits);
  const Tensor waits = draw(call, call.make(best.values.shape(), wide), Exponential{}, generator);
  axpby(-options.temperature, log(waits), 1,
        logits.dtype() == wide ? best.values : cast(best.values, wide), into(waits));
  if (k == rows[1]) return argmax(waits, -1, result);
  const Tensor firsts =
      reshape(waits.worker().arange(0, rows[0] * k, k, DType::i64), result.tensor().shape());
  return gather_rows(reshape(best.positions, {-1}), argmax(waits, -1) + firsts, result);
}

Tensor Worker::random(const Shape& shape, const Distribution& distribution, DType type,
                      Generator* generator) const {
  const Call call("random", *this);
  return draw(call, call.make(shape, type), distribution, generator);
}

}  // namespace troupe
