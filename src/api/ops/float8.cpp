// Scaling to 8-bit floats, and their products.
#include "api/ops/float8.hpp"

#include <numeric>

#include <troupe/ops/copy.hpp>
#include <troupe/ops/elementwise.hpp>
#include <troupe/ops/float8.hpp>
#include <troupe/ops/reduce.hpp>
#include <troupe/ops/views.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/map.hpp"
#include "core/region.hpp"

namespace troupe {
namespace detail {
namespace {

bool is_f32_or_half(DType type) { return type == DType::f32 || is_half_type(type); }

void require_constants(const Call& call, const Tensors& tensors) {
  if (is_tracing() && std::ranges::any_of(tensors, is_traced)) refuse_lost_gradient(call);
}

}  // namespace

void refuse_lost_gradient(const Call& call) {
  call.reject(
      "no gradient passes through 8-bit floats; use stop_gradient or with_gradient, or a "
      "trainer's option fp8");
}

Tensor largest_magnitude(const Tensor& x) {
  if (x.rank() < 2) return max(abs(x));
  // No region reduces a row as long as a vocabulary.
  const Index shorter = std::gcd(x.count(), 4096);
  const bool cuts = x.size(-1) > op::Region::longest_row && shorter >= 256 && x.is_contiguous();
  return max(max(abs(cuts ? reshape(x, {-1, shorter}) : x), -1));
}

ScaledMatrix scale_to(DType type, const Tensor& x, const Tensor& largest, op::Quantize wanted) {
  const Call call("quantize", {&x, &largest});
  const Shape shape = x.rank() == 0 ? Shape{1, 1} : as_rows(x.shape());
  const Index padded = (shape[0] + float8_multiple - 1) / float8_multiple * float8_multiple;
  const Tensor in = call.input(x, shape, Call::Form::adjacent_columns);
  ScaledMatrix result{wanted.has_values ? call.make(shape, type) : Tensor(),
                      wanted.has_transposed ? call.make({shape[1], padded}, type) : Tensor(),
                      call.make({}, DType::f32)};
  std::vector<OpTensor> tensors;
  for (const Tensor* each : std::array<const Tensor*, 5>{&result.scale, &result.values,
                                                         &result.transposed, &in, &largest}) {
    if (each->defined()) tensors.emplace_back(*each);
  }
  call.run(wanted, tensors);
  return result;
}

void multiply_scaled(const Call& call, const Tensor& result, const ScaledRows& a,
                     const ScaledRows& b, const Tensor& bias, bool adds) {
  using Form = Call::Form;
  const Index m = a.rows.size(0), n = b.rows.size(0), k = a.rows.size(1);
  const Output output = call.output(result, {1, m, n}, Form::contiguous);
  if (output.staged && adds) call.copy(reshape(output.target, result.shape()), result);
  Tensors tensors{output.target, call.input(a.rows, {1, m, k}, Form::contiguous),
                  transpose(call.input(b.rows, {1, n, k}, Form::contiguous), 1, 2)};
  if (bias.defined()) tensors.push_back(call.input(bias, {n}, Form::contiguous));
  tensors.insert(tensors.end(), {reshape(a.scale, {}), reshape(b.scale, {})});
  call.run(op::ScaledMatmul{adds}, std::vector<OpTensor>(tensors.begin(), tensors.end()));
  call.finish(output);
}

}  // namespace detail

Quantized quantize(const Tensor& x, DType type) {
  const detail::Call call("quantize", {&x});
  if (!detail::is_f32_or_half(x.dtype()))
    call.reject("it needs f16, bf16 or f32, not {}; convert with cast", to_string(x.dtype()));
  if (!is_float8(type)) call.reject("the type must be e4m3 or e5m2, not {}", to_string(type));
  detail::require_constants(call, {x});
  if (x.count() == 0)
    return {call.make(x.shape(), type), detail::fill(call, call.make({}, DType::f32), 1)};
  const detail::ScaledMatrix scaled = detail::scale_to(type, x, detail::largest_magnitude(x), {});
  return {reshape(scaled.values, x.shape()), scaled.scale};
}

Tensor scaled_matmul(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                     const ScaledMatmulOptions& options, const Into& out) {
  const Tensor& bias = options.bias;
  const detail::Call call("scaled_matmul", {&a, &b, &scale_a, &scale_b, detail::if_defined(bias)},
                          {&out});
  if (!is_float8(a.dtype()) || !is_float8(b.dtype()))
    call.reject("a and b must be e4m3 or e5m2; convert them with quantize");
  if (b.rank() != 2 || a.rank() == 0 || a.size(-1) != b.size(0))
    call.reject("b must be [inner, columns], where inner is the size of a's last axis");
  for (const Tensor* scale : {&scale_a, &scale_b}) {
    if (scale->dtype() != DType::f32 || scale->count() != 1)
      call.reject("each scale must be one element of f32");
  }
  const DType type = options.dtype.value_or(out.tensor().defined() ? out.tensor().dtype()
                                            : bias.defined()       ? bias.dtype()
                                                                   : DType::bf16);
  if (!detail::is_f32_or_half(type))
    call.reject("the result must be f16, bf16 or f32, not {}", to_string(type));
  Shape shape = a.shape();
  shape[shape.rank() - 1] = b.size(1);
  Tensor result = call.result(out, shape, type);
  if (bias.defined()) {
    call.require_shape(bias, {b.size(1)}, "the bias");
    call.require_same_type(result, bias);
  }
  detail::require_constants(call, {scale_a, scale_b, bias, out.tensor()});
  if (result.count() == 0) return result;
  if (b.size(0) == 0) return bias.defined() ? copy_(result, bias) : fill_(result, 0);
  detail::multiply_scaled(call, result, {detail::reshaped(a, detail::as_rows(a.shape())), scale_a},
                          {transpose(b), scale_b}, bias, /*adds=*/false);
  return result;
}

}  // namespace troupe
