// The serving workload on libtorch, with a stream and pinned buffers for each thread. It does not
// batch. Bias and ReLU are part of each product.
#include <cstring>

#include <ATen/ATen.h>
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
  for (const Client& client : clients) {
    client.ask(network, request);
    bench::require(((client.answer - wanted).norm() / wanted.norm()).item<double>() < 0.02,
                   "libtorch's answer");
  }
  for (const int count : {1, 12, bench::most_clients})
    bench::measure_clients("serve " + std::to_string(count), "libtorch", count,
                           [&](int client) { clients[client].ask(network, request); });
}

}  // namespace

int main() { return bench::run(measure); }
