// GPT-2 on several layouts. With one GPU it runs in stages, on four equal shares of the card's SMs.
// With several, or their stand-ins, it runs as replicas, and on four, a Llama with sharded weights
// does too.
#include <cstdlib>
#include <deque>

#include <fmt/core.h>

#include "examples/gpt.hpp"
#include "measure.hpp"
#include "models.hpp"

namespace {

using namespace troupe;
using example::GptShape;

constexpr int stages = 4;
constexpr double rate = 1e-4;

Tensor tokens_for(const Worker& worker, const GptShape& shape, std::int64_t rows) {
  Generator generator{};
  const Uniform ids{0, static_cast<double>(shape.vocabulary - 1)};
  return cast(worker.random({rows, shape.positions + 1}, ids, DType::f32, &generator), DType::i32);
}

DataParallel make_trainer(const Group& group, const GptShape& shape,
                          const std::function<void(DataParallelOptions&)>& adjust = {},
                          int chunks = 1) {
  DataParallelOptions options = example::gpt_training(DType::bf16);
  if (adjust) adjust(options);
  options.stage_layers = example::gpt_stage_layers(shape, options.stages * chunks);
  return {group, example::gpt_parameters(group.workers()[0], shape, 1), example::gpt_layers(shape),
          options};
}

// The loss after two updates, which every layout must give for the same rows.
double third_loss(DataParallel& trainer, const Batch& batch) {
  for (int step = 0; step < 2; ++step) trainer.step(batch, rate);
  trainer.take_loss();
  trainer.step(batch, rate);
  return trainer.take_loss().get();
}

void require_same_loss(double got, double wanted, const std::string& layout) {
  bench::require(std::abs(got - wanted) < 5e-4 * wanted,
                 fmt::format("{} gives a loss of {} instead of {}", layout, got, wanted));
}

std::function<void()> repeated(const Runtime& runtime, int times, std::function<void()> step) {
  return [&runtime, times, step = std::move(step)] {
    for (int i = 0; i < times; ++i) step();
    runtime.synchronize();
  };
}

// All replicas get the same rows, so they must train as one alone does. The peers would not fit on
// one card together.
void measure_replicas(const Runtime& runtime, const std::string& workload) {
  constexpr int steps = 5, rounds = 7;
  const GptShape shape = example::gpt2_shape;
  Batch batch;
  for (const Worker& worker : runtime.workers()) batch.push_back({tokens_for(worker, shape, 8)});
  double wanted = 0;
  {
    std::vector<DataParallel> apart;
    for (const Worker& worker : runtime.workers()) {
      apart.push_back(make_trainer(worker, shape));
      wanted = third_loss(apart.back(), {batch[worker.index()]});
    }
    const auto step = [&] {
      for (std::size_t i = 0; i < apart.size(); ++i) apart[i].step({batch[i]}, rate);
    };
    bench::compare(workload, {{"independent", repeated(runtime, steps, step)}}, rounds, steps,
                   "us a step");
  }
  for (const std::string peer :
       {"replicas", "sharded replicas", "replicas, 1 bucket", "sharded, 1 bucket"}) {
    DataParallel trainer = make_trainer(runtime.world(), shape, [&](auto& options) {
      options.shard_optimizer = peer.starts_with("sharded");
      if (peer.ends_with("bucket")) options.bucket_bytes = std::size_t{1} << 30;
    });
    require_same_loss(third_loss(trainer, batch), wanted, peer);
    bench::compare(workload, {{peer, repeated(runtime, steps, [&] { trainer.step(batch, rate); })}},
                   rounds, steps, "us a step");
  }
}

// The peers would not fit on one card together.
void measure_sharded_weights(const Runtime& runtime, const std::string& workload) {
  const bench::Model model{"llama1b", bench::Family::llama, {8, 32, 2048, 32'000, 2048}, 8, 64,
                           8192};
  Batch batch;
  for (const Worker& worker : runtime.workers())
    batch.push_back({tokens_for(worker, model.shape, 1)});
  const Worker last = runtime.workers().back();
  double wanted = 0;
  for (const bool sharded : {false, true}) {
    const char* peer = sharded ? "shard_weights" : "a plain replica";
    Generator generator{};
    std::vector<Parameter> parameters = bench::parameters_of(model, runtime.worker(0));
    for (const auto& [name, initial] : parameters) {
      if (initial.rank() == 2) random_(initial, Normal{0, 0.02}, &generator);
    }
    const std::size_t before = last.memory().in_use;
    DataParallel trainer(
        runtime.world(), std::exchange(parameters, {}),
        [&](const Weights& w, const Tensors& in) { return bench::losses_of(model, w, in); },
        {.optimizer = AdamW{}, .compute = DType::bf16, .shard_weights = sharded});
    runtime.synchronize();
    bench::report_one(workload + ", weights and state", peer, "GiB",
                      static_cast<double>(last.memory().in_use - before) / (1 << 30));
    const double loss = third_loss(trainer, batch);
    if (!sharded) wanted = loss;
    require_same_loss(loss, wanted, peer);
    bench::compare(workload + ", a step",
                   {{peer, repeated(runtime, 3, [&] { trainer.step(batch, rate); })}},
                   /*rounds=*/5, 3, "us");
  }
}

// Each stage's forward and backward pass for one micro-batch, with no copy and no update.
std::vector<Program> lone_stages(const Runtime& runtime, const GptShape& shape,
                                 const Tensor& tokens) {
  const std::vector<DataParallel::Layer> layers = example::gpt_layers(shape);
  const std::vector<Parameter> parameters = example::gpt_parameters(tokens.worker(), shape, 1);
  std::vector<Program> programs;
  Tensors flowing{tokens};
  std::size_t next_layer = 0;
  for (const int count : example::gpt_stage_layers(shape, stages)) {
    const Worker worker = runtime.worker(static_cast<int>(programs.size()));
    const std::span own = std::span(layers).subspan(next_layer, count);
    next_layer += count;
    const auto is_used = [&](const std::string& name) {
      return std::ranges::any_of(own, [&](const DataParallel::Layer& layer) {
        return std::ranges::any_of(layer.weights, [&](const std::string& pattern) {
          return name.starts_with(pattern.substr(0, pattern.find('*')));
        });
      });
    };
    std::vector<std::string> names;
    Tensors inputs, gradients;
    for (const auto& [name, initial] : parameters) {
      if (!is_used(name)) continue;
      names.push_back(name);
      inputs.push_back(cast(initial.to(worker), DType::bf16));
      gradients.push_back(worker.zeros(initial.shape()));
    }
    for (Tensor& tensor : flowing) tensor = tensor.to(worker);
    if (!programs.empty()) {
      inputs.push_back(flowing[0]);
      gradients.emplace_back();
    }
    const auto forward = [&](const Tensors& given) {
      NamedTensors weights;
      for (std::size_t i = 0; i < names.size(); ++i) weights[names[i]] = given[i];
      Tensors passed = flowing;
      if (given.size() > names.size()) passed[0] = given.back();
      for (const DataParallel::Layer& layer : own) passed = layer.forward(weights, passed);
      return passed;
    };
    const auto objective = [&](const Tensors& given) { return forward(given)[0]; };
    Program program = record([&] { value_and_grad(objective, inputs, {gradients, true}); });
    flowing = forward(inputs);
    programs.push_back(std::move(program));
  }
  return programs;
}

// The ideal is the slowest stage's time for one micro-batch, m + s - 1 times. A share is faster
// while the others are idle, since it then has the card's cache, memory and power to itself.
void measure_large_stages(const Runtime& runtime, const std::string& workload) {
  constexpr int micro_batches = 16, steps = 2;
  const GptShape shape = example::gpt2_shape;
  const Batch batch{{tokens_for(runtime.worker(0), shape, std::int64_t{2} * micro_batches)}};
  DataParallel alone =
      make_trainer(runtime.worker(0), shape, [](auto& options) { options.micro_batches = 4; });
  DataParallel staged = make_trainer(runtime.world(), shape, [&](auto& options) {
    options.stages = stages;
    options.micro_batches = micro_batches;
  });
  require_same_loss(third_loss(staged, batch), third_loss(alone, batch), workload);
  const std::vector<Program> apart = lone_stages(runtime, shape, slice(batch[0][0], 0, 0, 2));
  constexpr int turns = steps * (micro_batches + stages - 1);
  const auto all_at_once = [&] {
    for (const Program& program : apart) program.run();
    runtime.synchronize();
  };
  std::function<void()> slowest;
  double longest = 0;
  for (const Program& program : apart) {
    const auto ideal = repeated(runtime, turns, [&] { program.run(); });
    ideal();
    const double seconds = bench::seconds_of(ideal);
    if (seconds > longest) std::tie(slowest, longest) = std::tie(ideal, seconds);
  }
  bench::compare(workload,
                 {{"troupe recorded", repeated(runtime, steps, [&] { staged.step(batch, rate); })},
                  {"ideal, others busy", repeated(runtime, turns, all_at_once)},
                  {"ideal, others idle", slowest}},
                 /*rounds=*/7, steps, "us a step");
}

void measure_schedules(const Runtime& runtime, const std::string& workload) {
  constexpr int micro_batches = 8, steps = 2;
  const GptShape shape = example::gpt2_shape;
  const Batch batch{{tokens_for(runtime.worker(0), shape, std::int64_t{2} * micro_batches)}};
  std::deque<DataParallel> trainers;
  std::vector<bench::Peer> peers;
  double wanted = 0;
  const auto add = [&](const char* name, const Schedule& schedule, int chunks) {
    const auto adjust = [&](DataParallelOptions& options) {
      options.stages = stages;
      options.schedule = schedule;
    };
    DataParallel& trainer =
        trainers.emplace_back(make_trainer(runtime.world(), shape, adjust, chunks));
    const double loss = third_loss(trainer, batch);
    if (peers.empty()) wanted = loss;
    require_same_loss(loss, wanted, name);
    peers.push_back(
        {name, repeated(runtime, steps, [&trainer, &batch] { trainer.step(batch, rate); })});
  };
  add("1F1B", one_forward_one_backward_schedule(stages, micro_batches), 1);
  add("interleaved", interleaved_schedule(stages, micro_batches), 2);
  add("zero bubble", zero_bubble_schedule(stages, micro_batches), 1);
  peers.push_back({"the best new one", bench::fastest({peers[1], peers[2]}).run});
  bench::compare(workload, peers, /*rounds=*/7, steps, "us a step");
}

void measure_small_stages(const Runtime& runtime, const std::string& workload) {
  constexpr int steps = 10;
  const GptShape shape = example::tiny_shape;
  const Batch batch{{tokens_for(runtime.worker(0), shape, 16)}};
  DataParallel alone = make_trainer(runtime.worker(0), shape);
  const double wanted = third_loss(alone, batch);
  std::vector<DataParallel> trainers;
  std::vector<bench::Peer> peers;
  for (const bool recorded : {true, false}) {
    trainers.push_back(make_trainer(runtime.world(), shape, [&](auto& options) {
      options.stages = stages;
      options.record = recorded;
    }));
    require_same_loss(third_loss(trainers.back(), batch), wanted, workload);
    peers.push_back(
        {recorded ? "troupe recorded" : "op by op",
         repeated(runtime, steps, [&, i = peers.size()] { trainers[i].step(batch, rate); })});
  }
  bench::compare(workload, peers, /*rounds=*/7, steps, "us a step");
}

// What a worker holds between steps. The optimiser's is all but the bf16 weights and the gradients.
void measure_memory(const Runtime& runtime) {
  const Worker worker = runtime.workers().back();
  for (const bool sharded : {false, true}) {
    runtime.synchronize();
    const std::size_t before = worker.memory().in_use;
    const DataParallel trainer =
        make_trainer(runtime.world(), example::gpt2_shape,
                     [&](auto& options) { options.shard_optimizer = sharded; });
    runtime.synchronize();
    const auto all = static_cast<double>(worker.memory().in_use - before);
    double model = 0;
    for (const Tensor& weight : trainer.weights()) model += 6 * static_cast<double>(weight.count());
    const char* peer = sharded ? "sharded" : "whole";
    bench::report_one("gpt2 optimiser memory, 4 workers", peer, "GiB", (all - model) / (1 << 30));
    bench::report_one("with weights and gradients", peer, "GiB", all / (1 << 30));
  }
}

}  // namespace

int main() {
  // With the default of 8, the shares' streams would wait for each other in the hardware's queues.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe)
  const bool stand_ins =
      std::getenv("TROUPE_STAND_IN_GPUS") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  return bench::run([&] {
    const int gpus = gpu_count();
    const Runtime runtime({.workers = gpus == 1 ? stages : gpus,
                           .backend = Backend::cuda,
                           .split_sms = gpus == 1,
                           .compile = Compilation::at_once});
    const std::string where = fmt::format(" on {} {}GPUs", gpus, stand_ins ? "stand-in " : "");
    if (gpus == 4) measure_sharded_weights(runtime, "8 layers of llama1b" + where);
    if (gpus > 1) return measure_replicas(runtime, "gpt2" + where);
    measure_memory(runtime);
    measure_small_stages(runtime, "tiny in 4 stages, on shares of one GPU");
    measure_large_stages(runtime, "gpt2 in 4 stages, on shares of one GPU");
    measure_schedules(runtime, "gpt2's schedules");
  });
}
