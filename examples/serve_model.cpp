// Serves any model that torch.export has saved. Client threads ask for one row at a time.
#include <chrono>
#include <cstdio>
#include <future>

#include <fmt/core.h>

#include "flags.hpp"
#include "rows.hpp"

using namespace troupe;

namespace {

HostArray row_of(const HostArray& all, std::int64_t row) {
  Shape shape = all.shape();
  shape[0] = 1;
  HostArray one(shape, all.dtype());
  std::ranges::copy(all.bytes().subspan(row * one.bytes().size(), one.bytes().size()),
                    one.bytes().begin());
  return one;
}

HostArrays zeros_for(const ImportedModel& model) {
  HostArrays all;
  for (ImportedModel::Input input : model.inputs()) {
    if (input.shape.rank() > 0) input.shape[0] = 64;
    std::ranges::fill(all.emplace_back(input.shape, input.dtype).bytes(), std::byte{0});
  }
  return all;
}

}  // namespace

int main(int argc, char** argv) try {
  Options options;
  std::string path, input_paths, save;
  int clients = 16, max_batch = 64;
  example::Flags flags("Serves a .pt2 file, which was exported with a dynamic first axis.");
  flags.add_runtime(options);
  flags.add("--model", path, "The .pt2 file");
  flags.add("--inputs", input_paths, "An .npy file for each input, with commas. By default, zeros");
  flags.add("--save", save, "An .npy file to write the first output to");
  flags.add("--clients", clients, 1, 1024, "Threads that ask");
  flags.add("--max-batch", max_batch, 1, 1 << 20, "The most rows in a batch");
  if (const auto status = flags.parse(argc, argv)) return *status;
  if (path.empty()) throw std::runtime_error("give a .pt2 file with --model");
  if (!save.empty()) example::require_writable(save);

  const ImportedModel model = import_model(path);
  const HostArrays inputs = input_paths.empty() ? zeros_for(model) : example::map_rows(input_paths);
  std::vector<ServerInput> forms;
  for (const HostArray& each : input_paths.empty() ? HostArrays{} : inputs)
    forms.push_back(
        {Shape(std::vector(each.shape().begin() + 1, each.shape().end())), each.dtype()});
  const Runtime runtime(options);
  const Server server = model.serve(runtime.workers(), model.weights(runtime.worker(0)),
                                    {.max_batch = max_batch}, forms);
  fmt::print("{}\n", runtime.describe());

  const auto ask = [&](std::int64_t row) {
    HostArrays request;
    for (const HostArray& each : inputs) request.push_back(row_of(each, row));
    return server.submit(std::move(request)).get()[0];
  };
  const HostArray first = ask(0);
  Shape shape = first.shape();
  const std::int64_t rows = shape[0] = inputs[0].shape()[0];
  const HostArray answers(shape, first.dtype());
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::future<void>> threads;
  threads.reserve(clients);
  for (int client = 0; client < clients; ++client) {
    threads.push_back(std::async(std::launch::async, [&, client] {
      for (std::int64_t row = client; row < rows; row += clients)
        std::ranges::copy(ask(row).bytes(),
                          answers.bytes().subspan(row * first.bytes().size()).begin());
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  fmt::print("answers of {}, at {:.0f} rows/s, with a median latency of {:.2f} ms\n",
             to_string(shape), static_cast<double>(rows) / elapsed.count(),
             1e3 * server.stats().p50_seconds);
  if (!save.empty()) save_npy(save, answers);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "serve_model: %s\n", error.what()));
  return 1;
}
