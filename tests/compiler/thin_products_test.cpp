// Products of few rows, which a recorded program merges with their siblings and the ops around
// them.
#include "compiler/checks.hpp"

namespace troupe::test {
namespace {

TROUPE_BACKEND_SUITE(ThinProducts);

TEST_P(ThinProducts, ABlockIsThreeNodesThatAreAsExact) {
  start({.workers = 1, .skipped_passes = {"regions", "fuse"}});
  const Function block = [](const Tensors& in) {
    const Tensor &x = in[0], &gain = in[1], &bias = in[5];
    const Tensor y = rms_norm(x, gain), z = rms_norm(x, gain, 1);
    const Tensor gated = silu(linear(z, in[2])) * linear(z, in[3], bias);
    return Tensors{linear(y, in[2], bias), linear(y, slice(in[3], 0, 0, 5)), linear(y, in[3]),
                   x + linear(gated, in[4], gain)};
  };
  std::vector<std::array<std::int64_t, 3>> sizes{
      {1, 8, 8}, {3, 72, 40}, {16, 32, 24}, {17, 520, 512}};
  if (on_cuda())
    sizes.insert(sizes.end(), {{1, 576, 1536},
                               {8, 2056, 3400},
                               {9, 4008, 1000},
                               {13, 1024, 4104},
                               {64, 2048, 8192},
                               {33, 4096, 1000},
                               {50, 1096, 3000},
                               {16, 1032, 8200}});
  for (const auto& [rows, width, hidden] : sizes) {
    for (const DType type : {DType::bf16, DType::f16}) {
      Tensors inputs = draw_inputs(
          worker(),
          {{rows, width}, {width}, {hidden, width}, {hidden, width}, {width, hidden}, {hidden}},
          type);
      for (const Tensor& matrix : std::span(inputs).subspan(2, 3))
        mul_(matrix, 1 / std::sqrt(matrix.size(1)));
      const Recorded recorded = run_recorded(block, inputs);
      // In f16, the norms stay apart.
      EXPECT_EQ(count_nodes(recorded.dump), type == DType::bf16 ? 3 : 5) << recorded.dump;
      EXPECT_TRUE(is_as_exact(recorded.results, block, inputs)) << rows << " x " << width;
    }
  }
}

TEST_P(ThinProducts, TakeActivationsAndAnyColumnsAlsoOnAShareOfTheCard) {
  const Function layers = [](const Tensors& in) {
    const Tensor added = slice(reshape(in[3], {-1}), 0, 1, (in[0].size(0) * in[2].count()) + 1);
    return Tensors{linear(in[0], in[1], in[2], Activation::relu),
                   linear(in[0], in[1], {}, Activation::gelu),
                   linear(in[0] * 2, in[1], in[2]) + reshape(added, {in[0].size(0), -1})};
  };
  for (const bool split_sms : {false, true}) {
    start({.workers = 4, .split_sms = split_sms && on_cuda()});
    for (const auto& [rows, columns] : {std::pair(5, 131), {23, 131}, {64, on_cuda() ? 5001 : 3}}) {
      const Tensors inputs = draw_inputs(
          worker(), {{rows, 1032}, {columns, 1032}, {columns}, {rows + 1, columns}}, DType::bf16);
      mul_(inputs[1], 0.03);
      EXPECT_TRUE(is_as_exact(run_recorded(layers, inputs).results, layers, inputs)) << rows;
    }
  }
}

TEST_P(ThinProducts, LeaveAloneWhatOnlyLooksAlike) {
  const std::vector<Function> functions{
      [](const Tensors& in) {
        const Tensor y = rms_norm(in[0], in[2]);
        return Tensors{linear(y, in[1]), y};
      },
      [](const Tensors& in) { return Tensors{linear(layer_norm(in[0], in[2]), in[1])}; },
      [](const Tensors& in) {
        const Tensor y = rms_norm(reshape(in[0], {8, 16}), slice(in[2], 0, 0, 16));
        return Tensors{linear(reshape(y, {4, 32}), in[1])};
      },
      [](const Tensors& in) {
        const Tensor x = clone(in[0]), first = linear(x, in[1]);
        return Tensors{first, linear(add_(x, 1), in[1])};
      },
      [](const Tensors& in) {
        const Tensor x = clone(in[0]), y = rms_norm(x, in[2]);
        return Tensors{add_(x, 1), linear(y, in[1])};
      },
      [](const Tensors& in) {
        return Tensors{silu(linear(in[0], in[1])) * linear(in[0] * 2, in[1])};
      },
      [](const Tensors& in) {
        return Tensors{relu(linear(in[0], in[1])), linear(in[0], in[1] * 2)};
      },
      [](const Tensors& in) {
        const Tensor rows = reshape(slice(reshape(in[0], {-1}), 0, 0, 64), {8, 8});
        const Tensor gate = linear(rows, slice(slice(in[1], 0, 0, 8), 1, 0, 8));
        return Tensors{silu(gate) * linear(rows, gate)};
      },
      // These are merged, but do not start on a pack.
      [](const Tensors& in) {
        const Tensor y = rms_norm(slice(in[0], 1, 1, 25), slice(in[2], 0, 1, 25)),
                     w = slice(in[1], 1, 3, 27);
        return Tensors{silu(linear(y, w)) * linear(y, w, in[2])};
      },
  };
  const Tensors inputs = draw_inputs(worker(), {{4, 32}, {32, 32}, {32}}, DType::bf16);
  for (const Function& function : functions)
    EXPECT_TRUE(is_as_exact(run_recorded(function, inputs).results, function, inputs))
        << &function - functions.data();
}

}  // namespace
}  // namespace troupe::test
