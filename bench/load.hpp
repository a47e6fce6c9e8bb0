// Clients of a server that do not wait for each answer.
#pragma once

#include <atomic>
#include <deque>

#include <troupe/troupe.hpp>

#include "clients.hpp"

namespace bench {

using Seconds = std::chrono::duration<double>;

/// Eight threads keep so many requests outstanding each. Each goes round its own eighth of them.
inline void measure_saturated(const std::string& workload, const char* unit,
                              const troupe::Server& server,
                              const std::vector<troupe::HostArray>& requests, std::size_t each) {
  constexpr std::size_t count = 8;
  Samples rates;
  for (int round = 0; round < 5; ++round) {
    const std::uint64_t before = server.stats().succeeded;
    const double seconds = seconds_of([&] {
      std::vector<std::jthread> threads(count);
      for (std::size_t thread = 0; thread < count; ++thread) {
        threads[thread] =
            std::jthread([&, next = thread, end = Clock::now() + Seconds(0.15)]() mutable {
              std::deque<troupe::Future<troupe::HostArrays>> open;
              do {
                for (; open.size() < each && Clock::now() < end; next += count)
                  open.push_back(server.submit({requests[next % requests.size()]}));
                std::move(open.front()).get();
                open.pop_front();
              } while (!open.empty());
            });
      }
    });
    rates.add(static_cast<double>(server.stats().succeeded - before) / seconds);
  }
  report(workload, "troupe", unit, rates);
}

/// Requests come on a clock, whatever the answers do, and latency counts from when each was due.
inline void measure_arrivals(const std::string& workload, const troupe::Server& server,
                             const std::vector<troupe::HostArray>& requests, int rate) {
  std::vector<std::vector<double>> rounds(3);
  for (std::vector<double>& latencies : rounds) {
    const Clock::time_point start = Clock::now();
    const auto due = [&](std::size_t i) { return start + Seconds(static_cast<double>(i) / rate); };
    std::vector<troupe::Future<troupe::HostArrays>> answers(rate / 5);
    std::atomic<std::size_t> sent = 0;
    const std::jthread sender([&] {
      for (; sent < answers.size(); ++sent) {
        while (Clock::now() < due(sent)) {
        }
        answers[sent] = server.submit({requests[sent % requests.size()]});
      }
    });
    for (std::size_t i = 0; i < answers.size(); ++i) {
      while (sent <= i) std::this_thread::yield();
      std::move(answers[i]).get();
      latencies.push_back(Seconds(Clock::now() - due(i)).count());
    }
  }
  report_latencies(workload + " at " + std::to_string(rate) + "/s", "troupe", rounds);
}

}  // namespace bench
