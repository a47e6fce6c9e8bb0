// Data-parallel training and a pipeline: on whole GPUs if there are several, or else on four equal
// shares of one card's SMs. With several, also all-reduce beside raw NCCL.
#include <deque>

#include <nccl.h>

#include "measure.hpp"
#include "raw_cuda.hpp"

namespace {

using namespace troupe;

constexpr std::array<std::int64_t, 8> speech{440, 2048, 2048, 2048, 2048, 2048, 2048, 3000};
constexpr std::size_t speech_layers = speech.size() - 1;
constexpr std::int64_t rows_each = 2048;

Tensor speech_pass(const Replica& replica, const Tensors& shard) {
  Tensors outputs{shard[0]};
  for (std::size_t i = 0; i < speech_layers; ++i) {
    outputs.push_back(linear(outputs[i], replica.weight(2 * i), replica.weight((2 * i) + 1),
                             i + 1 < speech_layers ? Activation::sigmoid : Activation::none));
  }
  auto [losses, error] = cross_entropy(outputs.back(), shard[1]);
  for (std::size_t i = speech_layers; i-- > 0;) {
    matmul(transpose(error), outputs[i], into(replica.gradient(2 * i)));
    sum(error, /*axis=*/0, into(replica.gradient((2 * i) + 1)));
    replica.ready(2 * i);
    replica.ready((2 * i) + 1);
    if (i > 0) error = sigmoid_grad(matmul(error, replica.weight(2 * i)), outputs[i]);
  }
  return losses;
}

void measure_training(const Runtime& runtime, const std::string& label) {
  const Worker first = runtime.worker(0);
  std::vector<Parameter> parameters;
  for (std::size_t i = 0; i < speech_layers; ++i) {
    const Normal start{.stddev = std::sqrt(16 / static_cast<double>(speech[i]))};
    parameters.push_back(
        {std::to_string(i) + ".weight", first.random({speech[i + 1], speech[i]}, start)});
    parameters.push_back({std::to_string(i) + ".bias", first.zeros({speech[i + 1]})});
  }
  const std::int64_t rows = rows_each * runtime.worker_count();
  const Tensors whole{first.random({rows, speech[0]}, Normal{}),
                      cast(first.random({rows}, Uniform{0, 3000}), DType::i32)};
  const Batch batch = shard(runtime.world(), whole);

  const auto movement = [&](DataParallel& trainer, const Batch& given) {
    for (int step = 0; step < 2; ++step) trainer.step(given, 0.01);
    return cast(trainer.weights()[0] - parameters[0].initial, DType::f64).download<double>().get();
  };
  DataParallel together(runtime.world(), parameters, speech_pass);
  std::vector<DataParallel> apart, eager;
  for (const Worker& worker : runtime.workers()) {
    apart.emplace_back(worker, parameters, speech_pass);
    eager.emplace_back(worker, parameters, speech_pass, DataParallelOptions{.record = false});
  }
  const std::vector<double> got = movement(together, batch);
  bench::require(
      bench::relative_error({got.begin(), got.end()}, movement(apart[0], {whole})) < 0.02,
      "the data-parallel step");

  constexpr int steps = 20;
  const auto timed = [&](const std::function<void()>& step) {
    return [&runtime, step] {
      for (int i = 0; i < steps; ++i) step();
      runtime.synchronize();
    };
  };
  const auto independent = [&](std::vector<DataParallel>& trainers) {
    return bench::Peer{"independent", timed([&] {
                         for (std::size_t i = 0; i < trainers.size(); ++i)
                           trainers[i].step({batch[i]}, 0.01);
                       })};
  };
  bench::compare("speech on " + label,
                 {{"data-parallel", timed([&] { together.step(batch, 0.01); })},
                  bench::fastest({independent(apart), independent(eager)})},
                 /*rounds=*/7, steps, "us a step");
}

// The ideal is each stage's time for one micro-batch, while all work apart, m + s - 1 times over.
void measure_pipeline(const Runtime& runtime, const std::string& label) {
  constexpr int micro_batches = 32;
  constexpr std::int64_t width = 4096;
  std::vector<Stage> stages;
  Tensors inputs;
  for (const Worker& worker : runtime.workers()) {
    const Tensor weight =
        worker.random({width, width}, Normal{.stddev = std::sqrt(2.0 / width)}, DType::bf16);
    inputs.push_back(worker.random({1024, width}, Normal{}, DType::bf16));
    stages.push_back({worker, [weight](MicroBatch& batch) {
                        Tensor x = batch.inputs[0];
                        for (int layer = 0; layer < 4; ++layer)
                          x = linear(x, weight, {}, Activation::relu);
                        return Tensors{x};
                      }});
  }
  Pipeline pipeline(stages);
  MicroBatch serial{.inputs = {inputs[0]}};
  for (const Stage& stage : stages) {
    serial.inputs = {serial.inputs[0].to(stage.place.workers()[0])};
    serial.inputs = stage.forward(serial);
  }
  const Tensor difference = pipeline.submit({inputs[0]}).get()[0] - serial.inputs[0];
  bench::require(cast(max(abs(difference)), DType::f32).item<float>().get() == 0, "the pipeline");

  const auto streamed = [&] {
    for (int i = 0; i < micro_batches; ++i) pipeline.submit({inputs[0]});
    runtime.synchronize();
  };
  const auto ideal = [&] {
    for (std::size_t i = 0; i < micro_batches + stages.size() - 1; ++i) {
      for (std::size_t stage = 0; stage < stages.size(); ++stage) {
        MicroBatch own{.inputs = {inputs[stage]}};
        stages[stage].forward(own);
      }
    }
    runtime.synchronize();
  };
  bench::compare("pipeline on " + label, {{"troupe", streamed}, {"ideal", ideal}}, /*rounds=*/7,
                 micro_batches, "us a micro-batch");
}

void check(ncclResult_t status) {
  if (status != ncclSuccess) throw std::runtime_error(ncclGetErrorString(status));
}

void measure_all_reduce(const Runtime& runtime, std::int64_t count) {
  constexpr int calls = 20;
  const int gpus = runtime.worker_count();
  std::vector<ncclComm_t> communicators(gpus);
  check(ncclCommInitAll(communicators.data(), gpus, nullptr));
  std::deque<bench::RawStream> streams;
  std::vector<bench::DeviceArray<float>> arrays;
  Tensors tensors;
  for (const Worker& worker : runtime.workers()) {
    bench::check(cudaSetDevice(worker.gpu()));
    streams.emplace_back();
    arrays.emplace_back(std::vector<float>(count, static_cast<float>(worker.index())));
    tensors.push_back(worker.full({count}, worker.index()));
  }
  const auto raw = [&] {
    for (int call = 0; call < calls; ++call) {
      check(ncclGroupStart());
      for (int gpu = 0; gpu < gpus; ++gpu)
        check(ncclAllReduce(arrays[gpu].get(), arrays[gpu].get(), count, ncclFloat, ncclMax,
                            communicators[gpu], streams[gpu].get()));
      check(ncclGroupEnd());
    }
    for (const bench::RawStream& stream : streams) stream.synchronize();
  };
  const auto ours = [&, world = runtime.world()] {
    for (int call = 0; call < calls; ++call) world.all_reduce(tensors, ReduceOp::max);
    runtime.synchronize();
  };
  raw();
  ours();
  const std::vector wanted(count, static_cast<float>(gpus - 1));
  bench::require(arrays[0].values() == wanted && tensors[0].download<float>().get() == wanted,
                 "all-reduce");
  bench::compare("all-reduce of " + std::to_string(4 * count) + " bytes",
                 {{"raw", raw}, {"troupe", ours}}, /*rounds=*/7, calls, "us");
  for (ncclComm_t communicator : communicators) check(ncclCommDestroy(communicator));
}

}  // namespace

int main() {
  // With the default of 8, the shares' streams would wait for each other in the hardware's queues.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe)
  return bench::run([] {
    const bool shares = gpu_count() == 1;
    const Runtime runtime(
        {.workers = shares ? 4 : 0, .backend = Backend::cuda, .split_sms = shares, .tf32 = true});
    const std::string label =
        shares ? "4 shares of one GPU" : std::to_string(gpu_count()) + " GPUs";
    measure_training(runtime, label);
    measure_pipeline(runtime, label);
    if (shares) return;
    for (const std::int64_t count : {1, 1 << 26}) measure_all_reduce(runtime, count);
  });
}
