// Plays a schedule through: each place does its next pass as soon as what that needs has ended.
#include "pipeline/order.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include <fmt/core.h>

#include <troupe/core/error.hpp>

namespace troupe::detail {
namespace {

constexpr std::array pass_names{"forward pass", "backward pass", "input_gradients pass",
                                "weight_gradients pass"};

int count_chunks(const Schedule& schedule) {
  int last = 0;
  for (const StagePass& pass : std::views::join(schedule)) last = std::max(last, pass.chunk);
  return std::min(last, 1 << 30) + 1;
}

class SchedulePlayer {
 public:
  SchedulePlayer(const char* who, const Schedule& schedule, const PassOrder& order)
      : who_(who), schedule_(schedule), order_(order) {}

  /// Each chunk of each stage does each third of the work on each micro-batch once.
  void check_passes() const {
    for (int place = 0; place < order_.places; ++place) {
      std::map<Third, int> counts;
      for (const StagePass& pass : schedule_[place]) {
        for (const Third& third : thirds_of(numbered(place, pass))) {
          if (++counts[third] > 1)
            refuse(fmt::format("{} repeats another", name_of(numbered(place, pass))));
        }
      }
      // This ends at the first that is missing, however large the numbers are.
      for (int batch = 0; batch < order_.micro_batches; ++batch) {
        for (int stage = place; stage < order_.stages(); stage += order_.places)
          require_all(counts, stage, batch);
      }
    }
  }

  std::vector<Pass> play() {
    std::vector<Pass> passes;
    std::vector<std::size_t> next(order_.places);
    std::vector<double> clocks(order_.places);
    std::vector<int> woken(order_.places);
    std::ranges::copy(std::views::iota(0, order_.places), woken.begin());
    while (!woken.empty()) {
      const int place = woken.back();
      woken.pop_back();
      for (; next[place] < schedule_[place].size(); ++next[place]) {
        Pass pass = numbered(place, schedule_[place][next[place]]);
        const std::optional<Third> needed = needed_by(pass);
        if (needed && !ends_.contains(*needed)) break;
        pass.start = std::max(clocks[place], needed ? ends_[*needed] : 0);
        clocks[place] = pass.end = pass.start + (pass.kind == PassKind::backward ? 2 : 1);
        for (const Third& third : thirds_of(pass)) ends_[third] = pass.end;
        passes.push_back(pass);
        woken.push_back((place + (pass.is_forward() ? 1 : order_.places - 1)) % order_.places);
      }
    }
    for (int place = 0; place < order_.places; ++place) {
      if (next[place] < schedule_[place].size()) refuse_deadlock(place, next);
    }
    return passes;
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw Error(ErrorCode::invalid_argument, fmt::format("{}: in the schedule, {}", who_, why));
  }

 private:
  /// A stage, a micro-batch, and any kind but `backward`.
  using Third = std::tuple<int, int, PassKind>;

  Pass numbered(int place, const StagePass& pass) const {
    return {(pass.chunk * order_.places) + place, pass.micro_batch, pass.kind};
  }
  static std::vector<Third> thirds_of(const Pass& pass) {
    if (pass.kind != PassKind::backward) return {{pass.stage, pass.micro_batch, pass.kind}};
    return {{pass.stage, pass.micro_batch, PassKind::input_gradients},
            {pass.stage, pass.micro_batch, PassKind::weight_gradients}};
  }
  std::optional<Third> needed_by(const Pass& pass) const {
    const auto [stage, batch] = std::pair(pass.stage, pass.micro_batch);
    if (pass.is_forward())
      return stage == 0 ? std::nullopt : std::optional(Third{stage - 1, batch, pass.kind});
    if (!pass.gives_inputs()) return Third{stage, batch, PassKind::input_gradients};
    return stage + 1 == order_.stages() ? Third{stage, batch, PassKind::forward}
                                        : Third{stage + 1, batch, PassKind::input_gradients};
  }
  std::string name_of(const Pass& pass) const {
    return fmt::format(
        "the {} of micro-batch {} on stage {}{}", pass_names.at(static_cast<int>(pass.kind)),
        pass.micro_batch, pass.stage % order_.places,
        order_.chunks > 1 ? fmt::format(", chunk {},", pass.stage / order_.places) : "");
  }

  void require_all(const std::map<Third, int>& counts, int stage, int batch) const {
    using enum PassKind;
    const auto lacks = [&](PassKind kind) { return !counts.contains({stage, batch, kind}); };
    for (const PassKind kind : {forward, input_gradients, weight_gradients}) {
      const bool lacks_both = kind == input_gradients && lacks(weight_gradients);
      if (lacks(kind))
        refuse(name_of({stage, batch, lacks_both ? backward : kind}) + " is missing");
    }
  }

  // Whoever waits for a place that waits too is not the cause, so this follows the waits to a ring.
  [[noreturn]] void refuse_deadlock(int place, const std::vector<std::size_t>& next) const {
    const auto waiting = [&] { return numbered(place, schedule_[place][next[place]]); };
    for (int i = 0; i < order_.places; ++i)
      place = std::get<0>(needed_by(waiting()).value_or(Third())) % order_.places;
    const auto [stage, batch, kind] = needed_by(waiting()).value_or(Third());
    const int other = stage % order_.places;
    refuse(fmt::format(
        "{} would wait for ever: it needs {} which comes after {}", name_of(waiting()),
        name_of({stage, batch,
                 kind == PassKind::forward || order_.has_halves ? kind : PassKind::backward}),
        other == place
            ? "it"
            : name_of(numbered(other, schedule_[other][next[other]])) + " which waits too"));
  }

  const char* who_;
  const Schedule& schedule_;
  const PassOrder& order_;
  std::map<Third, double> ends_;
};

}  // namespace

PassOrder::PassOrder(const char* who, const Schedule& schedule)
    : places(static_cast<int>(schedule.size())), chunks(count_chunks(schedule)) {
  SchedulePlayer player(who, schedule, *this);
  if (schedule.empty()) player.refuse("there are no stages");
  for (const StagePass& pass : std::views::join(schedule)) {
    if (pass.kind > PassKind::weight_gradients || std::min(pass.micro_batch, pass.chunk) < 0 ||
        std::max<double>(pass.micro_batch, 1.0 * pass.chunk * places) > 1 << 30)
      player.refuse(fmt::format("a pass has the kind {}, micro-batch {} and chunk {}",
                                static_cast<int>(pass.kind), pass.micro_batch, pass.chunk));
    micro_batches = std::max(micro_batches, pass.micro_batch + 1);
    has_halves = has_halves || pass.kind > PassKind::backward;
  }
  player.check_passes();
  passes = player.play();
  std::ranges::sort(passes, {}, [](const Pass& pass) { return std::pair(pass.end, pass.stage); });
  for (Pass& pass : passes) {
    pass.start /= chunks;
    pass.end /= chunks;
  }
}

int chunks_in(const AnySchedule& schedule) {
  const auto* given = std::get_if<Schedule>(&schedule);
  return given != nullptr ? count_chunks(*given) : 1;
}

Schedule schedule_for(const AnySchedule& schedule, int places, int micro_batches) {
  if (const auto* given = std::get_if<Schedule>(&schedule)) return *given;
  switch (std::get<PipelineSchedule>(schedule)) {
    case PipelineSchedule::gpipe:
      return gpipe_schedule(places, micro_batches);
    case PipelineSchedule::zero_bubble:
      return zero_bubble_schedule(places, micro_batches);
    default:
      return one_forward_one_backward_schedule(places, micro_batches);
  }
}

}  // namespace troupe::detail
