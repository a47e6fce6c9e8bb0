// Events give times only on one worker, so each is measured from that worker's own start.
#include "train/layouts/pass_clock.hpp"

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "pipeline/drawing.hpp"

namespace troupe::detail {

PassClock::PassClock(const ModelGrid& grid) : grid_(grid) {
  grid.everyone.barrier().get();
  for (const Worker& worker : grid.everyone.workers()) {
    const int rank = grid.everyone.rank_of(worker),
              step = static_cast<int>(grid.plan.tensor_workers);
    if (rank >= grid.plan.workers || rank % step != 0) continue;
    worker.reset_peak_memory();
    origins_.emplace(rank / step, Origin{worker, worker.stream(current_stream()).record()});
  }
}

const PassClock::Origin* PassClock::origin_for(std::size_t member, const Pass& pass) const {
  return order_ && grid_.replicas[member] == 0 ? &origins_.at(pass.stage % order_->places)
                                               : nullptr;
}

void PassClock::start(std::size_t member, const Pass& pass, const Tensors& inputs) {
  const Origin* origin = origin_for(member, pass);
  if (origin == nullptr) return;
  Tensors own;
  for (const Tensor& input : inputs) {
    if (input.defined() && raw_parts(input)[0].worker() == origin->worker)
      own.push_back(raw_parts(input)[0]);
  }
  origin->worker.launch({.name = "draw_schedule", .reads = own}, [](LaunchContext& /*context*/) {});
  stop(member, pass);
}

void PassClock::stop(std::size_t member, const Pass& pass) {
  if (const Origin* origin = origin_for(member, pass))
    events_[{pass.stage, pass.micro_batch, pass.kind}].push_back(
        origin->worker.stream(current_stream()).record());
}

// Each pass's two times in nanoseconds, and then each place's peak.
ScheduleDrawing PassClock::draw() const {
  std::vector<std::int64_t> numbers;
  for (std::size_t i = 0; order_ && !origins_.empty() && i < 2 * order_->passes.size(); ++i) {
    const Pass& pass = order_->passes[i / 2];
    const auto found = events_.find({pass.stage, pass.micro_batch, pass.kind});
    numbers.push_back(
        found == events_.end()
            ? -1
            : std::llround(1e9 * seconds_between(origins_.at(pass.stage % order_->places).event,
                                                 found->second[i % 2])));
  }
  const int places = grid_.plan.workers / static_cast<int>(grid_.plan.tensor_workers);
  std::vector<std::int64_t> peaks(places);
  for (const auto& [place, origin] : origins_)
    peaks[place] = static_cast<std::int64_t>(origin.worker.memory().peak);
  peaks = largest_in("draw_schedule", grid_.everyone, peaks);
  numbers = longest_in("draw_schedule", grid_.everyone, numbers);
  if (!order_) return {};
  PassOrder measured = *order_;
  for (std::size_t i = 0; i < measured.passes.size(); ++i) {
    measured.passes[i].start = 1e-9 * static_cast<double>(numbers.at(2 * i));
    measured.passes[i].end = 1e-9 * static_cast<double>(numbers.at((2 * i) + 1));
  }
  std::erase_if(measured.passes, [](const Pass& pass) { return pass.end < 0; });
  return draw_passes(measured, {peaks.begin(), peaks.end()});
}

}  // namespace troupe::detail
