// Every op's gradient rule, against finite differences. tests/scripts/differentiated_ops.sh checks
// that none is left out.
#include "support/array.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(Rules);

class RuleCheck {
 public:
  explicit RuleCheck(const Worker& worker) : worker(worker), cases_(worker, 16) {}

  /// The inputs have these shapes, any strides, and values from 0.2 to 2 with either sign.
  void operator()(const char* what, const std::vector<Sizes>& shapes,
                  Tensor (*function)(const Tensors&)) {
    Tensors inputs;
    for (const Sizes& sizes : shapes) {
      Array array = cases_.values(sizes, DType::f64, 0.2, 2);
      for (double& value : array.values) value *= cases_.one_in(2) ? -1 : 1;
      inputs.push_back(cases_.place(array, DType::f64));
    }
    EXPECT_NO_THROW(check_gradients(function, inputs, {.most_elements = 12})) << what;
    // check_gradients passes contiguous copies, and gives each element of the result its own
    // weight.
    const auto spelled_out = [&](const Tensors& x) {
      const Tensor y = function(x);
      return y * fill_(y.worker().empty(y.shape(), y.dtype()), 1);
    };
    Tensors copies;
    for (const Tensor& input : inputs) copies.push_back(clone(input));
    const Tensors wanted = value_and_grad(spelled_out, copies).gradients;
    const Tensors got = value_and_grad(function, inputs).gradients;
    for (std::size_t i = 0; i < got.size(); ++i)
      EXPECT_TRUE(matches(got[i], download(wanted[i]), {1e-9, 1e-9})) << what << ", input " << i;
  }

  Worker worker;

 private:
  Cases cases_;
};

#define RULE(expression, ...)                         \
  check(#expression, std::vector<Sizes>{__VA_ARGS__}, \
        [](const Tensors& x) -> Tensor { return expression; })

Tensor indices(const Tensor& beside, const std::vector<int>& values) {
  return vector_on<int>(beside.worker(), values);
}

TEST_P(Rules, ElementwiseOpsOfOneArgument) {
  RuleCheck check(worker());
  const Sizes any{3, 5};
  RULE(neg(x[0]), any);
  RULE(abs(x[0]), any);
  RULE(exp(x[0]), any);
  RULE(log(abs(x[0])), any);
  RULE(log_floored(x[0]), any);
  RULE(sqrt(abs(x[0])), any);
  RULE(rsqrt(abs(x[0])), any);
  RULE(sin(x[0]), any);
  RULE(cos(x[0]), any);
  RULE(erf(x[0]), any);
  RULE(relu(x[0]), any);
  RULE(sigmoid(x[0]), any);
  RULE(tanh(x[0]), any);
  RULE(gelu(x[0]), any);
  RULE(exact_gelu(x[0]), any);
  RULE(silu(x[0]), any);
  RULE(log1p(abs(x[0])) + expm1(x[0]) + reciprocal(x[0]), any);
  RULE(leaky_relu(x[0], 0.3) + elu(x[0], 2), any);
  RULE(softplus(x[0], 2, 3), any);
  RULE(hardswish(x[0] * 2), any);
  RULE((sign(x[0]) + floor(x[0]) + ceil(x[0]) + round(x[0]) + trunc(x[0])) * x[0], any);
}

TEST_P(Rules, ElementwiseOpsThatBroadcast) {
  RuleCheck check(worker());
  const Sizes whole{2, 3, 4}, row{4}, column{3, 1}, scalar{};
  RULE(add(x[0], x[1]), whole, column);
  RULE(sub(x[0], x[1]), row, column);
  RULE(mul(x[0], x[1]), whole, scalar);
  RULE(div(x[0], x[1]), row, whole);
  RULE((3 - x[0]) / 2 * -0.5 + 2 / x[0], whole);
  RULE(axpby(x[0], x[1], x[2], x[3]), scalar, whole, column, row);
  RULE(axpby(2, x[0], -3, x[1]), whole, whole);
  RULE(maximum(x[0], x[1]), whole, row);
  RULE(minimum(x[0], x[1]), column, row);
  RULE(clamp(x[0], x[1], x[2]), whole, row, column);
  RULE(clamp(x[0], -1, 1), whole);
  RULE(pow(abs(x[0]), x[1]), whole, row);
  RULE(pow(x[0], 3) + pow(2, x[0]) + pow(x[0], 0), row);
  RULE(where(x[0] > 0, x[1], x[2]), whole, row, column);
  RULE(masked_fill(x[0], x[1] > 0, x[2]), whole, row, scalar);
  RULE(remainder(x[0], x[1]) + (floor_divide(x[0], x[1]) * x[0]), whole, column);
  RULE(add_(clone(x[0]), x[1]), whole, row);
  RULE(sub_(clone(x[0]), x[1]), whole, whole);
  RULE(mul_(clone(x[0]), x[1]), whole, column);
  RULE(div_(clone(x[0]), x[1]), whole, row);
  RULE(x[0] * x[0] + x[0], whole);
}

TEST_P(Rules, ViewsAndCopies) {
  RuleCheck check(worker());
  const Sizes whole{2, 3, 4};
  RULE(x[0], whole);
  RULE(slice(x[0], 2, 1, 4, 2), whole);
  RULE(select(x[0], 1, 2), whole);
  RULE(reshape(contiguous(x[0]), {6, 4}), whole);
  RULE(exp(permute(x[0], {2, 0, 1})), whole);
  RULE(contiguous(transpose(exp(x[0]))), whole);
  RULE(broadcast_to(unsqueeze(x[0], 1), {2, 5, 3, 4}), whole);
  RULE(squeeze(x[0], 1), {2, 1, 4});
  RULE(split(x[0], 2, 2)[0] * split(x[0], 2, 2)[1], whole);
  RULE(storage_view(exp(x[0])), whole);
  RULE(cast(clone(x[0]), DType::f64), whole);
  RULE(copy_(empty_like(x[0]), x[1]), whole, {3, 1});
  RULE(fill_(exp(x[0]), 2) * x[0], whole);
  RULE(concatenate({x[0], x[1], x[0]}, 1), whole, {2, 1, 4});
  RULE(concatenate({x[0], x[1]}, 1), whole, {2, 0, 4});
}

TEST_P(Rules, Arranging) {
  RuleCheck check(worker());
  const Sizes whole{2, 3, 4};
  RULE(reshape_or_copy(transpose(x[0]), {-1}), whole);
  RULE(stack({x[0], x[1], x[0]}, -2), whole, whole);
  RULE(flip(x[0], {0, 2}), whole);
  RULE(roll(x[0], {1, -5}, {1, 2}) * roll(x[0], {7}), whole);
  RULE(repeat(x[0], {2, 1, 3, 2}), whole);
  RULE(pad(x[0], {1, -1, 0, 2}, Padding::constant, 3), whole);
  RULE(pad(x[0], {3, 1, 0, 2}, Padding::reflect), whole);
  RULE(pad(x[0], {5, 1}, Padding::replicate), whole);
  RULE(tril(x[0], 1) * triu(x[0], -1), whole);
}

TEST_P(Rules, Reductions) {
  RuleCheck check(worker());
  const Sizes whole{2, 3, 4};
  RULE(sum(x[0]), whole);
  RULE(sum(x[0], 1), whole);
  RULE(mean(x[0]), whole);
  RULE(mean(x[0], keep(-1)) * x[0], whole);
  RULE(norm(x[0]), whole);
  RULE(norm(x[0], 0), whole);
  RULE(cumsum(x[0], 1), whole);
  RULE(cumsum(x[0]), whole);
  RULE(max(x[0]), whole);
  RULE(max(x[0], 1), whole);
  RULE(min(x[0], keep(0)), whole);
  RULE(max_with_position(x[0], -1).values, whole);
  RULE(top_k(x[0], 2, 1).values, whole);
  RULE(top_k(x[0], 3).values, whole);
  RULE(sum(x[0], {0, 2}) * max(x[0], {2, 0}) * norm(x[0], {0, -1}), whole);
  RULE(var(x[0], {0, 2}) * stddev(x[0], keep({0, 2}), 0), whole);
  RULE(logsumexp(x[0], 1) * logsumexp(x[0]), whole);
  RULE(sort(x[0], 1).values * sort(x[0], -1, true).values, whole);
}

TEST_P(Rules, Products) {
  RuleCheck check(worker());
  RULE(matmul(x[0], x[1]), {3, 4}, {4, 2});
  RULE(matmul(x[0], x[1]), {4}, {4});
  RULE(matmul(x[0], x[1]), {4}, {2, 4, 3});
  RULE(matmul(x[0], x[1]), {2, 3, 4}, {4});
  RULE(matmul(x[0], x[1]), {2, 3, 4}, {4, 2});
  RULE(matmul(x[0], x[1]), {2, 1, 3, 4}, {3, 4, 2});
  RULE(matmul(x[0], transpose(x[0])), {3, 4});
  RULE(matmul(x[0], x[1]), {3, 0}, {0, 2});
  RULE(matmul(x[0], x[1], {.alpha = 2, .beta = -3}, into(clone(x[2]))), {3, 4}, {4, 2}, {3, 2});
  RULE(einsum("bij,bkj,kk->ib", {x[0], x[1], x[2]}), {2, 3, 4}, {2, 5, 4}, {5, 5});
  RULE(linear(x[0], x[1]), {4}, {2, 4});
  RULE(linear(x[0], transpose(x[1]), x[2]), {2, 3, 4}, {4, 5}, {5});
  RULE(linear(x[0], x[1], x[2], Activation::relu), {3, 4}, {5, 4}, {5});
  RULE(linear(x[0], x[1], x[2], Activation::gelu), {3, 4}, {5, 4}, {5});
  RULE(linear(x[0], x[1], x[2], Activation::sigmoid), {3, 4}, {5, 4}, {5});
}

Tensor descended(const Tensors& x) {
  const Tensor weights = clone(x[0]), velocity = clone(x[1]);
  sgd_(weights, velocity, x[2], x[3], 0.9);
  return weights * velocity;
}

TEST_P(Rules, LayersAndLosses) {
  RuleCheck check(worker());
  const Sizes rows{3, 5}, row{5};
  RULE(softmax(x[0]), rows);
  RULE(log_softmax(transpose(x[0])), rows);
  RULE(layer_norm(x[0], x[1], x[2]), {2, 3, 5}, row, row);
  RULE(layer_norm(x[0]), rows);
  RULE(layer_norm(x[0], x[1], x[1]) + layer_norm(x[0], {}, x[1]), rows, row);
  RULE(rms_norm(x[0], x[1], 0.1), rows, row);
  RULE(cross_entropy(x[0], indices(x[0], {4, 0, 2})).loss, rows);
  RULE(linear_cross_entropy(x[0], x[1], indices(x[0], {1, -1, 2}),
                            {.ignore = -1, .logits_bytes = 48}),
       rows, rows);
  RULE(mean(cross_entropy(x[0], indices(x[0], {4, -1, 2}), {.scale = 3, .ignore = -1}).loss), rows);
  RULE(cross_entropy(x[0], indices(x[0], {4, -1, 2}), {1, -1, exp(x[1]), 0.2, LossReduction::mean})
           .loss,
       rows, row);
  RULE(mse_loss(x[0], x[1], LossReduction::mean), rows, rows);
  RULE(binary_cross_entropy_with_logits(x[0], sigmoid(x[1]), {x[2], x[2] * 2}), rows, rows, row);
  RULE(descended(x), row, row, row, Sizes{});
  const auto dropped = [](const Tensors& x) { return dropout(x[0], 0.4).y; };
  EXPECT_NO_THROW(check_gradients(dropped, {worker().random({4, 8}, Normal{}, DType::f64)}));
}

TEST_P(Rules, Images) {
  RuleCheck check(worker());
  const Sizes images{2, 4, 5, 6}, signals{2, 4, 7}, channels{4};
  RULE(conv2d(x[0], x[1], x[2], {2, 1}, 1, {1, 2}), images, {4, 4, 3, 2}, channels);
  RULE(conv1d(x[0], x[1], {}, 1, ConvPadding::same(), 1, 2), signals, {2, 2, 4});
  RULE(conv_transpose2d(x[0], x[1], x[2], 2, 1, {1, 0}, 4), images, {4, 1, 2, 3}, channels);
  RULE(conv_transpose1d(x[0], x[1], {}, 3), signals, {4, 5, 2});
  RULE(max_pool2d(x[0], 3, 2, 1, 1, true) + adaptive_max_pool2d(x[0], {3, 4}), images);
  RULE(max_pool1d(x[0], 2, 1, 0, 2) + adaptive_max_pool1d(x[0], 5), signals);
  RULE(avg_pool2d(x[0], 2) + adaptive_avg_pool2d(x[0], {2, 3}) + adaptive_avg_pool2d(x[0], 1),
       images);
  RULE(avg_pool1d(x[0], 3, 2, 1, false, false) + adaptive_avg_pool1d(x[0], 4), signals);
  RULE(interpolate(x[0], {.size = {9, 4}, .mode = Interpolation::cubic}), images);
  RULE(batch_norm(x[0], {}, {}, x[1], x[2], /*training=*/true), images, channels, channels);
  RULE(batch_norm(x[0], x[1], exp(x[1]), x[2]), signals, channels, channels);
  RULE(group_norm(conv2d(x[0], x[1]), 2, x[2], x[2]), images, {4, 4, 1, 1}, channels);
}

TEST_P(Rules, Indexing) {
  RuleCheck check(worker());
  const Sizes table{4, 3};
  RULE(gather_rows(x[0], reshape(indices(x[0], {3, 0, 3, 3}), {2, 2})), table);
  RULE(matmul(gather_rows(x[0], indices(x[0], {1, 1})), transpose(x[0])), table);
  RULE(scatter_add_rows_(clone(x[0]), indices(x[0], {2, 0, 2}), x[1]), table, {3, 3});
  RULE(scatter_rows_(clone(x[0]), indices(x[0], {2, 0, 2}), x[1]), table, {3, 3});
  RULE(gather(x[0], 1, reshape(indices(x[0], {2, 2, 0, 1}), {2, 2})), table);
  RULE(scatter_add(x[0], 0, reshape(indices(x[0], {3, 1, 3, 0}), {2, 2}), x[1]), table, {3, 2});
  RULE(index_select(x[0], 1, indices(x[0], {2, 0, 2, 2})), table);
  RULE(index_by(x[0], {indices(x[0], {-1, 0, 3}), indices(x[0], {1})}), table);
  RULE(index_put_(clone(x[0]), {indices(x[0], {-1, 2})}, x[1], 1), table, {4, 2});
  RULE(expand_frames(x[0], 2), table);
  RULE(rearrange_frames(x[0], 2), {2, 6});
}

TEST_P(Rules, AttentionAndRotary) {
  RuleCheck check(worker());
  const Sizes queries{2, 3, 4, 6}, keys{2, 5, 2, 6}, packed{7, 2, 4};
  RULE(attention(x[0], x[1], x[2], {.causal = true}), queries, keys, keys);
  RULE(attention(x[0], x[1], x[1], {.scale = 0.3, .key_lengths = indices(x[0], {0, 4})}), queries,
       keys);
  RULE(attention_with_log_sums(x[0], x[0], x[0], {.starts = indices(x[0], {0, 3, 6})}).y, packed);
  RULE(attention(select(x[0], 2, 0), select(x[0], 2, 1), select(x[0], 2, 2)), {2, 3, 3, 2, 4});
  RULE(attention(x[0], x[1], x[1], {.causal = true, .window = 2, .soft_cap = 1, .bias = x[2]}),
       queries, keys, {4, 1, 5});
  RULE(attention(x[0], x[0], x[0],
                 {.starts = indices(x[0], {0, 3, 6}), .bias = x[1], .mask = x[1] > -1}),
       packed, {7, 7});
  RULE(pool_sequences(x[0], indices(x[0], {0, 0, 3, 4, 4, 6})), packed);
  RULE(pool_sequences(x[0], indices(x[0], {0, 0, 3, 4, 4, 6}), Pooling::max), packed);
  RULE(pool_sequences(x[0], indices(x[0], {0, 0, 3, 3, 7}), Pooling::first), packed);
  RULE(pool_sequences(x[0], indices(x[0], {0, 3, 3, 6, 6}), Pooling::last), packed);
  RULE(rotary(x[0], indices(x[0], {0, 7, 2})), queries);
  RULE(rotary(x[0], x[1]), queries, {3});
  RULE(rotary(x[0], x[1], {.interleaved = true, .frequencies = x[2]}), queries, {2, 3}, {3});
}

#undef RULE

}  // namespace
}  // namespace troupe::test
