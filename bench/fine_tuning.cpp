// What fine-tuning needs of memory: a frozen weight, and the loss of a large vocabulary. It runs on
// the host too, where only its sizes mean anything.
#include <troupe/troupe.hpp>

#include "measure.hpp"

namespace {

using namespace troupe;

constexpr std::int64_t tokens = 8192, classes = 128'256, width = 2048;

void measure_frozen_weight(const Runtime& runtime) {
  const Worker worker = runtime.worker(0);
  DataParallel trainer(
      worker,
      {{"base", worker.zeros({4 * width, width}, DType::bf16)}, {"gain", worker.zeros({width})}},
      [](const Weights& w, const Tensors& in) { return linear(in[0] * w["gain"], w["base"]); },
      {.optimizer = AdamW{},
       .compute = DType::bf16,
       .groups = {{.names = {"base"}, .frozen = true}}});
  trainer.step({{worker.zeros({1, width}, DType::bf16)}}, 1e-4);
  runtime.synchronize();
  bench::report_one("a frozen bf16 weight", "kept", "bytes",
                    static_cast<double>(worker.memory().in_use) / (4 * width * width));
  bench::report_one("a frozen bf16 weight", "limit", "bytes", 2.1);
}

// A step of a model that is only its output layer. The peers take turns, and hold the card apart.
double measure_loss(const Runtime& runtime, bool in_pieces) {
  const Worker worker = runtime.worker(0);
  Generator generator{};
  const Batch batch{{worker.random({tokens, width}, Normal{}, DType::bf16, &generator),
                     worker.arange(0, 15 * tokens, 15)}};
  const auto model = [in_pieces](const Weights& w, const Tensors& in) {
    const Tensor x = in[0] * w["gain"];
    return in_pieces ? linear_cross_entropy(x, w["head"], in[1])
                     : cross_entropy(linear(x, w["head"]), in[1]).loss;
  };
  // A rule with no state adds the least to both.
  const UpdateRule plain{
      .name = "Plain",
      .update =
          [](const UpdateInputs& in) { return Updated{in.weights - (in.rate * in.gradient)}; },
      .is_elementwise = true,
      .is_fixed = true};
  DataParallel trainer(
      worker,
      {{"gain", worker.full({width}, 1)},
       {"head", worker.random({classes, width}, Normal{0, 0.02}, DType::bf16, &generator)}},
      model, {.optimizer = plain, .compute = DType::bf16});
  runtime.synchronize();
  worker.reset_peak_memory();
  const std::size_t before = worker.memory().in_use;
  const char* peer = in_pieces ? "in pieces" : "all logits";
  trainer.step(batch, 0.1);
  const double norm = trainer.stats().get().gradient_norm;
  bench::report_one("large loss memory", peer, "GiB",
                    static_cast<double>(worker.memory().peak - before) / (1 << 30));
  const auto step = [&] {
    trainer.step(batch, 0);
    runtime.synchronize();
  };
  if (worker.backend() == Backend::cuda)
    bench::compare("large loss", {{peer, step}}, /*rounds=*/15, 1, "us a step");
  return norm;
}

}  // namespace

int main() {
  return bench::run([] {
    const Runtime runtime({.workers = 1, .compile = Compilation::at_once});
    measure_frozen_weight(runtime);
    bench::report_one("large loss memory", "limit", "GiB", 1);
    const double got = measure_loss(runtime, /*in_pieces=*/true);
    bench::require(std::abs((got / measure_loss(runtime, /*in_pieces=*/false)) - 1) < 1e-2,
                   "the gradient of the loss in pieces");
  });
}
