// Follows what the device has made of the steps, without holding it up.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>

#include "api/internal.hpp"
#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// Every few steps it downloads the tallies. So it can warn of skipped steps, throw a step's
/// failure from a later one, and keep the caller from running far ahead.
class StepMonitor : public std::enable_shared_from_this<StepMonitor> {
 public:
  /// `models` are those of this process. `heads` has some workers of each process. Across
  /// processes, all make the same calls, and throw in the same one.
  static std::shared_ptr<StepMonitor> make(const ModelStates& models, Group heads);
  StepMonitor(const StepMonitor&) = delete;
  StepMonitor& operator=(const StepMonitor&) = delete;
  ~StepMonitor();

  void before_step();
  void after_step();
  /// Makes sure that the steps so far get their warning. It warns of the first that is skipped, and
  /// then whenever their number has doubled.
  void look() const;
  /// Once failures have been cleared.
  void forget_failures();
  /// These were skipped before a saved state was made.
  void restart_from(std::int64_t skipped);

 private:
  using Clock = std::chrono::steady_clock;
  struct Pending {
    Glance glance;
    /// How many steps had been sent, and when.
    std::int64_t steps;
    Clock::time_point time;
  };
  struct Told {
    std::int64_t before = 0, latest = 0;
  };

  StepMonitor(const ModelStates& models, Group heads);
  Glance glance_at(const Tensor& tallies) const;
  void add_glance();
  /// Waits for it, and throws what it shows.
  void take_oldest();

  const char* who_;
  Group heads_;
  /// Of each of the models, and of those on `heads_`.
  Tensors tallies_, heads_tallies_;
  std::shared_ptr<const std::function<void()>> last_look_;

  mutable std::recursive_mutex mutex_;
  std::deque<Pending> pending_;
  std::int64_t sent_ = 0, interval_ = 1;
  /// When the latest glance was added.
  std::int64_t glanced_ = 0;
  Clock::time_point glance_time_{};
  /// What the latest one that was taken has covered, and shown.
  std::int64_t seen_ = 0, in_a_row_ = 0;
  /// Only the runtime's callbacks change it.
  std::shared_ptr<Told> told_ = std::make_shared<Told>();
};

}  // namespace troupe::detail
