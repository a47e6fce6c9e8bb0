// Most cases have about 50 million elements, which is several times the cache.
#include "op_cases.hpp"

namespace bench {
namespace {

using namespace troupe;
using Form = Input::Form;
using Values = Input::Values;
using Named = std::pair<const char*, Op>;

// clang-format off
#define OP(name, ...) Named{name, [](const Tensors& x, [[maybe_unused]] int n) { return Tensors{__VA_ARGS__}; }}
#define UNARY(name) OP(#name, name(x[0]))
#define BINARY(name) OP(#name, name(x[0], x[1]))
#define ALONG(name) OP(#name, name(x[0], n))
// clang-format on

std::string label_of(const Input& input) {
  constexpr std::array forms{"", " unaligned", " padded", " transposed", " permuted"};
  std::string label;
  for (const std::int64_t size : input.shape)
    label += (label.empty() ? "" : "x") + std::to_string(size);
  return label + forms.at(static_cast<std::size_t>(input.form));
}

Tensors in_8_bits(const Tensors& x, int /*n*/) {
  const Quantized a = quantize(x[0]), b = quantize(x[1]);
  return {scaled_matmul(a.values, transpose(b.values), a.scale, b.scale, {.dtype = x[0].dtype()})};
}

class CaseList {
 public:
  explicit CaseList(std::int64_t smaller) : smaller_(smaller) {
    add_elementwise();
    add_copies();
    add_arranging();
    add_row_ops();
    add_reductions();
    add_indexing();
    add_random();
    add_products();
    add_convolutions();
    add_image_ops();
  }

  std::vector<OpCase> cases;

 private:
  std::int64_t big(std::int64_t size) const { return std::max<std::int64_t>(size / smaller_, 4); }

  void put(const Named& op, std::vector<Input> inputs, int n = 0, const std::string& more = "",
           bool streams = false) {
    cases.push_back(
        {op.first, op.second, label_of(inputs[0]) + more, std::move(inputs), n, streams});
  }

  void add_maps(const std::vector<Named>& ops, const std::vector<Values>& arguments) {
    const Shape even{big(12'288), 4096}, odd{big(50'001), 1001};
    for (const Named& op : ops) {
      const auto all = [&](const Shape& shape, Form form) {
        std::vector<Input> inputs;
        inputs.reserve(arguments.size());
        for (const Values values : arguments) inputs.push_back({shape, form, values});
        return inputs;
      };
      put(op, all(even, Form::dense));
      put(op, all(odd, Form::unaligned));
      std::vector<Input> mixed = all(odd, arguments.size() == 1 ? Form::padded : Form::dense);
      if (arguments.size() > 1) mixed.back().form = Form::transposed;
      put(op, mixed, 0, arguments.size() > 1 ? " and transposed" : "");
    }
  }

  void add_elementwise() {
    using enum Input::Values;
    add_maps({UNARY(neg), UNARY(abs), UNARY(exp), UNARY(sin), UNARY(cos), UNARY(erf), UNARY(relu),
              UNARY(sigmoid), UNARY(tanh), UNARY(gelu), UNARY(exact_gelu), UNARY(silu),
              OP("clamp", clamp(x[0], -1, 1))},
             {real});
    add_maps({UNARY(sign), UNARY(floor), UNARY(ceil), UNARY(round), UNARY(trunc), UNARY(expm1),
              UNARY(isnan), UNARY(leaky_relu), UNARY(elu), UNARY(softplus), UNARY(hardswish)},
             {real});
    add_maps({UNARY(log1p), UNARY(reciprocal), UNARY(log), UNARY(log_floored), UNARY(sqrt),
              UNARY(rsqrt)},
             {positive});
    add_maps({BINARY(add),
              BINARY(sub),
              BINARY(mul),
              BINARY(maximum),
              BINARY(minimum),
              BINARY(add_),
              BINARY(sub_),
              BINARY(mul_),
              BINARY(equal),
              BINARY(not_equal),
              BINARY(less),
              BINARY(less_equal),
              BINARY(greater),
              BINARY(greater_equal),
              BINARY(relu_grad),
              BINARY(sigmoid_grad),
              BINARY(tanh_grad),
              BINARY(gelu_grad),
              BINARY(exact_gelu_grad),
              BINARY(silu_grad),
              BINARY(sin_grad),
              BINARY(cos_grad),
              BINARY(erf_grad),
              BINARY(rsqrt_grad),
              OP("axpby", axpby(1, x[0], 0.5, x[1]))},
             {real, real});
    add_maps({BINARY(mse_loss),
              OP("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits(x[0], x[1]))},
             {real, positive});
    add_maps({OP("masked_fill", masked_fill(x[0], x[1], 3))}, {real, mask});
    add_maps({BINARY(floor_divide), BINARY(remainder), BINARY(div), BINARY(div_), BINARY(pow)},
             {positive, positive});
    add_maps({BINARY(logical_and), BINARY(logical_or)}, {mask, mask});
    add_maps({UNARY(logical_not)}, {mask});
    add_maps({OP("where", where(x[0], x[1], x[2]))}, {mask, real, real});
    add_maps({OP("dropout_grad", dropout_grad(x[0], x[1], 0.25))}, {real, mask});
    add_maps({OP("sgd_", (sgd_(x[0], x[1], x[2], 0.125, 0.5), x[0]), x[1])}, {real, real, real});
    for (const std::int64_t width : {768, 1001, 10}) {
      const std::int64_t rows = big(50'000'000 / width);
      put(BINARY(add), {{{rows, width}}, {{width}}}, 0, " and a row");
      put(BINARY(mul), {{{rows, width}}, {{rows, 1}}}, 0, " and a column");
    }
  }

  void add_copies() {
    const std::vector<Input> views{
        {{big(256), 12, 256, 64}, Form::permuted},   {{big(640), 7, 131, 80}, Form::permuted},
        {{big(384), 12, 64, 160}, Form::transposed}, {{big(12'288), 4096}, Form::transposed},
        {{big(50'001), 1001}, Form::transposed},     {{big(50'001), 1001}, Form::padded},
        {{big(320), 50'176, 3}, Form::transposed}};
    for (const Input& view : views) {
      put(UNARY(contiguous), {view}, 0, "", true);
      put(OP("cast", cast(x[0], x[0].dtype() == DType::f32 ? DType::bf16 : DType::f32)), {view});
    }
    for (const Input& plain :
         {Input{{big(12'288), 4096}}, Input{{big(50'001), 1001}, Form::unaligned}}) {
      put(UNARY(clone), {plain});
      put(OP("cast", cast(x[0], x[0].dtype() == DType::f32 ? DType::bf16 : DType::f32)), {plain});
      put(OP("copy_", copy_(x[0], x[1])), {plain, {plain.shape}});
      put(OP("fill_", fill_(x[0], 3)), {plain});
      put(OP("arange_", arange_(reshape(x[0], {-1}), 0, 0.5)), {plain});
      for (const int axis : {0, 1})
        put(OP("concatenate", concatenate(x, n)), {plain, plain}, axis,
            " axis " + std::to_string(axis), true);
    }
    for (const std::int64_t width : {40, 13}) {
      put(OP("expand_frames", expand_frames(x[0], n)), {{{big(200'000), width}}}, 5);
      put(OP("rearrange_frames", rearrange_frames(x[0], n)), {{{big(200'000), 11 * width}}}, 11);
    }
  }

  void add_arranging() {
    for (const Input& input : {Input{{big(48), 1024, 1024}}, Input{{big(500), 101, 1001}}}) {
      for (const Named& op : {UNARY(tril), UNARY(triu), OP("pad", pad(x[0], {1, 2, 3, 4})),
                              OP("pad reflect", pad(x[0], {1, 2, 3, 4}, Padding::reflect)),
                              OP("repeat", repeat(x[0], {1, 2, 1}))})
        put(op, {input});
      for (const int axis : {0, 2}) {
        const std::string label = " axis " + std::to_string(axis);
        put(OP("flip", flip(x[0], {n})), {input}, axis, label);
        put(OP("roll", roll(x[0], {3}, {n})), {input}, axis, label);
        put(OP("stack", stack(x, n)), {input, input}, axis, label);
      }
    }
  }

  static Tensors layer_grads(const LayerNormGrad& all) { return {all.x, all.gain, all.bias}; }
  static Tensors rms_grads(const RmsNormGrad& all) { return {all.x, all.gain}; }
  static Tensors losses(const CrossEntropy& all) { return {all.gradient, all.loss}; }

  void add_row_ops() {
    for (const Input& rows :
         {Input{{big(65'536), 768}}, Input{{big(16'384), 4096}}, Input{{big(50'001), 1001}},
          Input{{big(400'000), 128}}, Input{{big(5'000'000), 10}}, Input{{big(4096), 12'288}},
          Input{{big(2048), 50'257}}, Input{{48, big(1 << 20)}}}) {
      const Input row{{rows.shape[1]}};
      for (const Named& op : {UNARY(softmax), UNARY(log_softmax)}) put(op, {rows});
      for (const Named& op : {BINARY(softmax_grad), BINARY(log_softmax_grad)})
        put(op, {rows, rows});
      put(OP("layer_norm", layer_norm(x[0], x[1], x[2])), {rows, row, row}, 0, "", true);
      put(BINARY(rms_norm), {rows, row}, 0, "", true);
      put(OP("layer_norm_grad", layer_grads(layer_norm_grad(x[0], x[1], x[2]))), {rows, rows, row},
          0, "", true);
      put(OP("rms_norm_grad", rms_grads(rms_norm_grad(x[0], x[1], x[2]))), {rows, rows, row}, 0, "",
          true);
      put(OP("cross_entropy", losses(cross_entropy(x[0], x[1]))),
          {rows, {{rows.shape[0]}, Form::dense, Values::indices, rows.shape[1]}}, 0, "", true);
    }
    for (const Input& heads :
         {Input{{12, big(1024), 32, 128}}, Input{{48, big(1001), 12, 64}, Form::permuted},
          Input{{64, big(1001), 10, 40}}}) {
      for (const Named& op : {BINARY(rotary), BINARY(rotary_grad)})
        put(op, {heads, {{heads.shape[1]}, Form::dense, Values::indices, 4096}});
    }
  }

  void add_reductions() {
    const std::vector<std::pair<Input, int>> lines{{{{big(50'001), 1001}}, 1},
                                                   {{{big(50'001), 1001}}, 0},
                                                   {{{big(5'000'000), 10}}, 1},
                                                   {{{12, big(1 << 22)}}, 1},
                                                   {{{big(256), 12, 256, 64}, Form::permuted}, 2}};
    for (const auto& [input, axis] : lines) {
      for (const Named& op : {ALONG(sum), ALONG(mean), ALONG(norm), ALONG(max), ALONG(min),
                              ALONG(argmax), ALONG(argmin), ALONG(cumsum),
                              OP("max_with_position", max_with_position(x[0], n).values)})
        put(op, {input}, axis, " axis " + std::to_string(axis));
    }
    for (const int axis : {0, 1}) {
      const std::string label = " axis " + std::to_string(axis);
      for (const Named& op : {ALONG(var), ALONG(stddev), ALONG(logsumexp)})
        put(op, {{{big(50'001), 1001}}}, axis, label);
      for (const Named& op : {ALONG(any), ALONG(all)})
        put(op, {{{big(50'001), 1001}, Form::dense, Values::mask}}, axis, label);
      for (const Named& op : {OP("sort", sort(x[0], n).values), ALONG(argsort)})
        put(op, {{{big(8192), 1001}}}, axis, label);
    }
    put(OP("sum over two", sum(x[0], {0, 2})), {{{big(256), 64, 3136}}});
    put(ALONG(cumsum), {{{big(50'000'000)}}});
    for (const auto& [width, length] : {std::pair{384, 68}, {1001, 9}, {768, 2000}}) {
      put(OP("pool_sequences", pool_sequences(x[0], x[0].worker().arange(0, x[0].size(0) + 1, n))),
          {{{length * big(50'000'000 / width / length), width}}}, length,
          " by " + std::to_string(length));
    }
    put(OP("sum into f32", sum(x[0], 0, into(x[0].worker().empty({x[0].size(1)})))),
        {{{big(65'536), 768}}});
    const std::vector<std::pair<Shape, int>> tops{
        {{1, big(128'256)}, 50},  {{16, big(1'000'000)}, 100}, {{256, big(50'257)}, 40},
        {{big(16'384), 1001}, 8}, {{big(262'144), 64}, 2},     {{big(2048), 4096}, 1000}};
    for (const auto& [shape, k] : tops)
      put(OP("top_k", top_k(x[0], n).values), {{shape}}, k, " k " + std::to_string(k));
  }

  void add_indexing() {
    const auto indices = [](std::int64_t count, Values values, std::int64_t limit) {
      return Input{{count}, Form::dense, values, limit};
    };
    for (const auto& [count, width] :
         {std::pair{65'536, 768}, {50'001, 1001}, {1'000'000, 32}, {8192, 4096}}) {
      const Input table{{big(std::max(count * 3 / 4, 16'384)), width}}, rows{{big(count), width}};
      for (const Values values : {Values::indices, Values::skewed}) {
        const Input chosen = indices(big(count), values, table.shape[0]);
        const std::string label =
            " by " + std::to_string(big(count)) + (values == Values::skewed ? " skewed" : "");
        put(BINARY(gather_rows), {table, chosen}, 0, label, true);
        put(OP("scatter_add_rows_", scatter_add_rows_(x[0], x[1], x[2])), {table, chosen, rows}, 0,
            label);
      }
      put(OP("scatter_rows_", scatter_rows_(x[0], x[1], x[2])),
          {rows, indices(big(count), Values::distinct, 0), rows});
    }
    put(OP("scatter_add_rows_", scatter_add_rows_(x[0], x[1], x[2])),
        {{{100, 768}}, indices(big(65'536), Values::indices, 100), {{big(65'536), 768}}});
    const Input matrix{{big(20'000), 1001}},
        places{matrix.shape, Form::dense, Values::indices, 1001};
    put(OP("gather", gather(x[0], 1, x[1])), {matrix, places});
    put(OP("scatter_add", scatter_add(x[0], 1, x[1], x[2])), {matrix, places, matrix});
    put(OP("index_select", index_select(x[0], 1, x[1])),
        {matrix, indices(2000, Values::indices, 1001)});
    const Input some = indices(big(1'000'000), Values::indices, 4);
    put(OP("index_by", index_by(x[0], {x[1], x[2]})), {{{4, 4, 48}}, some, some});
    put(OP("index_put_", index_put_(x[0], {x[1]}, x[2])),
        {matrix, indices(matrix.shape[0], Values::distinct, 0), matrix});
    for (const int classes : {10, 1001}) {
      const std::int64_t count = big(50'000'000 / classes);
      put(OP("one_hot", one_hot(x[1], n, into(x[0]))),
          {{{count, classes}}, indices(count, Values::indices, classes)}, classes);
    }
  }

  void add_random() {
    for (const Input& input :
         {Input{{big(65'536), 768}}, Input{{big(50'001), 1001}, Form::unaligned}}) {
      for (const Named& op :
           {OP("random_ uniform", random_(x[0], Uniform{})),
            OP("random_ normal", random_(x[0], Normal{})),
            OP("random_ log-normal", random_(x[0], LogNormal{0, 0.5})),
            OP("random_ Bernoulli", random_(x[0], Bernoulli{})),
            OP("random_ exponential", random_(x[0], Exponential{})),
            OP("random_ geometric", random_(x[0], Geometric{})),
            OP("random_ Cauchy", random_(x[0], Cauchy{})), OP("dropout", dropout(x[0], 0.25).y)})
        put(op, {input});
    }
    for (const Input& logits : {Input{{1, big(128'256)}}, Input{{256, big(50'257)}}}) {
      put(OP("sample", sample(x[0], {.temperature = 0.8})), {logits});
      put(OP("sample of 50", sample(x[0], {.temperature = 0.8, .top_k = 50})), {logits});
    }
  }

  void add_products() {
    for (const auto& [m, k, n] :
         {std::array<std::int64_t, 3>{8192, 768, 3072}, {4001, 1001, 2001}}) {
      put(BINARY(matmul), {{{big(m), k}}, {{k, n}}}, 0, " by " + std::to_string(n));
      put(OP("linear", linear(x[0], x[1], x[2])), {{{big(m), k}}, {{n, k}}, {{n}}}, 0,
          " by " + std::to_string(n));
    }
    put(BINARY(matmul), {{{big(384), 256, 64}}, {{big(384), 64, 256}, Form::transposed}});
    put(OP("linear_cross_entropy", linear_cross_entropy(x[0], x[1], x[2])),
        {{{big(8192), 768}},
         {{big(50'304), 768}},
         {{big(8192)}, Form::dense, Values::indices, big(50'304)}});
    put(OP("quantize", quantize(x[0]).values), {{{big(12'288), 4096}}});
    put({"scaled_matmul", in_8_bits}, {{{big(8192), 2048}}, {{16 * big(512), 2048}}});
    const Input heads{{big(128), 256, 3, 64}};
    put(OP("einsum", einsum("bqhd,bkhd->bhqk", x)), {heads, heads});
  }

  // The small ones are for the host, which takes long over images.
  std::int64_t side(std::int64_t size) const { return smaller_ > 1 ? 7 : size; }

  void add_convolutions() {
    const Named plain = OP("conv2d", conv2d(x[0], x[1], {}, n, x[1].size(2) / 2));
    for (const auto& [inputs, outputs, size, kernel, stride] : {std::array{3, 64, 224, 7, 2},
                                                                {64, 64, 56, 3, 1},
                                                                {256, 64, 56, 1, 1},
                                                                {256, 256, 27, 3, 2}}) {
      put(plain, {{{big(64), inputs, side(size), side(size)}}, {{outputs, inputs, kernel, kernel}}},
          stride, " by " + std::to_string(outputs));
    }
    const Input images{{big(64), 96, side(56), side(56)}}, signals{{big(16), 384, side(3000)}};
    put(OP("conv2d depthwise", conv2d(x[0], x[1], {}, 1, 1, 1, 96)), {images, {{96, 1, 3, 3}}});
    put(OP("conv_transpose2d", conv_transpose2d(x[0], x[1], {}, 2, 1)), {images, {{96, 32, 4, 4}}});
    put(OP("conv1d", conv1d(x[0], x[1], x[2], 2, 1)), {signals, {{384, 384, 3}}, {{384}}});
    put(OP("conv_transpose1d", conv_transpose1d(x[0], x[1], {}, 2)), {signals, {{384, 64, 4}}});
  }

  void add_image_ops() {
    const Input signals{{big(64), 256, side(3001)}};
    for (const Named& op :
         {OP("max_pool1d", max_pool1d(x[0], 2)), OP("avg_pool1d", avg_pool1d(x[0], 3, 2, 1)),
          OP("adaptive_avg_pool1d", adaptive_avg_pool1d(x[0], 100)),
          OP("adaptive_max_pool1d", adaptive_max_pool1d(x[0], 100))})
      put(op, {signals});
    for (const auto& [channels, size] : {std::pair{64, 112}, {100, 27}}) {
      const Input images{{big(64), channels, side(size), side(size)}},
          vector{{channels}, Form::dense, Values::positive};
      for (const Named& op :
           {OP("max_pool2d", max_pool2d(x[0], 3, 2, 1)), OP("avg_pool2d", avg_pool2d(x[0], 2)),
            OP("adaptive_avg_pool2d", adaptive_avg_pool2d(x[0], 1)),
            OP("adaptive_max_pool2d", adaptive_max_pool2d(x[0], 7)),
            OP("interpolate", interpolate(x[0], {.scale_factor = {2}})),
            OP("interpolate bilinear",
               interpolate(x[0], {.scale_factor = {1.5}, .mode = Interpolation::linear}))})
        put(op, {images});
      put(OP("batch_norm", batch_norm(x[0], x[1], x[2], x[1], x[2])), {images, vector, vector});
      put(OP("batch_norm in training", batch_norm(x[0], {}, {}, x[1], x[2], true)),
          {images, vector, vector});
      put(OP("group_norm", group_norm(x[0], 4, x[1], x[2])), {images, vector, vector});
    }
  }

  std::int64_t smaller_;
};

#undef OP
#undef UNARY
#undef BINARY
#undef ALONG

}  // namespace

std::vector<OpCase> op_cases(std::int64_t smaller) { return CaseList(smaller).cases; }

}  // namespace bench
