// What workers cost when they have nothing to do, and when there are more of them than cores.
#include <ctime>
#include <thread>

#include <sched.h>

#include <troupe/troupe.hpp>

#include "measure.hpp"

namespace {

using namespace troupe;

// The threads that start after this inherit it.
void keep_to_two_cores() {
  cpu_set_t allowed;
  cpu_set_t two;
  CPU_ZERO(&two);
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  for (int core = 0; core < CPU_SETSIZE && CPU_COUNT(&two) < 2; ++core) {
    if (CPU_ISSET(core, &allowed)) CPU_SET(core, &two);
  }
  sched_setaffinity(0, sizeof(two), &two);
}

void measure_idle() {
  const Runtime runtime({.workers = 8});
  std::vector<Tensor> ones;
  for (const Worker& worker : runtime.workers()) ones.push_back(worker.full({1024}, 1));
  all_reduce(ones);
  bench::require(min(ones[0]).item<float>().get() == 8, "all_reduce");
  // OpenBLAS's own threads spin for a moment after the process starts.
  std::this_thread::sleep_for(std::chrono::milliseconds(500));

  const std::clock_t before = std::clock();
  const double wall =
      bench::seconds_of([] { std::this_thread::sleep_for(std::chrono::seconds(2)); });
  const double cpu = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  bench::report_one("idle", "troupe", "% of a core", 100 * cpu / wall);
}

// Eight chains of ops, spread over the workers, which meet after every few ops.
double seconds_for_chains(int workers) {
  const Runtime runtime({.workers = workers, .backend = Backend::host});
  std::vector<Tensor> chains;
  std::vector<Tensor> averages;
  for (const Worker& worker : runtime.workers())
    averages.push_back(worker.full({128, 128}, 1.0 / 128));
  chains.reserve(8);
  for (int i = 0; i < 8; ++i) chains.push_back(runtime.worker(i % workers).zeros({512, 128}));
  runtime.synchronize();
  const double seconds = bench::seconds_of([&] {
    for (int step = 0; step < 100; ++step) {
      for (const Tensor& chain : chains) {
        for (int i = 0; i < 2; ++i)
          sigmoid(matmul(chain, averages[chain.worker().index()]), into(chain));
      }
      barrier(runtime.workers());
    }
    runtime.synchronize();
  });
  // The fixed point of the sigmoid.
  bench::require(std::abs(chains.back().download<float>().get()[0] - 0.659046F) < 1e-5F, "chain");
  return seconds;
}

void measure_crowding() {
  keep_to_two_cores();
  bench::Samples two;
  bench::Samples eight;
  for (int round = 0; round < 5; ++round) {
    two.add(seconds_for_chains(2));
    eight.add(seconds_for_chains(8));
  }
  bench::report("two cores", "2 host workers", "ms", two, 1e3);
  bench::report("two cores", "8 host workers", "ms", eight, 1e3);
}

}  // namespace

int main() {
  return bench::run([] {
    measure_idle();
    measure_crowding();
  });
}
