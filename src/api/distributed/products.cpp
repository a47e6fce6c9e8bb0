// A product whose inner axis is split gives partial sums, which one all-reduce finishes.
#include "api/distributed/parts.hpp"

namespace troupe::detail {
namespace {

// `inner` is the axis of `b` that meets the last of `a`. With `turns`, `b` is transposed first.
Tensor summed_product(const Call& call, const Tensor& a, const Tensor& b, int inner, bool turns,
                      MatmulOptions options) {
  const DType type = options.dtype.value_or(a.dtype());
  // A partial sum can overflow f16 where the whole does not.
  if (type == DType::f16) options.dtype = DType::f32;
  const PartsCall parts(call,
                        {Lineup::all_whole(a).with(-1, 0), Lineup::all_whole(b).with(inner, 0)});
  return as_type(sum_of_parts(call.name(), parts.placement().group,
                              parts.each([&](const PartsCall::Member& part) {
                                return matmul(part(a), turns ? transpose(part(b)) : part(b),
                                              options);
                              })),
                 type);
}

}  // namespace

Tensor matmul_on_group(const Call& call, const Tensor& a, const Tensor& b,
                       const MatmulOptions& options, DType type, const Into& out) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): `a` may be the same object.
  const Tensor right = b;
  const int inner = b.rank() == 1 ? 0 : -2;
  if (is_split_along(a, -1) || is_split_along(b, inner)) {
    const Tensor total = summed_product(call, a, right, inner, /*turns=*/false,
                                        {options.alpha, 0, options.tf32, type});
    return options.beta != 0 ? axpby(1, total, options.beta, out.tensor(), out)
                             : deliver(call, total, out);
  }
  const int batches = std::max({a.rank(), b.rank(), 2}) - 2;
  const Lineup of_a = Lineup::broadcast(&a, batches + 2).needing(-1);
  Lineup of_b = Lineup::broadcast(&right, batches + 2).needing(inner);
  if (a.rank() == 1 && b.rank() > 1) of_b = of_b.with(-1, batches);
  return PartsCall(call, {of_a, of_b}, {out}).run(out, [&](const PartsCall::Member& part) {
    return matmul(part(a), part(right), options, part(out));
  });
}

Tensor linear_on_group(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias,
                       Activation activation, const Into& out) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the others may be the same object.
  const Tensor rows = x;
  if (is_split_along(x, -1) || is_split_along(weight, 1)) {
    const DType type = out.tensor().defined() ? out.tensor().dtype() : x.dtype();
    Tensor y = summed_product(call, rows, weight, /*inner=*/1, /*turns=*/true, {.dtype = type});
    if (bias.defined()) y = y + as_type(bias, type);
    if (activation != Activation::none) y = activate(y, activation);
    return deliver(call, y, out);
  }
  const int last = x.rank() - 1;
  return PartsCall(call,
                   {Lineup(rows).needing(-1), Lineup(weight, last).needing(1), Lineup(bias, last)},
                   {out})
      .run(out, [&](const PartsCall::Member& part) {
        return linear(part(rows), part(weight), part(bias), activation, part(out));
      });
}

Tensor convolution_on_group(const Call& call, const Tensor& x, const Tensor& weight, bool is_dense,
                            bool is_transposed,
                            const std::function<Tensor(const Tensor&, const Tensor&)>& on_worker) {
  const int inner = is_transposed ? 0 : 1;
  const Lineup of_x = Lineup::all_whole(x), of_weight = Lineup::all_whole(weight);
  if (!is_dense || (!is_split_along(x, 1) && !is_split_along(weight, inner))) {
    return PartsCall(call, {of_x.with(0, 0), is_dense ? of_weight.with(1 - inner, 1) : of_weight})
        .run({}, [&](const PartsCall::Member& part) { return on_worker(part(x), part(weight)); });
  }
  const PartsCall parts(call, {of_x.with(1, 0), of_weight.with(inner, 0)});
  // A partial sum can overflow f16 where the whole does not.
  const DType type = x.dtype() == DType::f16 ? DType::f32 : x.dtype();
  return as_type(
      sum_of_parts(
          call.name(), parts.placement().group, parts.each([&](const PartsCall::Member& part) {
            return contiguous(on_worker(as_type(part(x), type), as_type(part(weight), type)));
          })),
      x.dtype());
}

}  // namespace troupe::detail
