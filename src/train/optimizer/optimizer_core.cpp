// The order of an update's ops, over all parts and copies.
#include "train/optimizer/optimizer_core.hpp"

#include <ranges>

#include <troupe/troupe.hpp>

#include "api/groups/agreement.hpp"
#include "api/programs/pure_call.hpp"
#include "train/optimizer/columns.hpp"
#include "train/optimizer/whole_parameters.hpp"

namespace troupe::detail {
namespace {

void update_stage(std::span<const ModelPart> stage,
                  const std::vector<std::vector<const Update*>>& updates) {
  const FlatIndex& index = *stage[0].index;
  for (std::size_t section = 0; section < index.sections.size(); ++section) {
    const bool is_elementwise = index.settings.rules[index.sections[section].rule].is_elementwise;
    if (!is_elementwise) update_whole_parameters(stage, section, updates);
    for (const Update* update : std::views::join(updates)) {
      const FlatIndex::Section& own = update->model->index->sections[section];
      if (is_elementwise) update->apply(own);
      update->follow(own);
    }
  }
}

void gather_compute_weights(std::span<const ModelPart> parts) {
  for (const ModelPart& part : parts) {
    if (part.index->gathers_compute()) part.gather(/*with_frozen=*/false);
  }
}

}  // namespace

OptimizerCore::OptimizerCore(std::span<const ModelPart> parts, Group everyone, Group watchers,
                             bool spans_processes)
    : parts(parts),
      settings(parts[0].index->settings),
      everyone(std::move(everyone)),
      states(copies_of(parts)),
      monitor(StepMonitor::make(states, std::move(watchers))),
      spanning_(spans_processes ? std::optional(this->everyone) : std::nullopt) {}

bool OptimizerCore::decides_together() const {
  return parts.size() > 1 || parts[0].is_sharded() ||
         (crosses_processes(everyone) && settings.has_changing_rule());
}

void OptimizerCore::send_whole(const std::function<void()>& send) {
  settings.has_changing_rule() ? send_all_or_nothing(updates_, send) : send();
}

void OptimizerCore::update(Tensors gradients, const Tensors& used, std::int64_t header_size) {
  std::vector<Update> updates;
  updates.reserve(states.size());
  std::map<const ModelState*, const Update*> update_of;
  for (std::size_t i = 0; i < states.size(); ++i)
    update_of[states[i]] = &updates.emplace_back(*states[i], std::move(gradients[i]), header_size);
  if (decides_together()) join_updates(everyone, updates);
  for (std::size_t i = 0; i < states.size(); ++i) updates[i].decide(used[i]);
  for (const std::span<const ModelPart> stage : stages_of(parts)) {
    std::vector<std::vector<const Update*>> own(stage.size());
    for (std::size_t part = 0; part < stage.size(); ++part) {
      for (const ModelState& copy : stage[part].copies) own[part].push_back(update_of.at(&copy));
    }
    update_stage(stage, own);
  }
  gather_compute_weights(parts);
}

void OptimizerCore::fail_update(std::int64_t header_size) const {
  if (decides_together()) fail_joined_updates(everyone, states, header_size);
  for (const std::span<const ModelPart> stage : stages_of(parts)) update_stage(stage, {});
  gather_compute_weights(parts);
}

Future<OptimizerStats> OptimizerCore::stats() const {
  monitor->look();
  return states[0]->stats();
}

std::vector<NamedTensors> OptimizerCore::averages() const {
  require_of(settings.who, settings.average_decay.has_value(),
             "it keeps no average; set average_decay");
  std::vector<NamedTensors> by_part;
  for (const ModelPart& part : parts) {
    NamedTensors& named = by_part.emplace_back();
    read_column({&part, 1}, part.index->columns.size() - 1, 0,
                [&](std::size_t parameter, const Tensors& values) {
                  named[part.index->parameters[parameter].name] =
                      values[0].defined() ? cast(values[0], settings.compute) : Tensor();
                });
  }
  return by_part;
}

}  // namespace troupe::detail
