// Measures the first replica's passes, for a drawing of the schedule.
#pragma once

#include <troupe/stream.hpp>

#include "pipeline/order.hpp"
#include "train/layouts/model_grid.hpp"

namespace troupe::detail {

class PassClock {
 public:
  /// It waits for the work so far, so that all workers' times start together.
  explicit PassClock(const ModelGrid& grid);

  void note_order(const PassOrder& order) { order_ = order; }
  /// Around a pass of any member. Waiting for its `inputs` does not count as being busy.
  void start(std::size_t member, const Pass& pass, const Tensors& inputs);
  void stop(std::size_t member, const Pass& pass);
  /// Every process calls it. It blocks.
  ScheduleDrawing draw() const;

 private:
  /// The first worker of each place that the first replica has here, and its time 0.
  struct Origin {
    Worker worker;
    Event event;
  };
  using Key = std::tuple<int, int, PassKind>;
  const Origin* origin_for(std::size_t member, const Pass& pass) const;

  const ModelGrid& grid_;
  std::optional<PassOrder> order_;
  std::map<int, Origin> origins_;
  std::map<Key, std::vector<Event>> events_;
};

}  // namespace troupe::detail
