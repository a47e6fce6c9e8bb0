// The serving workload on libtorch, in two ways: with a stream and pinned buffers for each thread,
// and with a thread that batches. Bias and ReLU are part of each product.
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <mutex>

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>

#include "clients.hpp"

namespace {

using bench::served_layers;
using bench::served_widths;

struct Network {
  at::Tensor forward(at::Tensor x) const {
    for (int i = 0; i + 1 < served_layers; ++i) x = at::_addmm_activation(biases[i], x, weights[i]);
    return at::addmm(biases.back(), x, weights.back());
  }

  std::vector<at::Tensor> weights, biases;
};

struct Client {
  void ask(const Network& network, const at::Tensor& request) const {
    const c10::InferenceMode inference;
    const c10::cuda::CUDAStreamGuard guard(stream);
    std::memcpy(in.data_ptr(), request.data_ptr(), request.nbytes());
    out.copy_(network.forward(on_gpu.copy_(in, /*non_blocking=*/true)), /*non_blocking=*/true);
    stream.synchronize();
    std::memcpy(answer.data_ptr(), out.data_ptr(), out.nbytes());
  }

  c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  at::Tensor answer = at::empty({1, served_widths.back()}, at::kBFloat16);
  at::Tensor out = answer.pin_memory();
  at::Tensor in = at::empty({1, served_widths[0]}, at::kBFloat16).pin_memory();
  at::Tensor on_gpu = in.cuda();
};

/// Its thread takes all that has queued, and replays a graph for the next power of two. Each graph
/// copies from pinned memory and back. The thread spins, so that it never has to be woken.
class Batcher {
 public:
  struct alignas(128) Request {
    const void* row;
    void* answer;
    std::atomic<bool> is_done = false;
  };

  explicit Batcher(const Network& network) {
    const c10::InferenceMode inference;
    const c10::cuda::CUDAStreamGuard guard(stream_);
    for (std::int64_t rows = 1; rows <= bench::most_clients; rows *= 2) {
      const auto send = [&] {
        const at::Tensor x = on_gpu_.slice(0, 0, rows);
        copy(x, in_, x.nbytes());
        const at::Tensor y = network.forward(x);
        copy(out_, y, y.nbytes());
      };
      send();
      stream_.synchronize();
      graphs_.emplace_back().capture_begin();
      send();
      graphs_.back().capture_end();
    }
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  /// A client that `yields` stays awake, so that it need not be woken.
  void ask(Request& request, bool yields) {
    request.is_done = false;
    {
      const std::lock_guard lock(mutex_);
      queue_.push_back(&request);
    }
    has_requests_ = true;
    while (yields && !request.is_done) std::this_thread::yield();
    request.is_done.wait(false);
  }

 private:
  void copy(const at::Tensor& to, const at::Tensor& from, std::size_t bytes) const {
    C10_CUDA_CHECK(
        cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), bytes, cudaMemcpyDefault, stream_));
  }

  void run(const std::stop_token& stop) {
    const c10::cuda::CUDAStreamGuard guard(stream_);
    auto *const in = in_.data_ptr<at::BFloat16>(), *const out = out_.data_ptr<at::BFloat16>();
    for (std::vector<Request*> batch; !stop.stop_requested(); batch.clear()) {
      if (!has_requests_ || !has_requests_.exchange(false)) continue;
      {
        const std::lock_guard lock(mutex_);
        batch.swap(queue_);
      }
      if (batch.empty()) continue;
      for (std::size_t i = 0; i < batch.size(); ++i)
        std::memcpy(in + (i * served_widths[0]), batch[i]->row, sizeof(*in) * served_widths[0]);
      graphs_[std::bit_width(batch.size() - 1)].replay();
      stream_.synchronize();
      for (std::size_t i = 0; i < batch.size(); ++i) {
        std::memcpy(batch[i]->answer, out + (i * served_widths.back()),
                    sizeof(*out) * served_widths.back());
        batch[i]->is_done = true;
        batch[i]->is_done.notify_one();
      }
    }
  }

  c10::cuda::CUDAStream stream_ = c10::cuda::getStreamFromPool();
  at::Tensor in_ = at::zeros({bench::most_clients, served_widths[0]}, at::kBFloat16).pin_memory();
  at::Tensor out_ =
      at::zeros({bench::most_clients, served_widths.back()}, at::kBFloat16).pin_memory();
  at::Tensor on_gpu_ = in_.cuda();
  std::deque<at::cuda::CUDAGraph> graphs_;
  std::mutex mutex_;
  std::vector<Request*> queue_;
  std::atomic<bool> has_requests_ = false;
  std::jthread thread_;
};

void measure() {
  Network network;
  const at::Tensor request = at::randn({1, served_widths[0]}).to(at::kBFloat16);
  at::Tensor wanted = request.cuda().to(at::kDouble);
  for (int i = 0; i < served_layers; ++i) {
    const double scale = std::sqrt(2.0 / static_cast<double>(served_widths[i]));
    network.weights.push_back(
        (at::randn({served_widths[i + 1], served_widths[i]}, at::kCUDA) * scale)
            .to(at::kBFloat16)
            .t());
    network.biases.push_back(at::randn({served_widths[i + 1]}, at::kCUDA).to(at::kBFloat16));
    wanted = at::addmm(network.biases[i].to(at::kDouble), i == 0 ? wanted : wanted.relu(),
                       network.weights[i].to(at::kDouble));
  }
  wanted = wanted.cpu();
  const std::vector<Client> clients(bench::most_clients);
  const auto check_answers = [&] {
    for (const Client& client : clients) {
      bench::require(((client.answer - wanted).norm() / wanted.norm()).item<double>() < 0.02,
                     "libtorch's answer");
      client.answer.zero_();
    }
  };
  for (const Client& client : clients) client.ask(network, request);
  check_answers();
  for (const int count : {1, 12, bench::most_clients})
    bench::measure_clients("serve " + std::to_string(count), "libtorch", count,
                           [&](int client) { clients[client].ask(network, request); });
  check_answers();

  std::deque<Batcher::Request> requests;
  for (const Client& client : clients)
    requests.emplace_back(client.in.data_ptr(), client.answer.data_ptr());
  Batcher batcher(network);
  for (const bool yields : {false, true}) {
    for (const int count : {1, 12, bench::most_clients}) {
      bench::measure_clients("serve " + std::to_string(count),
                             yields ? "batcher, yielding" : "batcher, sleeping", count,
                             [&](int client) { batcher.ask(requests[client], yields); });
    }
    check_answers();
  }
}

}  // namespace

int main() { return bench::run(measure); }
