// A schedule as text, from the times of its passes.
#pragma once

#include "pipeline/order.hpp"

namespace troupe::detail {

/// With `peak_bytes`, the times are measured, in seconds.
ScheduleDrawing draw_passes(const PassOrder& order, std::vector<std::size_t> peak_bytes = {});

}  // namespace troupe::detail
