// Fused element-wise ops on the host. The steps are the plain ops, each on a run of elements that
// is short enough to stay in the cache.
#include <algorithm>
#include <vector>

#include "device/host/kernels.hpp"
#include "kernels/formulas.hpp"

namespace troupe::detail {
namespace {

using kernels::FusedPlan;
using kernels::MapPlan;
using op::Fused;

constexpr Index fused_run_length = 2048;

class Walker {
 public:
  Walker(const Fused& fused, const FusedPlan& plan)
      : fused_(fused),
        plan_(plan),
        length_(std::min(fused_run_length, plan.sizes[0])),
        // Two more take turns with the results that no cell keeps.
        memory_((fused.cell_count + 2) * length_) {}

  void run(Index row, Index column) {
    count_ = std::min(length_, plan_.sizes[0] - column);
    for (int i = 0; i < plan_.place_count; ++i) {
      if (fused_.loads[i] == Fused::none) continue;
      const MapPlan::Argument from = place(i, row, column);
      copy(cell(fused_.loads[i], from.type, from.strides[0] == 0), from);
    }
    MapPlan::Argument previous;
    for (int i = 0; i < fused_.step_count; ++i) {
      const Fused::Step& step = fused_.steps[i];
      MapPlan map = start(step.formula, step.type);
      for (int j = 0; j < op::Map::max_arguments; ++j) {
        const Fused::Source source = step.arguments[j];
        if (source == Fused::previous) {
          map.in[j] = previous;
        } else if (source < Fused::first_constant) {
          map.in[j] = cells_[source];
        } else if (source != Fused::none) {
          map.in[j].constant = fused_.constants[source - Fused::first_constant];
        }
      }
      // Not straight into the step's cell, which may hold an argument of a narrower type.
      const bool is_uniform =
          std::ranges::all_of(map.in, [](const auto& each) { return each.strides[0] == 0; });
      previous = cell(fused_.cell_count + (i % 2), step.result_type, is_uniform);
      write(map, previous);
      if (step.cell != Fused::none) copy(cell(step.cell, step.result_type, is_uniform), previous);
      if (step.place != Fused::none) copy(place(step.place, row, column), previous);
    }
  }

 private:
  MapPlan start(int formula, DType type) const {
    return {.formula = formula, .type = type, .rank = 1, .count = count_, .sizes = {count_}};
  }

  void copy(const MapPlan::Argument& to, const MapPlan::Argument& from) const {
    MapPlan map = start(kernels::Formulas::id<kernels::formula::Identity>(), from.type);
    map.in[0] = from;
    write(map, to);
  }

  static void write(MapPlan& map, const MapPlan::Argument& to) {
    map.out = to;
    if (to.strides[0] == 0) map.count = map.sizes[0] = map.out.strides[0] = 1;
    map_on_host(map);
  }

  /// Gives the cell a new type. If the whole run has one value, it holds that once.
  const MapPlan::Argument& cell(int number, DType type, bool is_uniform) {
    return cells_[number] = {
               .data = &memory_[number * length_], .type = type, .strides = {is_uniform ? 0 : 1}};
  }

  MapPlan::Argument place(int number, Index row, Index column) const {
    const auto& [data, type, strides] = plan_.places[number];
    const Index at = kernels::row_offset(plan_, strides, row) + (column * strides[0]);
    return {.data = static_cast<std::byte*>(data) + (at * size_of(type)),
            .type = type,
            .strides = {strides[0]}};
  }

  const Fused& fused_;
  const FusedPlan& plan_;
  Index length_;
  Index count_ = 0;
  std::vector<std::uint64_t> memory_;
  std::array<MapPlan::Argument, Fused::max_cells + 2> cells_{};
};

}  // namespace

void fused_on_host(const op::Fused& fused, const FusedPlan& plan) {
  Walker walker(fused, plan);
  for (Index row = 0; row < plan.count / plan.sizes[0]; ++row) {
    for (Index column = 0; column < plan.sizes[0]; column += fused_run_length)
      walker.run(row, column);
  }
}

}  // namespace troupe::detail
