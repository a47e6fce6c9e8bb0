// Brings a product into the form that BLAS takes: one batch axis, and matrices with a unit stride.
#include <troupe/ops/copy.hpp>
#include <troupe/ops/matmul.hpp>
#include <troupe/ops/views.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/float8.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/map.hpp"
#include "core/matrix.hpp"

namespace troupe {

using detail::axes_of;
using detail::Call;
using detail::Index;

namespace {

struct Geometry {
  Shape batch;
  Index m = 1, k = 0, n = 1;
  Shape result;
};

Geometry geometry_of(const Call& call, const Shape& a, const Shape& b) {
  if (a.rank() == 0 || b.rank() == 0) call.reject("a scalar is not a matrix; use mul");
  const Index b_rows = b[std::max(b.rank() - 2, 0)];
  if (a[a.rank() - 1] != b_rows) {
    call.reject("the inner sizes {} and {} differ; is a transpose missing?", a[a.rank() - 1],
                b_rows);
  }
  const Shape a_batch = axes_of(a, 0, std::max(a.rank() - 2, 0));
  const Shape b_batch = axes_of(b, 0, std::max(b.rank() - 2, 0));
  const std::optional<Shape> batch = detail::broadcast_shapes(a_batch, b_batch);
  if (!batch) {
    call.reject("the batch shapes {} and {} do not broadcast", to_string(a_batch),
                to_string(b_batch));
  }
  Geometry geometry{.batch = *batch, .k = b_rows, .result = *batch};
  if (a.rank() > 1) geometry.result.push_back(geometry.m = a[a.rank() - 2]);
  if (b.rank() > 1) geometry.result.push_back(geometry.n = b[b.rank() - 1]);
  return geometry;
}

DType result_type(const Call& call, DType operands, const MatmulOptions& options, const Into& out) {
  const DType type =
      options.dtype.value_or(out.tensor().defined() ? out.tensor().dtype() : operands);
  if (type != operands && (type != DType::f32 || !detail::is_half_type(operands))) {
    call.reject("a product of {} cannot give {}; convert afterwards with cast", to_string(operands),
                to_string(type));
  }
  return type;
}

Tensor stacked(const Call& call, const Tensor& x, Shape shape, Index rows, Index columns) {
  const Index batch = shape.count();
  if (x.count() == batch * rows * columns) {
    return call.input(x, {batch, rows, columns}, Call::Form::matrices);
  }
  const bool single = x.count() == rows * columns;
  if (single) {
    return broadcast_to(call.input(x, {1, rows, columns}, Call::Form::matrices),
                        {batch, rows, columns});
  }
  shape.push_back(rows);
  shape.push_back(columns);
  return call.input(broadcast_to(x, shape), {batch, rows, columns}, Call::Form::matrices);
}

Geometry checked_product(const Call& call, const Tensor& a, const Tensor& b,
                         const MatmulOptions& options, const Into& out) {
  call.require_floating(a);
  call.require_same_type(a, b);
  const Geometry g = geometry_of(call, a.shape(), b.shape());
  if (options.beta != 0 && !out.tensor().defined()) {
    call.reject("beta scales what the output holds already, so pass that with into");
  }
  for (const double scale : {options.alpha, options.beta})
    detail::constant_for(call, scale, a.dtype());
  if (out.tensor().defined()) call.require_shape(out.tensor(), g.result, "the output");
  return g;
}

void check_linear(const Call& call, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.rank() != 2 || x.rank() == 0 || x.size(-1) != weight.size(1)) {
    call.reject("the weight must be [outputs, inputs], where inputs is the size of x's last axis");
  }
  if (bias.defined()) {
    call.require_shape(bias, {weight.size(0)}, "the bias");
    call.require_same_type(weight, bias);
  }
}

Tensor product(const Call& call, const Tensor& a, const Tensor& b, const Tensor& bias,
               detail::op::Epilogue epilogue, const MatmulOptions& options, const Into& out) {
  Geometry g = checked_product(call, a, b, options, out);
  Tensor result = call.result(out, g.result, result_type(call, a.dtype(), options, out));
  if (result.count() == 0) return result;

  Tensor left;
  Tensor right;
  if (g.k == 0) {  // BLAS may skip an empty product altogether, so add up one zero instead.
    g.m = result.count() / g.n;
    left = detail::fill(call, call.make({1, g.m, 1}, a.dtype()), 0);
    right = detail::fill(call, call.make({1, 1, g.n}, a.dtype()), 0);
  } else if (b.count() == g.k * g.n && a.is_contiguous()) {  // One tall product is fastest.
    g.m = a.count() / g.k;
    left = stacked(call, a, {}, g.m, g.k);
    right = stacked(call, b, {}, g.k, g.n);
  } else {
    left = stacked(call, a, g.batch, g.m, g.k);
    right = stacked(call, b, g.batch, g.k, g.n);
  }

  double alpha = options.alpha;
  if (const auto& narrowed = detail::Handles::of(right).storage->narrowed) {
    alpha *= narrowed->scale;
    right = detail::view_of(narrowed->values, detail::layout_of(right));
  }

  const Shape folded{left.size(0), g.m, g.n};
  detail::Output output = call.output(result, folded, Call::Form::matrices);
  if (detail::blas_matrix(detail::layout_of(output.target)).transposed) {
    output = {result, call.make(folded, result.dtype()), true};
  }
  if (output.staged && options.beta != 0) call.copy(reshape(output.target, g.result), result);

  Tensor offsets;
  if (bias.defined()) {
    offsets = bias.dtype() == result.dtype() ? call.input(bias, {g.n}, Call::Form::contiguous)
                                             : call.make({g.n}, result.dtype());
    if (bias.dtype() != result.dtype()) call.copy(offsets, bias);
  }
  const std::array<detail::OpTensor, 4> tensors{output.target, left, right, offsets};
  call.run(
      detail::op::Matmul{alpha, options.beta,
                         options.tf32.value_or(call.runtime().shared.options().tf32), epilogue},
      std::span(tensors).first(bias.defined() ? 4 : 3));
  return call.finish(output);
}

// Gives an input the product, which has `shape` or a larger one that this broadcasts to.
void give_product(detail::Backward& back, std::size_t input, const Shape& shape, const Tensor& left,
                  const Tensor& right, MatmulOptions options) {
  const Call call("matmul", {&left, &right});
  const Shape whole = geometry_of(call, left.shape(), right.shape()).result;
  if (whole != back.shape(input)) {
    // A vector has gained an axis, which the sums over the batches must not see.
    Tensor term = matmul(left, right, options);
    const bool was_vector = shape.rank() != back.shape(input).rank();
    return back.give(input, was_vector ? select(term, input == 0 ? -2 : -1, 0) : term);
  }
  const auto [out, adds] = back.room(input);
  options.beta = adds ? 1 : 0;
  // BLAS writes only rows, so the gradient of a transposed view is the transposed product.
  if (out.stride(-1) != 1 && out.stride(-2) == 1) {
    matmul(transpose(right), transpose(left), options, into(transpose(out)));
  } else {
    matmul(left, right, options, into(out));
  }
}

// Inputs 0 and 1 have these shapes, and each is saved if the other is wanted.
void product_backward(detail::Backward& back, Tensor dy, Shape of_a, Shape of_b, DType type,
                      const MatmulOptions& options) {
  if (dy.dtype() != type) dy = cast(dy, type);
  if (of_b.rank() == 1) {
    of_b.push_back(1);
    dy = unsqueeze(dy, -1);
  }
  if (of_a.rank() == 1) {
    of_a = {1, of_a[0]};
    dy = unsqueeze(dy, -2);
  }
  const auto give = [&](std::size_t input, const Shape& shape, const Tensor& left,
                        const Tensor& right) {
    back.give_when_due(input, [=](detail::Backward& then) {
      give_product(then, input, shape, left, right, options);
    });
  };
  if (back.wants(0)) give(0, of_a, dy, transpose(detail::reshaped(back.nearby(1), of_b)));
  if (!back.wants(1)) return;
  Tensor a = detail::reshaped(back.nearby(0), of_a);
  if (of_b.rank() == 2) {  // One product sums over all the batches.
    a = detail::reshaped(a, detail::as_rows(of_a));
    dy = detail::reshaped(dy, detail::as_rows(dy.shape()));
  }
  give(1, of_b, transpose(a), dy);
}

Tensor traced_matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options,
                     const Into& out) {
  if (auto y = detail::try_float8_product("matmul", a, b, {}, options, out)) return *std::move(y);
  detail::TracedOp op("matmul", {a, b, options.beta != 0 ? out.tensor() : Tensor()}, {out.tensor()},
                      {detail::if_traced(b, a), detail::if_traced(a, b)});
  Tensor y = matmul(a, b, options, out);
  op.finish(
      {y}, {},
      [options, of_a = a.shape(), of_b = b.shape(), type = a.dtype()](detail::Backward& back) {
        product_backward(back, back.output_gradient(), of_a, of_b, type,
                         {.alpha = options.alpha, .tf32 = options.tf32});
        if (back.wants(2))
          back.give(2, options.beta == 1 ? back.output_gradient()
                                         : back.output_gradient() * options.beta);
      });
  return y;
}

Tensor traced_linear(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     Activation activation, const Into& out) {
  const Tensor right = weight.defined() && weight.rank() == 2 ? transpose(weight) : Tensor();
  const bool is_plain = activation == Activation::none;
  if (auto y = right.defined()
                   ? detail::try_float8_product(
                         "linear", x, right, bias,
                         {.dtype = out.tensor().defined() ? std::optional(out.tensor().dtype())
                                                          : std::nullopt},
                         is_plain ? out : Into())
                   : std::nullopt)
    return is_plain ? *std::move(y) : detail::activate(*y, activation, out);
  // Its gradient needs the product itself.
  if (activation == Activation::gelu &&
      std::ranges::any_of(Tensors{x, weight, bias}, detail::is_traced)) {
    const Into like = out.tensor().defined() ? into(empty_like(out.tensor())) : Into{};
    return gelu(linear(x, weight, bias, Activation::none, like), out);
  }
  detail::TracedOp op("linear", {x, right, bias}, {out.tensor()},
                      {detail::if_traced(right, x), detail::if_traced(x, right)});
  Tensor y = linear(x, weight, bias, activation, out);
  op.finish({y}, {activation == Activation::none ? Tensor() : y},
            [activation, of_x = x.shape(), of_right = right.shape(),
             type = x.dtype()](detail::Backward& back) {
              Tensor dy = back.output_gradient();
              if (activation == Activation::relu) dy = relu_grad(dy, back.saved(2));
              if (activation == Activation::sigmoid) dy = sigmoid_grad(dy, back.saved(2));
              product_backward(back, dy, of_x, of_right, type, {});
              back.give(2, dy);
            });
  return y;
}

}  // namespace

Tensor detail::activate(const Tensor& x, Activation activation, const Into& out) {
  return activation == Activation::relu   ? relu(x, out)
         : activation == Activation::gelu ? gelu(x, out)
                                          : sigmoid(x, out);
}

Tensor matmul(const Tensor& a, const Tensor& b, const Into& out) {
  return matmul(a, b, MatmulOptions{}, out);
}

Tensor matmul(const Tensor& a, const Tensor& b, const MatmulOptions& options, const Into& out) {
  if (detail::any_on_group(a, b, out)) {
    const Call call("matmul", {&a, &b, detail::if_defined(out)}, detail::or_on_group);
    checked_product(call, a, b, options, out);
    return matmul_on_group(call, a, b, options, result_type(call, a.dtype(), options, out), out);
  }
  if (detail::is_tracing()) return traced_matmul(a, b, options, out);
  return product(Call("matmul", {&a, &b}, {&out}), a, b, {}, detail::op::Epilogue::none, options,
                 out);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Activation activation,
              const Into& out) {
  if (detail::any_on_group(x, weight, bias, out)) {
    const Call call("linear", {&x, &weight, detail::if_defined(bias), detail::if_defined(out)},
                    detail::or_on_group);
    check_linear(call, x, weight, bias);
    call.require_floating(x);
    call.require_same_type(x, weight);
    if (out.tensor().defined()) checked_product(call, x, transpose(weight), {}, out);
    return linear_on_group(call, x, weight, bias, activation, out);
  }
  if (detail::is_tracing()) return traced_linear(x, weight, bias, activation, out);
  const Call call("linear", {&x, &weight, detail::if_defined(bias)}, {&out});
  check_linear(call, x, weight, bias);
  using detail::op::Epilogue;
  const Epilogue epilogue = activation == Activation::relu   ? Epilogue::relu
                            : activation == Activation::gelu ? Epilogue::gelu
                                                             : Epilogue::none;
  Tensor y = product(call, x, transpose(weight), bias, epilogue, {}, out);
  if (activation == Activation::sigmoid) {
    detail::map<detail::kernels::formula::Sigmoid>("linear", into(y), y);
  }
  return y;
}

}  // namespace troupe
