// A placement has a letter for each input: `r` for replicated, or the number of its split axis.
#include "support/group_ops.hpp"

namespace troupe::test {
namespace {

struct GroupInput {
  Shape shape;
  /// If it is not 0, they are integers below this.
  std::int64_t limit = 0;
};

struct GroupOp {
  const char* name;
  std::vector<GroupInput> inputs;
  /// Those that it may not refuse.
  const char* placements;
  std::function<Tensor(const Tensors&)> function;
};

Tensor as_real(const Tensor& x) { return cast(x, DType::f64); }
// Few values, so that there are ties.
Tensor tied(const Tensor& x) { return x - stop_gradient(x) + as_real(cast(x * 2, DType::i64)); }

Tensor with_own_rule(const Tensors& x) {
  // The rule is not linear, so it has to see the whole output gradient.
  const auto rule = [](const Tensors& dy, const Tensors& in, const Tensors& /*outputs*/) {
    return Tensors{matmul(tanh(dy[0]), transpose(in[1])), matmul(transpose(in[0]), tanh(dy[0]))};
  };
  return with_gradient([](const Tensors& in) { return Tensors{matmul(in[0], in[1])}; }, rule, x)[0];
}

Tensor drawn_for(const Tensor& x, const std::function<Tensor(const Tensor&, Generator*)>& draw) {
  Generator generator{.seed = 5};
  return draw(x, &generator);
}

// clang-format off
const std::vector<GroupOp>& group_ops() {
  using X = const Tensors&;
  const GroupInput cube{{2, 5, 6}}, matrix{{5, 6}}, row{{6}}, heads{{2, 3, 4, 2}};
  static const std::vector<GroupOp> all{
    {"arithmetic", {cube, {{5, 1}}, row}, "rrr 0rr 10r r0r 2r0 rr0", [](X x) { return (x[0] * x[1]) + tanh(x[2]); }},
    {"where", {matrix, matrix}, "00 r1", [](X x) { return where(x[0] > x[1], x[0], 0.5); }},
    {"in place", {matrix, row}, "rr 0r 10 1r", [](X x) { const Tensor y = exp(x[0]); mul_(slice(y, 1, 1, 5), slice(x[1], 0, 1, 5)); return y; }},
    {"copy", {matrix, row}, "rr 0r 10", [](X x) { const Tensor y = clone(x[0]); copy_(slice(y, 0, 1, 3), x[1]); fill_(slice(y, 1, 2, 4), 3); return y; }},
    {"slice", {cube}, "r 0 1", [](X x) { return slice(slice(x[0], 1, 1, 5, 2), 2, 1, 6, 3); }},
    {"select", {cube}, "r 0 2", [](X x) { return squeeze(unsqueeze(select(x[0], 1, 3), 1), 1); }},
    {"permute", {cube}, "r 0 1 2", [](X x) { return transpose(permute(x[0], {-1, 0, 1})); }},
    {"merge", {cube}, "r 0 1 2", [](X x) { return reshape(x[0], {-1}); }},
    {"merge and cut", {cube}, "r 0 1 2", [](X x) { return reshape(reshape(x[0], {60}), {2, 5, 1, 6}); }},
    {"regroup", {cube}, "r 0", [](X x) { return reshape(x[0], {4, 5, 3}); }},
    {"broadcast", {{{5, 1}}}, "r 0", [](X x) { return broadcast_to(x[0], {2, 5, 3}); }},
    {"concatenate", {matrix, {{2, 6}}}, "rr 00 11 1r", [](X x) { return concatenate({x[0], x[1], x[0]}); }},
    {"replicate", {cube}, "r 0 1 2", [](X x) { return replicate(x[0], x[0].group()); }},
    {"distribute", {cube}, "r 0 1 2", [](X x) { return distribute(x[0], x[0].group(), {2, 2, {2, 4}}); }},
    {"matmul", {cube, {{6, 4}}}, "rr 0r 1r 2r 20 r0 r1", [](X x) { return matmul(x[0], x[1]); }},
    {"batched", {{{1, 5, 6}}, {{2, 6, 3}}}, "r0 21 r2", [](X x) { return matmul(x[0], x[1]); }},
    {"vectors", {row, {{2, 6, 3}}, {{3}}}, "r0r 01r r20", [](X x) { return matmul(matmul(x[0], x[1]), x[2]); }},
    {"square", {{{4, 4}}}, "r", [](X x) { return matmul(x[0], x[0]); }},
    {"accumulate", {matrix, {{6, 4}}, {{5, 4}}}, "10r 100 r11", [](X x) { return matmul(x[0], x[1], {.alpha = 2, .beta = 3}, into(clone(x[2]))); }},
    {"linear", {cube, {{4, 6}}, {{4}}}, "rrr 0rr r00 r0r 21r r1r", [](X x) { return linear(x[0], x[1], x[2], Activation::gelu); }},
    {"block", {matrix, {{4, 6}}, {{6, 4}}}, "r01", [](X x) { return x[0] + linear(relu(linear(layer_norm(x[0]), x[1])), x[2]); }},
    {"sums", {cube}, "r 0 1 2", [](X x) { return sum(mean(x[0], keep(0)), -2) * sum(x[0]) * mean(x[0]); }},
    {"norms", {cube}, "r 0 1 2", [](X x) { return norm(x[0], 1) + norm(x[0]); }},
    {"counts", {cube}, "r 0 1 2", [](X x) { return as_real(sum(x[0] > 0, 2)); }},
    {"extremes", {cube}, "r 0 1 2", [](X x) { return max(tied(x[0]), 2) + min(tied(x[0])) + max(tied(x[0])); }},
    {"positions", {cube}, "r 0 1 2", [](X x) { return as_real(argmin(tied(x[0]), keep(2)) + (100 * argmax(x[0])) + argmax(tied(x[0]))); }},
    {"top_k", {cube}, "r 0 1 2", [](X x) { const Ranked best = top_k(tied(x[0]), 4); return best.values + as_real(best.positions); }},
    {"several axes", {cube}, "r 0 1 2", [](X x) { return unsqueeze(sum(x[0], {0, 2}), 1) * max(x[0], keep({0, 2})) * mean(x[0], keep(Axes::all())); }},
    {"statistics", {cube}, "r 0 1 2", [](X x) { return var(x[0], {0, 2}) + stddev(x[0]) + logsumexp(x[0], {2, 0}) + as_real(any(x[0] > 1, {0, 2})); }},
    {"sort", {cube}, "r 0 1", [](X x) { return sort(x[0]).values + as_real(argsort(tied(x[0]), -1, true)); }},
    {"gather", {cube, {{2, 5, 3}, 6}}, "rr 00 1r r1", [](X x) { return scatter_add(x[0], 2, x[1], gather(x[0], 2, x[1])); }},
    {"index_select", {cube, {{4}, 5}}, "rr 0r 2r", [](X x) { return index_select(x[0], 1, x[1]) * index_by(x[0], {-x[1]}, 1); }},
    {"arrange", {cube}, "r 0", [](X x) { return pad(repeat(roll(flip(x[0], {1}), {2}, {2}), {1, 2, 1}), {1, 2}, Padding::reflect); }},
    {"triangles", {matrix}, "r 0 1", [](X x) { return stack({tril(x[0]), triu(x[0], 1)}, 1); }},
    {"einsum", {cube, {{4, 6}}}, "rr 0r 21 r0", [](X x) { return einsum("bij,kj->kbi", x); }},
    {"top_k of columns", {cube}, "1", [](X x) { return top_k(x[0], 2, 1).values; }},
    {"cumsum", {matrix}, "r 0", [](X x) { return cumsum(x[0]); }},
    {"softmax", {matrix}, "r 0 1", [](X x) { return softmax(x[0]) + log_softmax(x[0] * 300); }},
    {"layer_norm", {matrix, row, row}, "rrr 0rr 100 1rr r0r", [](X x) { return layer_norm(x[0], x[1], x[2]) + rms_norm(x[0], x[1]); }},
    {"cross_entropy", {cube, {{2, 5}, 6}}, "rr 00 1r 2r", [](X x) { return cross_entropy(x[0], x[1], {.ignore = 2}).loss; }},
    {"its gradient", {matrix, {{5}, 6}}, "0r 1r", [](X x) { return cross_entropy(stop_gradient(x[0]), x[1], {.scale = 0.25}).gradient; }},
    {"gather_rows", {{{6, 2, 3}}, {{2, 4}, 6}}, "rr 0r 1r 2r r0 r1", [](X x) { return gather_rows(x[0], x[1]); }},
    {"scatter_add_rows_", {{{6, 4}}, {{7}, 6}, {{7, 4}}}, "rrr 0rr 1r1 1rr", [](X x) { return scatter_add_rows_(clone(x[0]), x[1], x[2]); }},
    {"scatter_rows_", {{{6, 4}}, {{7}, 6}, {{7, 4}}}, "rrr 1r1", [](X x) { return scatter_rows_(clone(x[0]), x[1], x[2]); }},
    {"one_hot", {{{5}, 3}}, "r 0", [](X x) { return as_real(one_hot(x[0], 3)); }},
    {"frames", {matrix}, "r", [](X x) { return rearrange_frames(expand_frames(x[0], 1), 3); }},
    {"pool", {matrix}, "r 1", [](X x) { return pool_sequences(x[0], x[0].group().arange(0, 5, 2)); }},
    {"rotary", {heads, {{3}, 9}}, "rr 0r 10 2r", [](X x) { return rotary(x[0], x[1]); }},
    {"attention", {heads, heads, {{2}, 4}}, "rrr 000 0rr 22r 2rr r2r", [](X x) { return attention(x[0], x[1], sin(x[1]), {.causal = true, .key_lengths = x[2]}); }},
    {"bias and mask", {heads, {{4, 1, 3}}, {{2, 1, 3, 3}, 3}}, "rrr 0r0 0rr 20r 2rr", [](X x) { return attention(x[0], x[0], x[0], {.bias = x[1], .mask = x[2] > 0}); }},
    {"attention's dropout", {heads}, "r 0 2", [](X x) { return drawn_for(x[0], [](const Tensor& y, Generator* own) { return attention(y, y, y, {.dropout = 0.4, .generator = own}); }); }},
    {"conv2d", {heads, {{4, 3, 2, 1}}, {{4}}}, "rrr 0rr r00 r0r 11r 1rr", [](X x) { return relu(conv2d(x[0], x[1], x[2], 1, 1)); }},
    {"conv_transpose1d", {cube, {{5, 2, 3}}}, "rr 0r 10 r1", [](X x) { return conv_transpose1d(x[0], x[1], {}, 2); }},
    {"pooling", {heads}, "r 0 1", [](X x) { return interpolate(max_pool2d(x[0], 2), {.scale_factor = {2}}) + adaptive_avg_pool2d(x[0], 1); }},
    {"batch_norm", {heads, {{3}}}, "rr 0r 10 2r", [](X x) { const Tensor running = clone(stop_gradient(x[1])); const Tensor y = batch_norm(x[0], running, exp(running), x[1], x[1], true); return y + reshape(running, {3, 1, 1}); }},
    {"group_norm", {{{2, 6, 3}}, row}, "rr 0r 2r", [](X x) { return group_norm(x[0], 3, x[1]); }},
    {"smoothed labels", {cube, {{2, 5}, 6}, row}, "rrr 00r 2rr 2r0", [](X x) { return cross_entropy(x[0], x[1], {1, 2, exp(x[2]), 0.1, LossReduction::mean}).loss; }},
    {"shared keys", {heads, {{2, 5, 2, 2}}}, "0r r2", [](X x) { return attention(x[0], x[1], x[1]); }},
    {"one key head", {heads, {{2, 5, 1, 2}}}, "0r", [](X x) { return attention(x[0], x[1], x[1]); }},
    {"packed", {{{5, 4, 2}}}, "r 1", [](X x) { const Tensor y = stop_gradient(x[0]); return attention_with_log_sums(y, y, y, {.starts = y.group().arange(0, 6, 5)}).log_sums; }},
    {"with_gradient", {matrix, {{6, 4}}}, "rr 10 0r r1", with_own_rule},
    {"recompute", {matrix, {{6, 4}}}, "10 r1", [](X x) { return recompute([&] { return sin(matmul(exp(x[0]), x[1])); }); }},
    {"dropout", {cube}, "r 0 1 2", [](X x) { return drawn_for(x[0], [](const Tensor& y, Generator* own) { return dropout(transpose(y), 0.4, own).y; }); }},
    {"random_", {cube}, "r 0 1 2", [](X x) { return drawn_for(x[0], [](const Tensor& y, Generator* own) { return random_(transpose(empty_like(y)), Normal{}, own); }); }},
    {"sample", {matrix}, "r 0 1", [](X x) { return drawn_for(x[0], [](const Tensor& y, Generator* own) { const Tensor first = sample(y, {}, own); return as_real(first + (10 * sample(y, {.top_k = 3}, own))); }); }},
    {"sgd_", {matrix, matrix}, "rr 0r 11", [](X x) { const Tensor y = clone(stop_gradient(x[0])); sgd_(y, fill_(empty_like(y), 1), stop_gradient(x[1]), 0.5, 0.9); return y; }},
    {"arange_", {row}, "r 0", [](X x) { return arange_(empty_like(x[0]), 3, 2); }},
  };
  return all;
}
// clang-format on

std::vector<std::string> all_placements(const std::vector<GroupInput>& inputs) {
  std::vector<std::string> all{""};
  for (const GroupInput& input : inputs) {
    for (const std::string& start : std::exchange(all, {})) {
      for (const char letter : std::string("r0123").substr(0, input.shape.rank() + 1))
        all.push_back(start + letter);
    }
  }
  return all;
}

// The result, and the gradients of its weighted sum.
Tensors value_and_gradients(const GroupOp& op, const Tensors& inputs) {
  Tensors floating;
  for (const Tensor& x : inputs) {
    if (is_floating(x.dtype())) floating.push_back(x);
  }
  Tensor result;
  const auto weighted = [&](const Tensors& traced) {
    Tensors all = inputs;
    auto next = traced.begin();
    for (Tensor& x : all) x = is_floating(x.dtype()) ? *next++ : x;
    const Tensor y = op.function(all);
    result = stop_gradient(y);
    return y * cos(reshape(y.group().arange(0, y.count(), 1, DType::f64), y.shape()));
  };
  auto [value, results] = value_and_grad(weighted, floating);
  for (std::size_t i = 0; i < results.size(); ++i)
    EXPECT_EQ(results[i].split_axis(), floating[i].split_axis());
  results.insert(results.end(), {value, result});
  return results;
}

Array values_in(const Tensor& x) {
  return {Sizes(x.shape().begin(), x.shape().end()), x.download<double>().get()};
}

void check_placement(const GroupOp& op, const Tensors& plain, const Tensors& wanted,
                     const Group& group, const std::string& letters,
                     const GroupOpsOptions& options) {
  Tensors inputs;
  for (const Tensor& x : plain) {
    const int axis = letters[inputs.size()] - '0';
    if (axis >= x.rank()) {
      inputs.push_back(replicate(x, group));
      continue;
    }
    const std::int64_t size = x.size(axis);
    const bool has_sections = options.in_sections && size % 2 == 0;
    inputs.push_back(
        distribute(x, group, {axis, 1, has_sections ? Sizes{size / 2, size / 2} : Sizes{}}));
  }
  const auto function = [&](const Tensors& x) { return value_and_gradients(op, x); };
  const RecordedFunction recorded(function);
  if (options.recorded) recorded(inputs);
  const Tensors got = options.recorded ? recorded(inputs) : function(inputs);
  for (std::size_t i = 0; i < got.size(); ++i) {
    const Array expected = values_in(wanted[i]);
    EXPECT_TRUE(matches(values_in(got[i]), expected, {1e-9, 1e-9})) << "result " << i;
    for (const Tensor& copy : got[i].split_axis() ? Tensors{} : got[i].parts())
      EXPECT_TRUE(matches(values_in(copy), expected, {1e-9, 1e-9})) << "a copy of result " << i;
  }
}

}  // namespace

void check_ops_on(const Group& group, const GroupOpsOptions& options) {
  const Worker worker = group.workers()[0];
  for (const GroupOp& op : group_ops()) {
    Generator generator{.seed = 1};
    Tensors plain;
    for (const auto& [shape, limit] : op.inputs) {
      const Uniform range{limit != 0 ? 0 : -1.5, limit != 0 ? static_cast<double>(limit) : 1.5};
      const Tensor x = worker.random(shape, range, DType::f64, &generator);
      plain.push_back(limit != 0 ? cast(x, DType::i32) : x);
    }
    const Tensors wanted = value_and_gradients(op, plain);
    for (const std::string& letters : all_placements(op.inputs)) {
      SCOPED_TRACE(std::string(op.name) + " on " + letters);
      const bool is_promised = std::string_view(op.placements).find(letters) != std::string::npos;
      if (!is_promised && !options.tries_all) continue;
      try {
        check_placement(op, plain, wanted, group, letters, options);
      } catch (const Error& error) {
        EXPECT_FALSE(is_promised) << error.what();
        EXPECT_THAT(error.what(), testing::ContainsRegex("use replicate|distribute|place_like"));
      }
    }
  }
}

}  // namespace troupe::test
