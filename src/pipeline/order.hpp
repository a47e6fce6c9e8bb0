// The order in which a pipeline's passes are sent.
#pragma once

#include <vector>

#include <troupe/pipeline.hpp>

namespace troupe::detail {

struct Pass {
  int stage;
  int micro_batch;
  bool backward;
};

/// Each comes after the pass that it needs, and about when it would start on stages of equal speed.
std::vector<Pass> training_order(int stages, int micro_batches, PipelineSchedule schedule);

}  // namespace troupe::detail
