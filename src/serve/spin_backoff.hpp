// Whether a batch's thread should wait for its outputs without yielding.
#pragma once

#include <algorithm>

namespace troupe::detail {

/// Such a wait runs out if batches are long, or if it keeps the worker from a core that they share.
/// Each time in a row that it does, twice as many batches go without it.
class SpinBackoff {
 public:
  /// Call it once for each batch.
  bool should_spin() {
    if (left_ == 0) return true;
    --left_;
    return false;
  }
  void note_spin(bool ran_out) {
    left_ = length_ = ran_out ? std::clamp(2 * length_, 1, longest) : 0;
  }

 private:
  static constexpr int longest = 256;
  int length_ = 0, left_ = 0;
};

}  // namespace troupe::detail
