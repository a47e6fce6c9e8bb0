// Tells the user of steps that the device has skipped, without waiting for it.
#pragma once

#include "train/model_state.hpp"

namespace troupe::detail {

/// It warns of the first, and then whenever their number has doubled.
class SkipWarnings {
 public:
  /// With no model it says nothing. One must outlive it.
  explicit SkipWarnings(const ModelState* model) : model_(model) {}
  SkipWarnings(const SkipWarnings&) = delete;
  SkipWarnings& operator=(const SkipWarnings&) = delete;
  ~SkipWarnings();

  /// It looks at the count after every few.
  void note_step();
  /// It does nothing while a program is being recorded.
  void look() const;
  /// These were skipped before a saved state was made.
  void restart_from(std::int64_t skipped) { told_ = std::make_shared<Told>(skipped, skipped); }

 private:
  struct Told {
    Told(std::int64_t before, std::int64_t latest) : before(before), latest(latest) {}
    std::int64_t before, latest;
  };

  const ModelState* model_;
  std::int64_t steps_ = 0;
  /// Only the runtime's callbacks change it.
  std::shared_ptr<Told> told_ = std::make_shared<Told>(0, 0);
};

}  // namespace troupe::detail
