// Whole training steps of transformers: all, or those that the arguments name. torch_gpt.py trains
// the same ones, from the same weights and data, and checks its losses against those that are
// printed here.

#include <fmt/ranges.h>

#include "measure.hpp"
#include "models.hpp"

namespace {

using namespace troupe;
using bench::Family;

constexpr int steps_in_a_mean = 10;
constexpr example::GptShape llama1b{16, 32, 2048, 128'256, 2048},
    llama8b_layers{4, 32, 4096, 128'256, 2048};

struct Workload : bench::Model {
  std::int64_t batch;
  /// How many steps' losses are checked, and how many steps a timed round has.
  int checked_steps, timed_steps;
  bool also_op_by_op = false, also_fp8 = false;
};

enum class Mode : std::uint8_t { op_by_op, recorded, fp8 };

// Integers that wrap, which PyTorch can make too.
Tensor scrambled(const Worker& worker, std::int64_t first, std::int64_t count) {
  const Tensor steps = worker.arange(first, first + count) * 0x1E3779B97F4A7C15;
  return steps * (steps + 0x2545F4914F6CDD1D);
}

// The matrices have a standard deviation of about 0.02.
std::vector<Parameter> parameters_for(const Worker& worker, const Workload& workload) {
  std::vector<Parameter> all = parameters_of(workload, worker);
  std::int64_t first = 0;
  for (const auto& [name, initial] : all) {
    if (initial.rank() < 2) continue;
    mul(cast(scrambled(worker, first, initial.count()), DType::f32), 0x1p-68,
        into(reshape(initial, {-1})));
    first += initial.count();
  }
  for (auto& [name, initial] : all) {
    if (workload.lora_rank != 0 && name.find("lora") == std::string::npos)
      initial = cast(initial, DType::bf16);
  }
  return all;
}

// There is something to learn: low tokens are the commonest, and each decides the one after it.
Tensor batches_for(const Worker& worker, const Workload& workload) {
  const Shape shape{workload.checked_steps, workload.batch, workload.shape.positions + 1};
  const std::int64_t vocabulary = workload.shape.vocabulary;
  std::vector tokens = scrambled(worker, 0, shape.count()).download<std::int64_t>().get();
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const std::int64_t draw = (tokens[i] >> 40) & 0xFFF;
    tokens[i] = i % 2 == 0 ? (draw * draw * draw * vocabulary) >> 36
                           : ((7 * tokens[i - 1]) + 1) % vocabulary;
  }
  return worker.upload(tokens, shape);
}

// What every batch has beside its tokens: patches, or lengths from half to full.
Tensors extras_for(const Worker& worker, const Workload& workload) {
  const std::int64_t length = workload.shape.positions, batch = workload.batch;
  if (workload.family == Family::bert) {
    const Tensor missing =
        cast(worker.arange(0, batch * length, length, DType::f64) / (2 * batch), DType::i64);
    return {length - missing};
  }
  if (workload.family != Family::vit) return {};
  const Shape shape{batch, length - 1, workload.shape.width};
  return {reshape(
      cast(cast(scrambled(worker, 0, shape.count()), DType::f32) * 0x1p-62, DType::bf16), shape)};
}

class Run {
 public:
  Run(const Workload& workload, Mode mode)
      : runtime_({.workers = 1, .backend = Backend::cuda}),
        batches_(batches_for(runtime_.worker(0), workload)),
        extras_(extras_for(runtime_.worker(0), workload)),
        trainer_(make_trainer(workload, mode)) {
    runtime_.worker(0).reset_peak_memory();
  }

  /// Returns their mean loss. At a higher rate `gpt2` has a spike, after which runs that differ
  /// only by rounding part ways.
  double train(int steps) {
    for (const int end = step_ + steps; step_ < end; ++step_) {
      Tensors batch = extras_;
      batch.insert(batch.begin(), select(batches_, 0, step_ % batches_.size(0)));
      trainer_.step({batch}, 1e-4 * std::min(1.0, (step_ + 1) / 50.0));
    }
    return trainer_.take_loss().get();
  }

  double peak_gibibytes() const {
    const MemoryInfo memory = runtime_.worker(0).memory();
    return static_cast<double>(memory.peak + memory.peak_scratch) / (1 << 30);
  }
  bool has_skipped() const { return trainer_.stats().get().skipped_steps != 0; }

 private:
  DataParallel make_trainer(const Workload& workload, Mode mode) const {
    DataParallelOptions options = example::gpt_training(DType::bf16);
    options.record = mode != Mode::op_by_op;
    options.fp8 = mode == Mode::fp8;
    const std::vector<Parameter> parameters = parameters_for(runtime_.worker(0), workload);
    if (workload.family == Family::gpt2)
      return {runtime_.world(), parameters, example::gpt_layers(workload.shape), options};
    if (workload.family < Family::vit) options.groups[0].names = {"*ln_*"};
    if (workload.lora_rank != 0)
      options.groups = {{.names = {"*lora*"}}, {.names = {"*"}, .frozen = true}};
    if (workload.name.ends_with("muon"))
      options.groups.push_back({.names = {"h.*"}, .optimizer = Muon{}});
    return {runtime_.world(), parameters,
            [workload](const Weights& weights, const Tensors& shard) {
              return losses_of(workload, weights, shard);
            },
            options};
  }

  Runtime runtime_;
  Tensor batches_;
  Tensors extras_;
  DataParallel trainer_;
  int step_ = 0;
};

// Returns the loss of the first step, and then the means of the next ones.
std::vector<double> measure(const Workload& workload, Mode mode) {
  const bool recorded = mode != Mode::op_by_op;
  const std::string peer = mode == Mode::fp8 ? "troupe fp8"
                           : recorded        ? "troupe recorded"
                                             : "troupe";
  const bench::Clock::time_point start = bench::Clock::now();
  Run run(workload, mode);
  std::vector losses{run.train(1)};
  const std::chrono::duration<double> first_step = bench::Clock::now() - start;
  for (int done = 0; done < (recorded ? workload.checked_steps : 20); done += steps_in_a_mean)
    losses.push_back(run.train(steps_in_a_mean));

  bench::warm_up([&] { run.train(workload.timed_steps); });
  bench::compare(workload.name, {{peer, [&] { run.train(workload.timed_steps); }}}, /*rounds=*/5,
                 workload.timed_steps, "us a step");
  bench::require(!run.has_skipped(), workload.name + " has skipped a step");
  bench::report_one(workload.name + " memory", peer, "GiB", run.peak_gibibytes());
  if (recorded) bench::report_one(workload.name + " first step", peer, "s", first_step.count());
  return losses;
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run([&] {
    // A cache that an earlier run has filled would shorten the first step.
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread runs yet
    setenv("TROUPE_CACHE", "", /*replace=*/1);
    const std::vector<std::string> names(argv + 1, argv + argc);
    // The first also pays for starting CUDA and loading its libraries.
    for (const Workload& workload :
         {Workload{{"gpt2", Family::gpt2, example::gpt2_shape}, 8, 200, 10, true, true},
          Workload{{"tiny", Family::gpt2, example::tiny_shape}, 16, 20, 100, true},
          Workload{{"llama", Family::fused_llama, {12, 12, 768, 32'000, 1024}, 4, 64, 2304},
                   8,
                   20,
                   10,
                   true},
          Workload{{"vit", Family::vit, {12, 12, 768, 1000, 197}, 12, 64, 3072}, 128, 20, 5},
          Workload{{"bert", Family::bert, {12, 12, 768, 30'522, 384}, 12, 64, 3072}, 64, 20, 5},
          Workload{{"llama1b", Family::llama, llama1b, 8, 64, 8192}, 4, 10, 2, false, true},
          Workload{{"llama8b layers", Family::llama, llama8b_layers, 8, 128, 14'336, 0, true},
                   4,
                   10,
                   2,
                   false,
                   true},
          Workload{{"llama1b muon", Family::llama, llama1b, 8, 64, 8192}, 4, 10, 2},
          Workload{{"llama1b lora", Family::llama, llama1b, 8, 64, 8192, 16}, 4, 10, 2},
          Workload{
              {"qwen06b", Family::qwen, {28, 16, 1024, 151'936, 4096}, 8, 128, 3072}, 2, 10, 2}}) {
      if (!names.empty() && std::ranges::count(names, workload.name) == 0) continue;
      std::vector<std::vector<double>> losses{measure(workload, Mode::recorded)};
      if (workload.also_op_by_op) losses.push_back(measure(workload, Mode::op_by_op));
      if (workload.also_fp8) {
        const double ratio = measure(workload, Mode::fp8).back() / losses[0].back();
        bench::require(std::abs(ratio - 1) < 0.02, workload.name + " has another loss with fp8");
      }
      const auto& [layers, heads, width, vocabulary, positions] = workload.shape;
      fmt::print(R"({{"case": "{}", "sizes": {}, "batches": {}, "losses": {}}})"
                 "\n",
                 workload.name,
                 std::array{layers, heads, width, vocabulary, workload.key_heads,
                            workload.head_size, workload.hidden},
                 std::array<std::int64_t, 3>{workload.checked_steps, workload.batch, positions + 1},
                 losses);
    }
  });
}
