// Memory must stay flat, and the time for an op level, however long a runtime is driven too hard.
#include <deque>
#include <fstream>
#include <random>
#include <thread>

#include <unistd.h>

#include <troupe/troupe.hpp>

#include "measure.hpp"

namespace {

using namespace troupe;

void report_memory(const std::string& workload, const std::string& when) {
  double all = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> all >> resident;
  bench::report_one(workload + " memory", when, "MB",
                    resident * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1e6);
}

// The producer is faster than the device. Each turn makes and drops a tensor.
void measure_ops(const Worker& worker) {
  const Tensor x = worker.zeros({256}, DType::i32);
  std::int64_t turns = 0;
  const auto drive = [&](int ops) {
    return bench::seconds_of([&] {
      for (int i = 0; i < ops / 2; ++i, ++turns) sub(x + 2, 1, into(x));
      worker.synchronize();
    });
  };
  const auto take = [&](const char* when) {
    bench::Samples seconds;
    for (int round = 0; round < 10; ++round) seconds.add(drive(100'000));
    bench::report("soak", when, "us an op", seconds, 1e6 / 100'000);
    report_memory("soak", when);
  };
  take("1M ops");
  drive(8'000'000);
  take("10M ops");
  for (int i = 0; i < 5000; ++i) std::jthread([&] { drive(2); });
  take("5,000 threads");
  bench::require(max(x).item<int>().get() == turns, "the count of ops");
}

// The server takes a millisecond for a batch of ten, and gets ten times as many requests.
void measure_overload(const Worker& worker) {
  using namespace std::chrono_literals;
  const auto slow = [&](const Tensors& /*weights*/, const Tensors& inputs) {
    worker.launch({.writes = inputs, .capturable = true}, [](LaunchContext& context) {
      context.enqueue([] { std::this_thread::sleep_for(1ms); });
    });
    return inputs;
  };
  const Server server({worker}, {{.row = {1024}}}, {}, slow,
                      {.max_batch = 10, .queue_rows = 1000, .when_full = WhenFull::refuse});
  const std::vector<float> row(1024);
  for (const char* when : {"1 s", "3 s"}) {
    bench::Samples refusals;
    const bench::Clock::time_point start = bench::Clock::now();
    for (int i = 0; i < (when[0] == '1' ? 100'000 : 200'000); ++i) {
      while (bench::Clock::now() < start + (10us * i)) {
      }
      HostArrays request{HostArray(row, {1, 1024})};
      const bench::Clock::time_point before = bench::Clock::now();
      try {
        server.submit(std::move(request));
      } catch (const Error&) {
        if (i % 64 == 0)
          refusals.add(std::chrono::duration<double>(bench::Clock::now() - before).count());
      }
    }
    bench::report("overload refusal", when, "us", refusals, 1e6);
    report_memory("overload", when);
  }
}

// Each request has a random length, and its answer is the mean of its one value.
void measure_sequences(const Worker& worker) {
  const auto model = [](const Tensors& /*weights*/, const Tensors& inputs, const Packing& packing) {
    return Tensors{pool_sequences(inputs[0], packing.starts)};
  };
  const Server server({worker}, {{.dtype = DType::f64}}, {}, model, {.max_length = 128});
  std::mt19937 random(1);
  std::deque<Future<HostArrays>> open;
  int sent = 0, answered = 0;
  for (const auto& [when, end] :
       {std::pair{"100,000 requests", 100'000}, {"1M requests", 1'000'000}}) {
    for (; answered < end; ++answered, open.pop_front()) {
      for (; sent < answered + 512; ++sent) {
        const std::vector<double> values(1 + (random() % 128), sent);
        open.push_back(server.submit({HostArray(values, {std::ssize(values)})}));
      }
      bench::require(open.front().get()[0].values<double>()[0] == answered, "a sequence's answer");
    }
    report_memory("sequences", when);
  }
}

}  // namespace

int main() {
  return bench::run([] {
    const Runtime runtime({.workers = 1});
    measure_ops(runtime.worker(0));
    measure_overload(runtime.worker(0));
    measure_sequences(runtime.worker(0));
  });
}
