// A trainer's product in 8 bits, and the two that make its gradients. Each operand has one scale,
// from its current values. The tensor cores want both operands' inner axes adjacent, so each of x,
// the weight and the output gradient is also needed transposed.
#include <troupe/ops/copy.hpp>
#include <troupe/ops/views.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/float8.hpp"
#include "api/send/model_watch.hpp"

namespace troupe::detail {
namespace {

// Gradients need the range more than the third bit.
constexpr DType type_of_values = DType::e4m3, type_of_gradients = DType::e5m2;

// Null if there is none.
const char* reason_against_product(const Tensor& x, const Tensor& b, const MatmulOptions& options,
                                   Index least_size) {
  if (x.dtype() != DType::bf16) return "its operands are not bf16";
  if (const char* reason = reason_against_float8(b.shape(), least_size)) return reason;
  if (x.count() / b.size(0) < least_size) return "it has fewer rows than fp8_least_size";
  return options.alpha != 1 || options.beta != 0 ? "it has an alpha or a beta" : nullptr;
}

bool is_transposed_view(const Tensor& matrix) {
  return matrix.stride(1) != 1 && matrix.stride(0) == 1;
}

// Null if it has none. A part of a weight has a scale of its own.
std::shared_ptr<const Float8Copy> float8_copy_of(const Tensor& matrix) {
  const auto copy = Handles::of(matrix).storage->float8_copy.lock();
  const bool is_whole = copy && matrix.count() == copy->count && matrix.offset() == 0 &&
                        (matrix.is_contiguous() || transpose(matrix).is_contiguous());
  return is_whole ? copy : nullptr;
}

// The weight is read in the order in which it is stored.
Tensor largest_of_weight(const Tensor& matrix) {
  if (const auto copy = float8_copy_of(matrix)) return copy->largest;
  return largest_magnitude(is_transposed_view(matrix) ? transpose(matrix) : matrix);
}

ScaledRows scaled_weight(const Tensor& rows, const Tensor& largest) {
  if (const auto copy = float8_copy_of(rows))
    return {view_of(copy->values, layout_of(rows)), copy->scale};
  const bool turns = is_transposed_view(rows);
  const ScaledMatrix scaled =
      scale_to(type_of_values, turns ? transpose(rows) : rows, largest, {!turns, turns});
  return {turns ? scaled.transposed : scaled.values, scaled.scale};
}

void give_scaled(Backward& back, std::size_t input, const ScaledRows& a, const ScaledRows& b) {
  back.give_when_due(input, [=](Backward& then) {
    const auto [out, adds] = then.room(input);
    const Call call("matmul", {&a.rows, &b.rows});
    out.rank() == 2 && is_transposed_view(out)
        ? multiply_scaled(call, transpose(out), b, a, {}, adds)
        : multiply_scaled(call, out, a, b, {}, adds);
  });
}

// The weight is scaled again, and not kept: with sharded weights, it is not here meanwhile.
void float8_backward(Backward& back) {
  enum Saved : std::uint8_t { weight, largest_weight, x_transposed, x_scale };
  const Tensor& dy = back.output_gradient();
  if (back.wants(0) || back.wants(1)) {
    const ScaledMatrix slopes =
        scale_to(type_of_gradients, dy, largest_magnitude(dy), {back.wants(0), back.wants(1)});
    if (back.wants(0)) {
      give_scaled(back, 0, {slopes.values, slopes.scale},
                  scaled_weight(back.saved(weight), back.saved(largest_weight)));
    }
    if (back.wants(1)) {
      give_scaled(back, 1, {back.saved(x_transposed), back.saved(x_scale)},
                  {slopes.transposed, slopes.scale});
    }
  }
  back.give(2, dy);
}

}  // namespace

const char* reason_against_float8(const Shape& weight, Index least_size) {
  if (std::min(weight[0], weight[1]) < least_size) return "it is narrower than fp8_least_size";
  const bool fits = weight[0] % float8_multiple == 0 && weight[1] % float8_multiple == 0;
  return fits ? nullptr : "its sizes are not multiples of 16";
}

Quantized quantize_weights(const Tensor& some, const Tensor& largest) {
  const ScaledMatrix scaled = scale_to(type_of_values, some, largest, {});
  return {scaled.values, scaled.scale};
}

std::shared_ptr<const Float8Copy> offer_float8_copy(const Tensor& weight, Float8Copy copy) {
  auto kept = std::make_shared<const Float8Copy>(std::move(copy));
  Handles::of(weight).storage->float8_copy = kept;
  return kept;
}

std::optional<Tensor> try_float8_product(const char* name, const Tensor& x, const Tensor& b,
                                         const Tensor& bias, const MatmulOptions& options,
                                         const Into& out) {
  ModelWatch* model = thread_choices().model;
  if (model == nullptr || !model->float8_least_size) return std::nullopt;
  const Call call(name, {&x, &b, if_defined(bias)}, {&out});
  const DType type =
      options.dtype.value_or(out.tensor().defined() ? out.tensor().dtype() : x.dtype());
  // The usual product reports what is wrong.
  if (b.rank() != 2 || x.rank() == 0 || x.size(-1) != b.size(0) || x.dtype() != b.dtype() ||
      (type != x.dtype() && type != DType::f32) || x.worker() != b.worker() ||
      (bias.defined() && (bias.shape() != Shape{b.size(1)} || bias.dtype() != x.dtype())))
    return std::nullopt;
  const char* reason = reason_against_product(x, b, options, *model->float8_least_size);
  model->products.insert(
      {b.size(0), b.size(1), reason == nullptr, reason != nullptr ? reason : ""});
  if (reason != nullptr) return std::nullopt;

  const bool wants_x = is_traced(x), wants_b = is_traced(b);
  TracedOp op(name, {x, b, bias}, {out.tensor()}, {wants_x ? b : Tensor()});
  Shape shape = x.shape();
  shape[shape.rank() - 1] = b.size(1);
  Tensor y = call.result(out, shape, type);
  const Tensor largest = largest_of_weight(b);
  const ScaledMatrix rows = scale_to(type_of_values, x, largest_magnitude(x), {true, wants_b});
  multiply_scaled(call, y, {rows.values, rows.scale}, scaled_weight(transpose(b), largest),
                  bias.defined() && bias.dtype() != type ? cast(bias, type) : bias, /*adds=*/false);
  op.finish({y}, {largest, rows.transposed, rows.scale}, float8_backward);
  return y;
}

}  // namespace troupe::detail
