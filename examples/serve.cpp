// Classifies the test images from many threads, one image to a request, with the weights that
// `train_mlp --save` has written.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <future>

#include <fmt/core.h>

#include "dataset.hpp"
#include "flags.hpp"
#include "mlp.hpp"

using namespace troupe;

namespace {

Tensors load_weights(const std::string& path, const Worker& worker) {
  const SafetensorsFile file(path);
  Tensors weights;
  for (int layer = 1; layer <= 3; ++layer) {
    for (const char* part : {"weight", "bias"})
      weights.push_back(file.read(fmt::format("weights.layer{}.{}", layer, part), worker));
  }
  return weights;
}

// Takes images until none are left, and returns how many it got right.
int ask(const Server& server, const example::Samples& samples, std::atomic<std::int64_t>& next) {
  const std::span labels = samples.labels.values<std::int32_t>();
  const HostArray request({1, samples.images.shape()[1]}, samples.images.dtype());
  const std::size_t bytes = request.bytes().size();
  int right = 0;
  for (std::int64_t i = next++; i < std::ssize(labels); i = next++) {
    std::memcpy(request.bytes().data(), &samples.images.bytes()[i * bytes], bytes);
    const HostArrays answer = server.submit({request}).get();
    if (answer[0].values<std::int64_t>()[0] == labels[i]) ++right;
  }
  return right;
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  std::string data = "/usr/share/datasets/fashion-mnist";
  std::string checkpoint;
  int clients = 16;
  bool metrics = false;
  example::Flags flags("Serves the network of train_mlp to many threads.");
  flags.add_runtime(options);
  flags.add("--weights", checkpoint, "The file that train_mlp --save has written");
  flags.add("--data", data, "A folder with four IDX files, gzipped or not");
  flags.add("--clients", clients, 1, 4096, "Threads, each of which waits for its answers");
  flags.add("--metrics", metrics, "Also print the server's metrics, for Prometheus");
  if (const auto status = flags.parse(argc, argv)) return *status;
  if (checkpoint.empty())
    throw std::runtime_error("give --weights FILE; make one with train_mlp --save FILE");

  const example::Dataset set = example::load_dataset(data);
  const Runtime runtime(options);
  fmt::print("{}\n", runtime.describe());
  const Server server(runtime.workers(), {{.row = {set.pixels}, .dtype = set.test.images.dtype()}},
                      load_weights(checkpoint, runtime.worker(0)),
                      [&](const Tensors& weights, const Tensors& inputs) {
                        const Tensor x = cast(inputs[0], DType::f32) * set.scale;
                        return Tensors{argmax(example::mlp_forward(weights, x).back(), /*axis=*/1)};
                      });

  const auto start = std::chrono::steady_clock::now();
  std::atomic<std::int64_t> next = 0;
  std::vector<std::future<int>> counts(clients);
  for (std::future<int>& count : counts)
    count = std::async(std::launch::async, [&] { return ask(server, set.test, next); });
  double right = 0;
  for (std::future<int>& count : counts) right += count.get();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  const ServerStats stats = server.stats();
  const auto images = static_cast<double>(stats.succeeded);
  if (metrics) fmt::print("{}", to_prometheus({stats}));
  fmt::print(
      "{} clients: {:.0f} images/s, latency p50 {:.0f} us, p99 {:.0f} us\ntest accuracy {:.4f}\n",
      clients, images / elapsed.count(), 1e6 * stats.p50_seconds, 1e6 * stats.p99_seconds,
      right / images);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "serve: %s\n", error.what()));
  return 1;
}
