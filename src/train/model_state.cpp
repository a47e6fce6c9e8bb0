// Makes one worker's buffers for a model.
#include "train/model_state.hpp"

#include "train/optimizers.hpp"

namespace troupe::detail {

ModelState::ModelState(const Worker& worker, const FlatLayout& layout,
                       const DataParallelOptions& options)
    : worker(worker),
      master(worker.zeros({layout.size})),
      compute(options.compute == DType::f32 ? master
                                            : worker.zeros({layout.size}, options.compute)),
      gradient(worker.zeros({layout.size})),
      latch(worker.zeros({})),
      moments{worker.zeros({layout.size})},
      weight_views(layout.views(compute)),
      gradient_views(layout.views(gradient)) {
  if (std::holds_alternative<AdamW>(options.optimizer))
    moments.push_back(worker.zeros({layout.size}));
  for (std::size_t i = step_scalars(options, 0, 1).size(); i > 0; --i)
    scalars.push_back(worker.zeros({}));
}

std::vector<std::pair<std::string, Tensor>> ModelState::persistent() const {
  if (moments.size() == 1) return {{"weights", master}, {"velocity", moments[0]}};
  return {{"weights", master}, {"first_moment", moments[0]}, {"second_moment", moments[1]}};
}

}  // namespace troupe::detail
