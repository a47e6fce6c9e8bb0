// Plays the schedule through in rounds, in each of which a stage does at most one pass.
#include "pipeline/order.hpp"

#include <algorithm>

namespace troupe::detail {

std::vector<Pass> training_order(int stages, int micro_batches, PipelineSchedule schedule) {
  std::vector<int> forwards(stages), backwards(stages);
  std::vector<Pass> order;
  while (backwards[0] < micro_batches) {
    const std::size_t round = order.size();
    for (int stage = 0; stage < stages; ++stage) {
      const int most_held = schedule == PipelineSchedule::gpipe ? micro_batches : stages - stage;
      if (forwards[stage] < std::min(micro_batches, backwards[stage] + most_held)) {
        if (stage == 0 || forwards[stage - 1] > forwards[stage])
          order.push_back({stage, forwards[stage], false});
      } else if (backwards[stage] <
                 (stage + 1 == stages ? forwards[stage] : backwards[stage + 1])) {
        order.push_back({stage, backwards[stage], true});
      }
    }
    for (const Pass& pass : std::span(order).subspan(round))
      ++(pass.backward ? backwards : forwards)[pass.stage];
  }
  return order;
}

}  // namespace troupe::detail
