// Attention at the sizes that cuDNN takes, against troupe's own kernels in f32.
#include "support/array.hpp"

namespace troupe::test {
namespace {

using LargeAttention = BackendTest;
INSTANTIATE_TEST_SUITE_P(On, LargeAttention, testing::ValuesIn(gpu_targets()), target_name);

/// Of q, k, v and the error. Gives y and the three gradients.
Tensors both_passes(const Tensors& x, AttentionOptions options) {
  if (options.bias.defined() && x[0].dtype() == DType::f32)
    options.bias = cast(options.bias, DType::f32);
  const Attended forward = attention_with_log_sums(x[0], x[1], x[2], options);
  const AttentionGrad grads = attention_grad(x[3], x[0], x[1], x[2], forward, options);
  return {forward.y, grads.q, grads.k, grads.v};
}

void check_large(const Tensors& x, const AttentionOptions& options, double slack = 1) {
  Tensors wide, again;
  for (const Tensor& each : x) wide.push_back(cast(each, DType::f32));
  const Tensors got = both_passes(x, options), wanted = both_passes(wide, options);
  for (std::size_t i = 0; i < got.size(); ++i) {
    EXPECT_LT((norm(cast(got[i], DType::f32) - wanted[i]) / norm(wanted[i])).item<float>().get(),
              slack * epsilon(x[0].dtype()))
        << "result " << i << " for " << x[0].shape() << x[1].shape();
  }
  const Program program = record([&] { again = both_passes(x, options); });
  for (int rerun = 0; rerun < 10; ++rerun) {
    program.run();
    for (std::size_t i = 0; i < got.size(); ++i)
      ASSERT_EQ(sum(again[i] != got[i]).item<std::int64_t>().get(), 0);
  }
}

/// q, k and v are parts of one projection.
Tensors projected(const Worker& worker, const Shape& q, std::int64_t key_heads, DType type) {
  Tensors all = split(worker.random({q[0], q[1], q[2] + (2 * key_heads), q[3]}, Normal{}, type),
                      {q[2], key_heads, key_heads}, 2);
  all.push_back(worker.random(q, Normal{}, type));
  return all;
}

TEST_P(LargeAttention, IsRightAndGivesTheSameBitsTenTimesWithCudnnAndWithout) {
  for (const bool cudnn : {true, false}) {
    start({.workers = 1, .cudnn = cudnn});
    check_large(projected(worker(), {8, 1024, 12, 64}, 12, DType::bf16), {.causal = true});
    // A backward pass that cuDNN has takes it several calls. On sm_90, that is only the second.
    for (const std::int64_t size : {128, 32})
      check_large(projected(worker(), {2, 2048, 32, size}, 8, DType::f16), {.causal = true});
    Tensors cached = projected(worker(), {3, 1024, 6, 32}, 2, DType::f16);
    for (const int queries : {0, 3}) cached[queries] = slice(cached[queries], 1, 768, 1024);
    check_large(cached, {.causal = true});
    EXPECT_LT(worker().memory().peak_scratch, 512 * mebibyte);
  }
}

TEST_P(LargeAttention, TakesVeryNegativeScoresAndLongSequences) {
  const Tensors x = projected(worker(), {8, 1024, 12, 64}, 12, DType::bf16);
  fill_(select(x[0], 3, 0), 48);
  fill_(select(x[1], 3, 0), -48);
  check_large(x, {.causal = true}, 8);
  check_large(projected(worker(), {1, 32'768, 2, 64}, 1, DType::f16), {.causal = true});
  Tensors one_query = projected(worker(), {2, 4096, 32, 128}, 8, DType::f16);
  for (const int queries : {0, 3}) one_query[queries] = slice(one_query[queries], 1, 0, 1);
  check_large(one_query, {.key_lengths = vector_on<int>(worker(), {4096, 1000})}, 2);
}

// On sm_90 these fill every stage of the bulk copies many times, and end in part of a tile.
TEST_P(LargeAttention, EachOptionHoldsOverManyTiles) {
  constexpr std::int64_t batch = 3, tokens = 720, heads = 4;
  for (const auto& [size, type] :
       {std::pair{64, DType::bf16}, {96, DType::f16}, {24, DType::f16}}) {
    const Tensors x = projected(worker(), {batch, tokens, heads, size}, 2, type);
    const auto drawn = [&](const Shape& shape) { return worker().random(shape, Normal{}, type); };
    const Tensor lengths = vector_on<int>(worker(), {tokens, 333, 0});
    const Tensor mask = drawn({batch, 1, tokens, tokens}) > 0,
                 bias = drawn({1, heads, tokens, tokens});
    for (const AttentionOptions& options : std::vector<AttentionOptions>{
             {.causal = true, .window = 200},
             {.causal = true, .key_lengths = lengths, .window = 77, .soft_cap = 3},
             {.key_lengths = lengths, .mask = mask},
             {.mask = drawn({batch, 1, 1, tokens}) > 0},
             {.causal = true, .window = 301, .bias = bias, .mask = mask},
             {.bias = cast(bias, DType::f32), .mask = mask},
             {.bias = drawn({batch, 1, 1, tokens})}})
      check_large(x, options, 2);

    Tensors packed;
    for (const Tensor& each : x) packed.push_back(select(each, 0, 0));
    const Tensor starts = vector_on<int>(worker(), {0, 1, 1, 202, 715});
    for (const Tensor& each : packed) fill_(slice(each, 0, 715, tokens), NAN);
    check_large(packed, {.starts = starts}, 2);
    check_large(packed, {.causal = true, .starts = starts, .window = 150}, 2);
  }
}

}  // namespace
}  // namespace troupe::test
