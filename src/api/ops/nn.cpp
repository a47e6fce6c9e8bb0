// Checks and sends softmax, dropout and the update of SGD.
#include <troupe/ops/copy.hpp>
#include <troupe/ops/nn.hpp>
#include <troupe/ops/views.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/map.hpp"
#include "api/ops/random.hpp"

namespace troupe {

using detail::any_on_group;
using detail::Backward;
using detail::Call;
using detail::if_defined;
using detail::Lineup;
using detail::or_on_group;
using detail::Output;
using detail::PartsCall;
using Form = Call::Form;

namespace {

Tensor softmax_as(const char* name, const Tensor& x, bool log, const Into& out) {
  if (any_on_group(x, out)) {
    const Call call(name, {&x, if_defined(out)}, or_on_group);
    call.rows_of(x);
    if (detail::is_split_along(x, -1)) return deliver(call, detail::softmax_across(x, log), out);
    return PartsCall(name, {x}, {Lineup(out).needing(-1)}).run(out, [&](const auto& part) {
      return softmax_as(name, part(x), log, part(out));
    });
  }
  if (detail::is_tracing()) {
    return detail::traced(
        name, {x}, out, {.result = true}, [&] { return softmax_as(name, x, log, out); },
        [log](Backward& back) {
          (log ? log_softmax_grad : softmax_grad)(back.output_gradient(), back.saved(0),
                                                  back.into(0));
        });
  }
  const Call call(name, {&x}, {&out});
  const Shape rows = call.rows_of(x);
  const Output y =
      call.output(call.result(out, x.shape(), x.dtype()), rows, Form::adjacent_columns);
  if (x.count() == 0) return y.result;
  call.run(detail::op::Softmax{log}, {y.target, call.input(x, rows, Form::adjacent_columns)});
  return call.finish(y);
}

Tensor softmax_grad_as(const char* name, const Tensor& dy, const Tensor& y, bool log,
                       const Into& out) {
  if (any_on_group(dy, y, out)) {
    return PartsCall(name, {Lineup(dy).needing(-1), Lineup(y).needing(-1)},
                     {Lineup(out).needing(-1)})
        .run(out, [&](const auto& part) {
          return softmax_grad_as(name, part(dy), part(y), log, part(out));
        });
  }
  const Call call(name, {&dy, &y}, {&out});
  const Shape rows = call.rows_of(dy, y);
  const Output grad =
      call.output(call.result(out, y.shape(), y.dtype()), rows, Form::adjacent_columns);
  if (y.count() == 0) return grad.result;
  call.run(detail::op::SoftmaxGrad{log}, {grad.target, call.input(dy, rows, Form::adjacent_columns),
                                          call.input(y, rows, Form::adjacent_columns)});
  return call.finish(grad);
}

double keep_scale(const Call& call, double p) {
  if (std::isnan(p) || p < 0 || p > 1) call.reject("p is {}; use 0 to 1", p);
  return p < 1 ? 1 / (1 - p) : 0;
}

Tensor empty_mask_for(const Tensor& x) {
  return detail::map_parts(
      x, [](const Tensor& part) { return part.worker().empty(part.shape(), DType::boolean); });
}

Dropout without_dropout(const Tensor& x, double p, const Into& y, const Into& mask) {
  const Call call("dropout", {&x, if_defined(y), if_defined(mask)}, or_on_group);
  call.require_floating(x);
  keep_scale(call, p);
  auto [first, second] = deliver(call, clone(x), y, fill_(empty_mask_for(x), 1), mask);
  return {std::move(first), std::move(second)};
}

// The mask has the draws that one kernel would make for the whole.
Dropout dropout_on_group(const Tensor& x, double p, Generator* generator, const Into& y,
                         const Into& mask) {
  const Call call("dropout", {&x, if_defined(y), if_defined(mask)}, or_on_group);
  call.require_floating(x);
  const double scale = keep_scale(call, p);
  const Tensor kept = empty_mask_for(x);
  random_(kept, Bernoulli{1 - p}, generator);
  auto [first, second] = deliver(call, where(kept, x * scale, 0), y, kept, mask);
  return {std::move(first), std::move(second)};
}

}  // namespace

Tensor softmax(const Tensor& x, const Into& out) { return softmax_as("softmax", x, false, out); }
Tensor log_softmax(const Tensor& x, const Into& out) {
  return softmax_as("log_softmax", x, true, out);
}

Tensor softmax_grad(const Tensor& output_gradient, const Tensor& y, const Into& out) {
  return softmax_grad_as("softmax_grad", output_gradient, y, false, out);
}
Tensor log_softmax_grad(const Tensor& output_gradient, const Tensor& y, const Into& out) {
  return softmax_grad_as("log_softmax_grad", output_gradient, y, true, out);
}

Dropout dropout(const Tensor& x, double p, Generator* generator, const Into& y, const Into& mask) {
  if (is_evaluating()) return without_dropout(x, p, y, mask);
  if (any_on_group(x, y, mask)) return dropout_on_group(x, p, generator, y, mask);
  if (detail::is_tracing()) {
    detail::TracedOp op("dropout", {x}, {y.tensor(), mask.tensor()});
    Dropout results = dropout(x, p, generator, y, mask);
    op.finish({results.y}, {results.mask}, [p](Backward& back) {
      dropout_grad(back.output_gradient(), back.nearby(0), p, back.into(0));
    });
    return results;
  }
  const Call call("dropout", {&x}, {&y, &mask});
  call.require_floating(x);
  const double scale = keep_scale(call, p);
  Dropout results{call.result(y, x.shape(), x.dtype()),
                  call.result(mask, x.shape(), DType::boolean)};
  if (x.count() == 0) return results;
  const auto flat = [&](const Tensor& result) {
    return call.output(result, x.shape(), Form::contiguous);
  };
  const Output dropped = flat(results.y), kept = flat(results.mask);
  const Tensor given = call.input(x, x.shape(), Form::contiguous);
  call.run(detail::op::Random{.distribution = detail::op::Distribution::bernoulli,
                              .a = 1 - p,
                              .generator = detail::take_counters(call, results.mask, generator),
                              .drops = true,
                              .kept_scale = scale},
           {kept.target, dropped.target, given});
  return {call.finish(dropped), call.finish(kept)};
}

Tensor dropout_grad(const Tensor& output_gradient, const Tensor& mask, double p, const Into& out) {
  const Call call("dropout_grad", {&output_gradient, &mask, if_defined(out)}, or_on_group);
  call.require_shape(mask, output_gradient.shape(), "the mask");
  return detail::map<detail::kernels::formula::Mask>("dropout_grad", out, mask, output_gradient,
                                                     keep_scale(call, p));
}

void sgd_(const Tensor& weights, const Tensor& velocity, const Tensor& gradient, const Value& rate,
          double momentum) {
  if (any_on_group(weights, velocity, gradient, rate.tensor())) {
    PartsCall("sgd_", {gradient, Lineup(rate.tensor())}, {weights, velocity})
        .each([&](const auto& part) {
          sgd_(part(weights), part(velocity), part(gradient),
               rate.tensor() != nullptr ? Value(part(*rate.tensor())) : rate, momentum);
          return part(weights);
        });
    return;
  }
  // Everything is checked first, so that bad arguments cannot leave half an update.
  const Call call("sgd_", {&weights, &velocity, &gradient, rate.tensor()});
  call.require_floating(weights);
  for (const Tensor* other : {&velocity, &gradient}) {
    call.require_same_type(weights, *other);
    call.require_shape(*other, weights.shape(),
                       other == &velocity ? "the velocity" : "the gradient");
  }
  call.require_writable(weights);
  call.require_writable(velocity);
  if (detail::may_overlap(weights, velocity))
    call.reject("the weights and velocity must not overlap");
  if (rate.tensor() != nullptr) {
    call.require_same_type(weights, *rate.tensor());
    call.require_shape(*rate.tensor(), {}, "the rate");
  }
  for (const double value : {rate.scalar().real(), momentum}) {
    if (!std::isfinite(static_cast<float>(value)))
      call.reject("the rate and momentum must be finite, not {}", value);
  }
  namespace formula = detail::kernels::formula;
  detail::map<formula::Axpby>("sgd_", into(velocity), momentum, velocity, 1, gradient);
  detail::map<formula::Descend>("sgd_", into(weights), velocity, rate, weights);
}

}  // namespace troupe
