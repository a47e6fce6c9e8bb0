// The rate of each step.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "train/optimizer/settings.hpp"

namespace troupe {

double RateSchedule::operator()(std::int64_t step) const {
  const char* who = "RateSchedule";
  detail::check_range(who, "peak", peak, 1e30);
  detail::require_of(who, final >= 0 && final <= peak, "final is {}; use 0 to the peak, {}", final,
                     peak);
  detail::require_of(who, std::min({step, warmup, hold}) >= 0,
                     "the step is {}, warmup {} and hold {}; none may be negative", step, warmup,
                     hold);
  const auto now = static_cast<double>(step), rise = static_cast<double>(warmup),
             start = rise + static_cast<double>(hold), end = static_cast<double>(steps);
  const bool has_end = decay == RateDecay::linear || decay == RateDecay::cosine;
  detail::require_of(who, !has_end || (steps > 0 && end >= start),
                     "steps is {}; give all of them, with the {} of warmup and hold", steps, start);
  if (now < rise) return peak * now / rise;
  if (now < start || decay == RateDecay::none) return peak;
  if (!has_end) return std::max(final, peak * std::sqrt(std::max(start, 1.0) / std::max(now, 1.0)));
  const double done = now >= end ? 1 : (now - start) / (end - start);
  return std::lerp(
      final, peak,
      decay == RateDecay::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

}  // namespace troupe
