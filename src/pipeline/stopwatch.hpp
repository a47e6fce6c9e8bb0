// A pipeline's times, from events around each pass.
#pragma once

#include <deque>
#include <optional>

#include <troupe/pipeline.hpp>
#include <troupe/stream.hpp>

namespace troupe::detail {

class Stopwatch {
 public:
  /// The whole time is measured on `home`, the first stage's worker.
  Stopwatch(Worker home, std::size_t stages) : home_(std::move(home)), busy_(stages) {}

  void add(int stage, const Event& start, const Event& end) {
    if (!origin_) origin_ = start;
    passes_.push_back({stage, start, end});
    // Reading a time is a round trip to the worker, so it is done late.
    while (passes_.size() > 512 && passes_.front().end.ready()) count_oldest();
  }

  /// The work so far ends with the latest pass.
  void pause() {
    if (passes_.empty()) return;
    const Stream clock = home_.side_stream(1);
    clock.wait(passes_.back().end);
    finish_ = clock.record();
  }

  PipelineReport take() {
    while (!passes_.empty()) count_oldest();
    PipelineReport report{.busy_seconds = std::exchange(busy_, std::vector<double>(busy_.size()))};
    if (origin_ && finish_) report.seconds = seconds_between(*origin_, *finish_);
    origin_ = finish_ = std::nullopt;
    double busy = 0;
    for (const double seconds : report.busy_seconds)
      busy += seconds / static_cast<double>(busy_.size());
    if (report.seconds > busy) report.bubble = 1 - (busy / report.seconds);
    return report;
  }

 private:
  struct Timed {
    int stage;
    Event start, end;
  };

  void count_oldest() {
    const Timed pass = std::move(passes_.front());
    passes_.pop_front();
    busy_[pass.stage] += seconds_between(pass.start, pass.end);
  }

  Worker home_;
  std::vector<double> busy_;
  std::deque<Timed> passes_;
  std::optional<Event> origin_, finish_;
};

}  // namespace troupe::detail
