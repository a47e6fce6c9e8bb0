// Timing and reporting, shared by the benchmarks.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

using Clock = std::chrono::steady_clock;

template <class Work>
double seconds_of(const Work& work) {
  const Clock::time_point start = Clock::now();
  work();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Fused kernels are compiled in the background. This gives them two seconds.
inline void warm_up(const std::function<void()>& work) {
  for (const auto end = Clock::now() + std::chrono::seconds(2); Clock::now() < end;) work();
}

class Samples {
 public:
  void add(double value) { values_.insert(std::ranges::upper_bound(values_, value), value); }
  double quantile(double share) const {
    return values_.at(static_cast<std::size_t>(share * static_cast<double>(values_.size() - 1)));
  }
  double median() const { return quantile(0.5); }
  double mean() const {
    double total = 0;
    for (const double value : values_) total += value;
    return total / static_cast<double>(values_.size());
  }

 private:
  std::vector<double> values_;
};

/// A benchmark checks its results before its times mean anything.
inline void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error("wrong result: " + what);
}

/// One line of JSON, for report.py. `scale` turns the samples into the unit.
inline void report(const std::string& workload, const std::string& peer, const char* unit,
                   const Samples& samples, double scale = 1) {
  std::printf(
      R"({"workload": "%s", "peer": "%s", "unit": "%s", "median": %g, "low": %g, "high": %g, "mean": %g})"
      "\n",
      workload.c_str(), peer.c_str(), unit, samples.median() * scale, samples.quantile(0.1) * scale,
      samples.quantile(0.9) * scale, samples.mean() * scale);
  static_cast<void>(std::fflush(stdout));
}

inline void report_one(const std::string& workload, const std::string& peer, const char* unit,
                       double value) {
  Samples samples;
  samples.add(value);
  report(workload, peer, unit, samples);
}

/// One way to do a workload. `run` does it and returns when it has finished.
struct Peer {
  std::string name;
  std::function<void()> run;
  Samples seconds{};
};

/// The peers take turns, so that all meet the same clocks and the same noise. Reports the time for
/// each of the `units` of work that a run does.
inline void compare(const std::string& workload, std::vector<Peer> peers, int rounds, int units,
                    const char* unit) {
  for (int round = 0; round <= rounds; ++round) {
    for (Peer& peer : peers) {
      const double seconds = seconds_of(peer.run);
      if (round > 0) peer.seconds.add(seconds);
    }
  }
  for (const Peer& peer : peers) report(workload, peer.name, unit, peer.seconds, 1e6 / units);
}

/// The one that runs fastest, in a short trial.
inline Peer fastest(const std::vector<Peer>& settings) {
  std::vector<double> least(settings.size(), 1e9);
  for (int round = 0; round < 3; ++round) {
    for (std::size_t i = 0; i < settings.size(); ++i)
      least[i] = std::min(least[i], seconds_of(settings[i].run));
  }

  return settings.at(std::ranges::min_element(least) - least.begin());
}

/// The distance between them, as a share of the length of `wanted`.
inline double relative_error(const std::vector<float>& got, const std::vector<double>& wanted) {
  double error = 0;
  double length = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    error += std::pow(got.at(i) - wanted[i], 2);
    length += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / length);
}

/// The body of a benchmark's `main`.
template <class Body>
int run(const Body& body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
    return 1;
  }
}

}  // namespace bench
