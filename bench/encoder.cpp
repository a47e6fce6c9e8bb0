// An encoder of MiniLM's shape in f16, served from host memory to host memory. A request is 8 to
// 128 tokens, and its answer is the mean of their outputs.
#include "examples/encoder.hpp"

#include "load.hpp"

namespace {

using namespace troupe;

constexpr std::int64_t layers = 6, heads = 12, width = 384, vocabulary = 30'522;
constexpr std::int64_t shortest = 8, longest = 128, lengths = longest - shortest + 1;

Tensors make_weights(const Worker& worker) {
  const auto drawn = [&](const Shape& shape, double mean = 0) {
    return worker.random(shape, Normal{mean, 0.05}, DType::f16);
  };
  Tensors weights{drawn({vocabulary, width}), drawn({longest, width})};
  const auto dense = [&](std::int64_t outputs, std::int64_t inputs) {
    weights.insert(weights.end(), {drawn({outputs, inputs}), drawn({outputs})});
  };
  const auto norm = [&] { weights.insert(weights.end(), {drawn({width}, 1), drawn({width})}); };
  norm();
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    dense(3 * width, width);
    dense(width, width);
    norm();
    dense(4 * width, width);
    dense(width, 4 * width);
    norm();
  }
  return weights;
}

// Each length is as common as any other. torch_encoder.py has the same ones.
std::vector<HostArray> make_requests(const Worker& worker) {
  std::vector<HostArray> requests;
  for (std::int64_t i = 0; i < 8 * lengths; ++i) {
    const Tensor ids = worker.random({shortest + (37 * i % lengths)}, Uniform{0, vocabulary - 1});
    requests.push_back(cast(ids, DType::i32).download().get());
  }
  return requests;
}

// Against each request alone, in f32.
void check_answers(const Server& server, const Tensors& weights,
                   const std::vector<HostArray>& requests) {
  const Worker worker = weights[0].worker();
  Tensors wide;
  for (const Tensor& weight : weights) wide.push_back(cast(weight, DType::f32));
  std::vector<Future<HostArrays>> answers;
  answers.reserve(requests.size());
  for (const HostArray& request : requests) answers.push_back(server.submit({request}));
  for (std::size_t i = 0; i < requests.size(); i += 23) {
    const std::int64_t length = requests[i].shape()[0];
    const Tensor alone =
        example::encode(wide, heads, worker.upload(requests[i]),
                        {worker.arange(0, length + 1, length), worker.arange(0, length)});
    const std::span got = answers[i].get()[0].values<Half>();
    bench::require(bench::relative_error({got.begin(), got.end()},
                                         cast(alone, DType::f64).download<double>().get()) < 0.01,
                   "encoder");
  }
}

// The share of the tokens that were padding, between two looks.
double padding_share(const ServerStats& before, const ServerStats& after) {
  double all = 0;
  for (const auto& [size, count] : after.batches)
    all += static_cast<double>(size) * static_cast<double>(count - before.batches.at(size));
  return 1 - (static_cast<double>(after.batched_rows - before.batched_rows) / all);
}

void measure() {
  const Runtime runtime({.workers = 1, .backend = Backend::cuda});
  const Tensors weights = make_weights(runtime.worker(0));
  const std::vector<HostArray> requests = make_requests(runtime.worker(0));
  const auto model = [](const Tensors& own, const Tensors& inputs, const Packing& packing) {
    return Tensors{example::encode(own, heads, inputs[0], packing)};
  };
  const bench::Clock::time_point start = bench::Clock::now();
  const Server server(runtime.workers(), {{.dtype = DType::i32}}, weights, model,
                      {.max_length = longest});
  bench::report_one("encoder start", "troupe", "s",
                    bench::Seconds(bench::Clock::now() - start).count());
  bench::report_one("encoder start", "limit", "s", 5);
  check_answers(server, weights, requests);

  for (const int count : {1, 8, bench::most_clients}) {
    std::vector<std::size_t> asked(count);
    const auto ask = [&](int client) {
      server.submit({requests[((asked[client]++ * count) + client) % requests.size()]}).get();
    };
    bench::measure_clients("encoder " + std::to_string(count), "troupe", count, ask, "requests/s");
  }
  const ServerStats before = server.stats();
  bench::measure_saturated("encoder 512", "requests/s", server, requests, 64);
  bench::report_one("encoder 512 padding", "troupe", "%",
                    100 * padding_share(before, server.stats()));
  for (const int rate : {2'000, 20'000, 100'000})
    bench::measure_arrivals("encoder", server, requests, rate);
}

}  // namespace

int main() { return bench::run(measure); }
