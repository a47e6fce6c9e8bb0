// What a message costs, beside a raw CUDA launch of a like kernel. The two take turns in short
// rounds, so that both meet the same clocks and the same noise.
#include <thread>

#include <troupe/troupe.hpp>

#include "measure.hpp"
#include "raw_cuda.hpp"

namespace {

using bench::check;
using bench::Samples;
using bench::seconds_of;
using troupe::Tensor;

constexpr int elements = 1024;
constexpr int burst = 256;
constexpr int rounds = 40;
// The first of each series wakes the worker and warms the caches, and is not counted.
constexpr int per_round = 25;

__global__ void add_one(float* out, const float* in) {
  const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
  out[i] = in[i] + 1;
}

struct Raw {
  Raw() { check(cudaMemsetAsync(data, 0, sizeof(float) * 2 * elements, stream.get())); }

  float* op() const {
    add_one<<<elements / 256, 256, 0, stream.get()>>>(data + elements, data);
    return data + elements;
  }
  void wait() const { check(cudaStreamSynchronize(stream.get())); }
  float result() const {
    float value = 0;
    wait();
    check(cudaMemcpy(&value, data + (2 * elements) - 1, sizeof(value), cudaMemcpyDeviceToHost));
    return value;
  }

  bench::RawStream stream;
  std::shared_ptr<void> memory = bench::device_memory(sizeof(float) * 2 * elements);
  float* data = static_cast<float*>(memory.get());
};

struct Troupe {
  troupe::Runtime runtime{{.workers = 1, .backend = troupe::Backend::cuda}};
  troupe::Worker worker = runtime.worker(0);
  Tensor x = worker.zeros({elements});

  Tensor op() const { return troupe::add(x, 1); }
  void wait() const { worker.synchronize(); }
  float result() const { return troupe::min(troupe::add(x, 1)).item<float>().get(); }
};

struct Times {
  Samples send, awake, asleep;
};

template <class Peer>
void measure_round(const Peer& peer, Times& times) {
  const auto op_and_wait = [&] {
    // The result is kept, or there would be no need to compute it.
    [[maybe_unused]] const auto result = peer.op();
    peer.wait();
  };
  for (int i = 0; i <= per_round; ++i) {
    const double sending = seconds_of([&] {
      for (int j = 0; j < burst; ++j) peer.op();
    });
    peer.wait();
    if (i > 0) times.send.add(sending / burst);
  }
  for (int i = 0; i <= 4 * per_round; ++i) {
    const double seconds = seconds_of(op_and_wait);
    if (i > 0) times.awake.add(seconds);
  }
  for (int i = 0; i < 5; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    times.asleep.add(seconds_of(op_and_wait));
  }
}

void measure() {
  check(cudaSetDeviceFlags(cudaDeviceScheduleSpin));
  const Raw raw;
  const Troupe ours;
  raw.op();
  bench::require(raw.result() == 1 && ours.result() == 1, "0 + 1");
  Times raw_times;
  Times our_times;
  for (int round = 0; round < rounds; ++round) {
    measure_round(raw, raw_times);
    measure_round(ours, our_times);
  }

  for (const auto& [peer, times] :
       {std::pair("raw", &raw_times), std::pair("troupe", &our_times)}) {
    bench::report("send", peer, "us", times->send, 1e6);
    bench::report("op and wait, awake", peer, "us", times->awake, 1e6);
    bench::report("op and wait, after 5 ms idle", peer, "us", times->asleep, 1e6);
  }
}

}  // namespace

int main() { return bench::run(measure); }
