// Long runs of dependent small ops, from one thread, timed until the last has finished.
//   chain   in-place element-wise ops of five kinds, on 1,024 floats
//   mixed   an element-wise op, a 64 x 64 product and a softmax in turn, with nothing to fuse
#include <random>

#include "measure.hpp"
#include "raw_launch.cuh"
#include "raw_product.hpp"

namespace {

using namespace troupe;
using bench::DeviceArray;
using bench::Launcher;
using bench::Peer;

constexpr int rounds = 9;
constexpr int side = 64;
constexpr float decay = 0.9995F;

enum class Kind : std::uint8_t { add, scale, shift, abs, maximum };

template <Kind K>
__global__ void in_place(float* x, const float* y, float k) {
  bench::await_inputs();
  const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
  if constexpr (K == Kind::add) x[i] += y[i];
  if constexpr (K == Kind::scale) x[i] *= k;
  if constexpr (K == Kind::shift) x[i] -= k;
  if constexpr (K == Kind::abs) x[i] = fabsf(x[i]);
  if constexpr (K == Kind::maximum) x[i] = fmaxf(x[i], y[i]);
}

// A warp takes a row.
__global__ void softmax_rows(float2* out, const float2* in) {
  bench::await_inputs();
  const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
  const float2 x = in[i];
  const float peak =
      bench::warp_reduce(fmaxf(x.x, x.y), [](float a, float b) { return fmaxf(a, b); });
  const float2 power{__expf(x.x - peak), __expf(x.y - peak)};
  const float scale = 1 / bench::warp_reduce(power.x + power.y, std::plus{});
  out[i] = {power.x * scale, power.y * scale};
}

std::vector<float> random_values(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(0, 1)(random);
  return values;
}

/// x changes, and y does not.
struct Workload {
  std::string name;
  Shape shape;
  int ops;
  std::vector<float> x = random_values(static_cast<int>(shape.count()), 1);
  std::vector<float> y = random_values(static_cast<int>(shape.count()), 2);
  DeviceArray<float> raw_x{x}, raw_y{y};
};

void compare(const Workload& work, const std::vector<double>& wanted,
             const std::function<void(const Launcher&)>& raw,
             const std::function<void(const Tensor&, const Tensor&)>& ours) {
  const bench::RawStream stream;
  std::vector<Peer> launches;
  std::vector<Peer> graphs;
  for (const bool early : bench::launch_settings()) {
    const Launcher launch{stream.get(), early};
    launches.push_back({"raw", [&, launch] {
                          raw(launch);
                          stream.synchronize();
                        }});
    graphs.push_back(
        {"raw graph", [&, graph = bench::RawGraph(stream.get(), [&] { raw(launch); })] {
           graph.launch(stream.get());
           stream.synchronize();
         }});
  }
  std::vector peers{bench::fastest(launches), bench::fastest(graphs)};
  for (const Peer& peer : peers) {
    work.raw_x.set(work.x);
    peer.run();
    bench::require(bench::relative_error(work.raw_x.values(), wanted) < 1e-4,
                   work.name + ", " + peer.name);
  }

  const Runtime runtime({.workers = 1, .backend = Backend::cuda, .tune_products = true});
  const Worker worker = runtime.worker(0);
  const Tensor x = worker.empty(work.shape);
  const Tensor y = worker.upload(work.y, work.shape);
  peers.push_back({"troupe", [&] {
                     ours(x, y);
                     worker.synchronize();
                   }});
  peers.push_back({"troupe recorded", [&, program = record([&] { ours(x, y); })] {
                     program.run();
                     worker.synchronize();
                   }});
  for (const Peer& peer : std::span(peers).subspan(2)) {
    copy_(x, worker.upload(work.x, work.shape));
    peer.run();
    bench::require(bench::relative_error(x.download<float>().get(), wanted) < 1e-4,
                   work.name + ", " + peer.name);
  }
  bench::compare(work.name, peers, rounds, work.ops, "us an op");
}

void measure_chain() {
  const Workload work{"chain", {1024}, 20'000};
  const int cycles = work.ops / 5;
  std::vector<double> wanted(work.x.begin(), work.x.end());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    for (int cycle = 0; cycle < cycles; ++cycle) {
      wanted[i] = std::max<double>(std::abs(((wanted[i] + work.y[i]) * decay) - 0.25), work.y[i]);
    }
  }
  const auto raw = [&](const Launcher& launch) {
    const auto op = [&](auto kernel, float k = 0) {
      launch(kernel, 4, 256, work.raw_x.get(), work.raw_y.get(), k);
    };
    for (int cycle = 0; cycle < cycles; ++cycle) {
      op(in_place<Kind::add>);
      op(in_place<Kind::scale>, decay);
      op(in_place<Kind::shift>, 0.25F);
      op(in_place<Kind::abs>);
      op(in_place<Kind::maximum>);
    }
  };
  compare(work, wanted, raw, [&](const Tensor& x, const Tensor& y) {
    for (int cycle = 0; cycle < cycles; ++cycle) {
      x += y;
      x *= decay;
      x -= 0.25;
      abs(x, into(x));
      maximum(x, y, into(x));
    }
  });
}

void mixed_reference(std::vector<double>& x, const std::vector<float>& y, int cycle) {
  for (int i = 0; i < side * side; ++i) x[i] = cycle % 2 == 0 ? x[i] * 2 : x[i] + y[i];
  for (int row = 0; row < side; ++row) {
    std::array<double, side> powers{};
    double sum = 0;
    for (int column = 0; column < side; ++column) {
      for (int k = 0; k < side; ++k) powers[column] += x[(row * side) + k] * y[(k * side) + column];
      sum += powers[column] = std::exp(powers[column]);
    }
    for (int column = 0; column < side; ++column) x[(row * side) + column] = powers[column] / sum;
  }
}

void measure_mixed() {
  const Workload work{"mixed", {side, side}, 20'004};
  const int cycles = work.ops / 3;
  std::vector<double> wanted(work.x.begin(), work.x.end());
  for (int cycle = 0; cycle < cycles; ++cycle) mixed_reference(wanted, work.y, cycle);

  const DeviceArray<float> logits(work.x.size());
  const bench::RawProduct product(
      {logits.get(), work.raw_x.get(), work.raw_y.get(), side, side, side}, /*tune=*/true);
  const auto raw = [&](const Launcher& launch) {
    for (int cycle = 0; cycle < cycles; ++cycle) {
      launch(cycle % 2 == 0 ? in_place<Kind::scale> : in_place<Kind::add>, 16, 256,
             work.raw_x.get(), work.raw_y.get(), 2.0F);
      product.run(launch.stream);
      launch(softmax_rows, 16, 128, reinterpret_cast<float2*>(work.raw_x.get()),
             reinterpret_cast<const float2*>(logits.get()));
    }
  };
  compare(work, wanted, raw, [&](const Tensor& x, const Tensor& y) {
    for (int cycle = 0; cycle < cycles; ++cycle) {
      cycle % 2 == 0 ? x *= 2 : x += y;
      softmax(matmul(x, y), into(x));
    }
  });
}

}  // namespace

int main() {
  return bench::run([] {
    bench::check(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
    measure_chain();
    measure_mixed();
  });
}
