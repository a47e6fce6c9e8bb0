// The serving workload: a bf16 network of 1024-4096-4096-1024 with bias and ReLU. A request is one
// row, from host memory to host memory.
#pragma once

#include <array>
#include <barrier>
#include <thread>

#include "measure.hpp"

namespace bench {

inline constexpr std::array<std::int64_t, 4> served_widths{1024, 4096, 4096, 1024};
inline constexpr int served_layers = 3;
inline constexpr int most_clients = 64;

inline void report_latencies(const std::string& workload, const std::string& peer,
                             const std::vector<std::vector<double>>& rounds) {
  for (const auto& [name, share] : {std::pair(" p50", 0.5), {" p99", 0.99}}) {
    Samples samples;
    for (std::vector<double> seconds : rounds) {
      const auto at = seconds.begin() +
                      static_cast<std::ptrdiff_t>(share * static_cast<double>(seconds.size() - 1));
      std::ranges::nth_element(seconds, at);
      samples.add(*at);
    }
    report(workload + name, peer, "us", samples, 1e6);
  }
}

/// Each client has a thread, and calls `ask` with its number again as soon as that returns. The
/// first round is a warm-up.
inline void measure_clients(const std::string& workload, const std::string& peer, int clients,
                            const std::function<void(int)>& ask, const char* unit = "rows/s") {
  constexpr int rounds = 6;
  constexpr std::chrono::duration<double> length(0.15);
  std::vector latencies(rounds, std::vector<std::vector<double>>(clients));
  std::vector<Clock::time_point> starts;
  std::barrier together(clients, [&]() noexcept {
    starts.push_back(Clock::now());
  });  // NOLINT(bugprone-exception-escape)
  std::vector<std::jthread> threads(clients);
  for (int client = 0; client < clients; ++client) {
    threads[client] = std::jthread([&, client] {
      together.arrive_and_wait();
      for (int round = 0; round < rounds; ++round) {
        std::vector<double> own;
        do {
          own.push_back(seconds_of([&] { ask(client); }));
        } while (Clock::now() < starts[round] + length);
        latencies[round][client] = std::move(own);
        together.arrive_and_wait();
      }
    });
  }
  threads.clear();

  Samples rates;
  std::vector<std::vector<double>> all;
  for (int round = 1; round < rounds; ++round) {
    std::vector<double>& joined = all.emplace_back();
    for (const std::vector<double>& own : latencies[round])
      joined.insert(joined.end(), own.begin(), own.end());
    rates.add(static_cast<double>(joined.size()) /
              std::chrono::duration<double>(starts[round + 1] - starts[round]).count());
  }
  report(workload, peer, unit, rates);
  report_latencies(workload, peer, all);
}

}  // namespace bench
