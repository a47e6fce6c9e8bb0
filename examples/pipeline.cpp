// A network with one layer on each worker. It is trained as a pipeline, and then streams inference.
// The data is generated: a sample's class is the position of the greatest of its first values.
#include <cmath>
#include <cstdio>

#include <fmt/core.h>

#include "flags.hpp"

using namespace troupe;

namespace {

constexpr std::int64_t inputs = 16, width = 128, classes = 4, rows = 64;
constexpr int micro_batches = 8;

struct Layer {
  Tensor weight, gradient, velocity;
};

Stage make_stage(const Layer& layer, bool last) {
  const auto forward = [=](MicroBatch& batch) -> Tensors {
    const Tensor y =
        linear(batch.inputs[0], layer.weight, {}, last ? Activation::none : Activation::relu);
    batch.saved = {y};
    if (batch.targets.empty()) return {y};
    const auto [losses, error] =
        cross_entropy(y, batch.targets[0], {.scale = 1.0 / (rows * micro_batches)});
    batch.saved = {error};
    return {mean(losses)};
  };
  const auto backward = [=](MicroBatch& batch, const Tensors& gradients) -> Tensors {
    const Tensor error = last ? batch.saved[0] : relu_grad(gradients[0], batch.saved[0]);
    matmul(transpose(error), batch.inputs[0], {.beta = 1}, into(layer.gradient));
    return {matmul(error, layer.weight)};
  };
  return {layer.weight.worker(), forward, backward};
}

Tensor labels_of(const Tensor& x) { return argmax(slice(x, 1, 0, classes), 1); }

void print_report(const char* what, const PipelineReport& report) {
  fmt::print("{}: {:.3f} s, bubble {:.0f}%, stages busy for", what, report.seconds,
             100 * report.bubble);
  for (const double seconds : report.busy_seconds) fmt::print(" {:.3f}", seconds);
  fmt::print(" s\n");
}

void train(Pipeline& pipeline, const std::vector<Layer>& layers, PipelineSchedule schedule) {
  for (int step = 0; step < 100; ++step) {
    std::vector<Tensors> xs, labels;
    for (int i = 0; i < micro_batches; ++i) {
      xs.push_back({layers[0].weight.worker().random({rows, inputs}, Normal{})});
      labels.push_back({labels_of(xs.back()[0])});
    }
    const std::vector<Future<Tensors>> losses = pipeline.train(xs, labels, schedule);
    for (const Layer& layer : layers) {
      sgd_(layer.weight, layer.velocity, layer.gradient, /*rate=*/0.05, /*momentum=*/0.9);
      fill_(layer.gradient, 0);
    }
    if (step % 50 == 0)
      fmt::print("step {:3}  loss {:.4f}\n", step, losses[0].get()[0].item<float>().get());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  Options options{.workers = 3};
  bool gpipe = false;
  example::Flags flags("Trains a network as a pipeline, and then streams inference through it.");
  flags.add("--stages", options.workers, 1, 64, "One worker and one layer each");
  flags.add("--gpipe", gpipe, "The GPipe schedule, instead of one forward and one backward");
  flags.add("--split-sms", options.split_sms, "Give each worker on a GPU its own SMs");
  flags.add_backend(options);
  if (const auto status = flags.parse(argc, argv)) return *status;

  const Runtime runtime(options);
  fmt::print("{}\n", runtime.describe());
  std::vector<Layer> layers;
  std::vector<Stage> stages;
  for (const Worker& worker : runtime.workers()) {
    const bool last = worker.index() + 1 == runtime.worker_count();
    const Shape shape{last ? classes : width, worker.index() == 0 ? inputs : width};
    const Normal he{.stddev = std::sqrt(2 / static_cast<double>(shape[1]))};
    layers.push_back({worker.random(shape, he), worker.zeros(shape), worker.zeros(shape)});
    stages.push_back(make_stage(layers.back(), last));
  }
  Pipeline pipeline(stages);

  train(pipeline, layers,
        gpipe ? PipelineSchedule::gpipe : PipelineSchedule::one_forward_one_backward);
  print_report("training", pipeline.take_report());

  Tensors xs;
  std::vector<Future<Tensors>> answers(32);
  for (Future<Tensors>& answer : answers)
    answer = pipeline.submit({xs.emplace_back(runtime.worker(0).random({rows, inputs}, Normal{}))});
  print_report("inference", pipeline.take_report());
  double accuracy = 0;
  for (std::size_t i = 0; i < xs.size(); ++i) {
    const Tensor guesses = argmax(answers[i].get()[0], 1).to(runtime.worker(0));
    accuracy += mean(cast(guesses == labels_of(xs[i]), DType::f64)).item<double>().get() / 32;
  }
  fmt::print("accuracy on generated data {:.4f}\n", accuracy);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "pipeline: %s\n", error.what()));
  return 1;
}
