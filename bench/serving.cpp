// The serving workload on troupe's server, beside hand-written graphs that do not batch.
#include <deque>
#include <filesystem>

#include <sched.h>
#include <unistd.h>

#include "load.hpp"
#include "raw_product.hpp"

namespace {

using namespace troupe;
using bench::check;
using Row = std::vector<BFloat16>;

constexpr auto widths = bench::served_widths;
constexpr int layers = bench::served_layers;

struct Layer {
  Tensor weights, bias;
  bench::DeviceArray<BFloat16> raw_weights{weights.download<BFloat16>().get()};
  bench::DeviceArray<BFloat16> raw_bias{bias.download<BFloat16>().get()};
};

Tensors forward(const Tensors& weights, const Tensors& inputs) {
  Tensor x = inputs[0];
  for (std::size_t i = 0; i < weights.size(); i += 2)
    x = linear(x, weights[i], weights[i + 1],
               i + 2 == weights.size() ? Activation::none : Activation::relu);
  return {x};
}

class RawClient {
 public:
  RawClient(const std::vector<Layer>& network, std::int64_t rows) : rows_(rows) {
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, sizeof(BFloat16) * rows * (widths[0] + widths[layers])));
    pinned_.reset(static_cast<BFloat16*>(pinned), cudaFreeHost);
    for (const std::int64_t width : widths) values_.emplace_back(rows * width);
    for (int i = 0; i < layers; ++i) {
      products_.emplace_back(bench::Product{.c = values_[i + 1].get(),
                                            .a = values_[i].get(),
                                            .b = network[i].raw_weights.get(),
                                            .m = rows,
                                            .n = widths[i + 1],
                                            .k = widths[i],
                                            .b_transposed = true,
                                            .type = CUDA_R_16BF,
                                            .epilogue = i + 1 < layers ? CUBLASLT_EPILOGUE_RELU_BIAS
                                                                       : CUBLASLT_EPILOGUE_BIAS,
                                            .bias = network[i].raw_bias.get()},
                             /*tune=*/rows > 1);
    }
    graph_ = std::make_unique<bench::RawGraph>(stream_.get(), [&] {
      check(cudaMemcpyAsync(values_[0].get(), pinned, sizeof(BFloat16) * rows * widths[0],
                            cudaMemcpyDefault, stream_.get()));
      for (const bench::RawProduct& product : products_) product.run(stream_.get());
      check(cudaMemcpyAsync(pinned_.get() + (rows * widths[0]), values_[layers].get(),
                            sizeof(BFloat16) * rows * widths[layers], cudaMemcpyDefault,
                            stream_.get()));
    });
  }

  /// The batch counts as formed: only its first row is copied in and out on the host.
  void serve(const Row& request, Row& answer) const {
    std::ranges::copy(request, pinned_.get());
    graph_->launch(stream_.get());
    stream_.synchronize();
    std::copy_n(pinned_.get() + (rows_ * widths[0]), widths[layers], answer.begin());
  }

 private:
  std::int64_t rows_;
  bench::RawStream stream_;
  std::shared_ptr<BFloat16> pinned_;
  std::vector<bench::DeviceArray<BFloat16>> values_;
  std::vector<bench::RawProduct> products_;
  std::unique_ptr<bench::RawGraph> graph_;
};

using CheckAnswer = std::function<void(std::span<const BFloat16>)>;

void measure_raw(const std::vector<Layer>& network, const Row& request,
                 const CheckAnswer& check_answer) {
  std::deque<RawClient> clients;
  std::vector answers(bench::most_clients, Row(widths[layers]));
  for (Row& answer : answers) {
    clients.emplace_back(network, 1).serve(request, answer);
    check_answer(answer);
  }
  for (const int count : {1, 12, bench::most_clients})
    bench::measure_clients("serve " + std::to_string(count), "raw graph", count,
                           [&](int client) { clients[client].serve(request, answers[client]); });

  const RawClient full(network, 256);
  bench::Samples rates;
  for (int round = 0; round < 2000; ++round)
    rates.add(256 / bench::seconds_of([&] { full.serve(request, answers[0]); }));
  check_answer(answers[0]);
  bench::report("serve 8 x 128", "raw graph of 256", "rows/s", rates);
}

// The system sometimes puts the server's threads on one core. Here they start so, and are let go
// during the warm-up.
void measure_from_one_core(const std::function<void(int)>& ask) {
  std::vector<pid_t> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task"))
    threads.push_back(std::stoi(task.path().filename()));
  std::erase(threads, gettid());
  const auto allow = [&](const cpu_set_t& cores) {
    for (const pid_t thread : threads) sched_setaffinity(thread, sizeof(cores), &cores);
  };
  cpu_set_t all, one{};
  bench::require(sched_getaffinity(0, sizeof(all), &all) == 0, "the allowed cores");
  CPU_SET(sched_getcpu(), &one);
  allow(one);
  const std::jthread release([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    allow(all);
  });
  bench::measure_clients("serve 64", "troupe from one core", bench::most_clients, ask);
}

void measure() {
  const Runtime runtime({.workers = 1, .backend = Backend::cuda, .tune_products = true});
  const Worker worker = runtime.worker(0);
  std::vector<Layer> network;
  Tensors weights, exact;
  for (int i = 0; i < layers; ++i) {
    const Normal he{.stddev = std::sqrt(2.0 / static_cast<double>(widths[i]))};
    network.push_back({worker.random({widths[i + 1], widths[i]}, he, DType::bf16),
                       worker.random({widths[i + 1]}, Normal{}, DType::bf16)});
    for (const Tensor& tensor : {network[i].weights, network[i].bias})
      exact.push_back(cast(weights.emplace_back(tensor), DType::f64));
  }
  const Tensor x = worker.random({1, widths[0]}, Normal{}, DType::bf16);
  const std::vector<double> wanted =
      forward(exact, {cast(x, DType::f64)})[0].download<double>().get();
  const CheckAnswer check_answer = [&](std::span<const BFloat16> answer) {
    bench::require(bench::relative_error({answer.begin(), answer.end()}, wanted) < 0.02, "serve");
  };
  measure_raw(network, x.download<BFloat16>().get(), check_answer);

  const Server server({worker}, {{.row = {widths[0]}, .dtype = DType::bf16}}, weights, forward);
  // Each thread sends memory of its own, as real clients would.
  std::vector<HostArray> requests(bench::most_clients);
  for (HostArray& request : requests) request = x.download().get();
  std::vector<Future<HostArrays>> checked(1000);
  for (auto& answer : checked) answer = server.submit({requests[0]});
  for (const auto& answer : checked) check_answer(answer.get()[0].values<BFloat16>());

  const auto ask = [&](int client) { server.submit({requests[client]}).get(); };
  for (const int count : {1, 12, bench::most_clients})
    bench::measure_clients("serve " + std::to_string(count), "troupe", count, ask);
  measure_from_one_core(ask);
  bench::measure_saturated("serve 8 x 128", "rows/s", server, requests, 128);
  for (const int rate : {10'000, 50'000, 150'000})
    bench::measure_arrivals("serve", server, {requests[0]}, rate);
}

}  // namespace

int main() { return bench::run(measure); }
