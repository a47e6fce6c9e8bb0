// Adjacent ranks make up a replica, so each part's group has every nth rank.
#include "train/layouts/model_grid.hpp"

#include <numeric>

#include <fmt/ranges.h>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"
#include "train/optimizer/columns.hpp"
#include "train/traced_pass.hpp"

namespace troupe::detail {
namespace {

void check_replicas(const Group& group, const StagePlan& plan) {
  require_of(trainer_name, !group.workers().empty(), "the group has no worker in this process");
  const auto size = static_cast<int>(plan.parts());
  require_of(
      trainer_name, group.size() % size == 0,
      "a replica of {} stage{}{} needs {} workers, but the group has {}, which is not a "
      "multiple of that",
      plan.stages.size(), plan.stages.size() == 1 ? "" : "s",
      plan.tensor_workers > 1 ? fmt::format(" of {} tensor_workers", plan.tensor_workers) : "",
      size, group.size());
  std::map<int, int> here;
  for (const Worker& worker : group.workers()) ++here[group.rank_of(worker) / size];
  for (const auto& [replica, workers] : here) {
    require_of(trainer_name, workers == size,
               "ranks {} to {} make up one replica, but are in several processes; give each "
               "process a multiple of {} workers",
               replica * size, ((replica + 1) * size) - 1, size);
  }
}

std::string list_of(const std::vector<Parameter>& tensors, bool with_types) {
  std::string text;
  for (const auto& [name, initial] : tensors)
    text += fmt::format("{} {}{}; ", name, with_types ? to_string(initial.dtype()) : "",
                        to_string(initial.shape()));
  return text;
}

void require_same_model(const Group& group, const Settings& settings, const StagePlan& plan,
                        const std::vector<Parameter>& parameters,
                        const DataParallelOptions& options) {
  std::string groups, owners;
  for (const Parameter& each : parameters) {
    const Treatment own = settings.treatment_of(each.name);
    if (own != settings.usual())
      groups +=
          fmt::format("{} {} {} {}; ", each.name, own.weight_decay, own.rate_factor, own.frozen);
  }
  for (const auto& [name, owner] : plan.owners) owners += fmt::format("{} on {}; ", name, owner);
  std::string splits = fmt::format("{} tensor_workers; ", plan.tensor_workers);
  for (const auto& [name, split] : plan.splits)
    splits += fmt::format("{} {} {} {}; ", name, split.axis, split.unit, split.sections);
  require_agreement(
      trainer_name, group,
      {{"their parameters' names, shapes or order", list_of(parameters, /*with_types=*/false)},
       {"their buffers' names, types, shapes or order",
        list_of(options.buffers, /*with_types=*/true)},
       {"the optimiser's options", fmt::to_string(fmt::join(settings.numbers(), ", "))},
       {"the compute type", std::string(to_string(settings.compute))},
       {"their groups of parameters", groups},
       {"bucket_bytes", std::to_string(options.bucket_bytes)},
       {"shard_optimizer or shard_weights",
        fmt::format("{}, {}", options.shard_optimizer, options.shard_weights)},
       {"whole_batch", fmt::to_string(options.whole_batch)},
       {"micro_batches or the schedule",
        options.shard_weights ? fmt::format("{}, {}", options.micro_batches.value_or(0),
                                            static_cast<int>(options.schedule))
                              : ""},
       {"how their weights are distributed", splits},
       {"which worker holds each weight", owners}});
}

Group stage_from(const Group& group, const StagePlan& plan, std::size_t first_worker) {
  std::vector<int> ranks(plan.tensor_workers);
  std::iota(ranks.begin(), ranks.end(), group.rank_of(group.workers()[first_worker]));
  return group.subgroup(ranks);
}

// They are never used, so they take no memory. It checks the layout first.
NamedTensors placed_like(const Group& group, const Settings& settings, const StagePlan& plan,
                         const std::vector<Parameter>& parameters,
                         const DataParallelOptions& options) {
  check_replicas(group, plan);
  if (crosses_processes(group)) require_same_model(group, settings, plan, parameters, options);
  const Group stage = stage_from(group, plan, 0);
  NamedTensors all;
  for (const std::vector<Parameter>* list : {&parameters, &options.buffers}) {
    for (const auto& [name, initial] : *list) {
      const auto split = plan.splits.find(name);
      if (split == plan.splits.end()) continue;
      try {
        const Tensor like = stage.empty(initial.shape(), DType::f32, split->second);
        if (like.is_on_group()) all[name] = like;
      } catch (const Error& error) {
        const std::string_view why = error.what();
        throw Error(error.code(),
                    fmt::format("{}: {}, of the shape {}, cannot be distributed{}", trainer_name,
                                name, to_string(initial.shape()), why.substr(why.find(':'))));
      }
    }
  }
  return all;
}

std::vector<ModelPart> make_parts(const ModelGrid& grid, const std::vector<Parameter>& parameters,
                                  const DataParallelOptions& options) {
  const Group& group = grid.everyone;
  const StagePlan& plan = grid.plan;
  const auto weights = plan.shares_of(parameters), buffers = plan.shares_of(options.buffers);
  const auto count = static_cast<int>(plan.parts());
  FlatCuts cuts{options.shard_optimizer || options.shard_weights ? group.size() / count : 1,
                options.bucket_bytes, 0, grid.split_like, options.shard_weights};
  std::vector<ModelPart> parts;
  for (int part = 0; part < count; ++part) {
    std::vector<int> ranks;
    for (int rank = part; rank < group.size(); rank += count) ranks.push_back(rank);
    cuts.tensor_rank = part % plan.tensor_workers;
    const std::size_t stage = part / plan.tensor_workers;
    parts.emplace_back(count == 1 ? group : group.subgroup(ranks), grid.settings, weights[stage],
                       buffers[stage], cuts);
  }
  return parts;
}

}  // namespace

ModelGrid::ModelGrid(Group group, const std::vector<std::vector<std::string>>& seen,
                     const std::vector<Parameter>& parameters, const DataParallelOptions& options)
    : settings(
          trainer_name, parameters,
          {options.optimizer, options.compute, options.clip_norm, options.groups, options.buffers}),
      plan(seen, parameters, options),
      everyone(std::move(group)),
      split_like(placed_like(everyone, settings, plan, parameters, options)),
      parts(make_parts(*this, parameters, options)) {
  for (std::size_t member = 0; member < members(); ++member) {
    for (const ModelPart& part : parts) states.push_back(&part.copies[member]);
  }
  for (const Parameter& parameter : parameters) names_.push_back(parameter.name);
  note_trained(trained, states, parameters, settings);
  for (std::size_t first = 0; first < states.size(); first += plan.tensor_workers)
    stage_groups_.push_back(stage_from(everyone, plan, first));
  views_.resize(members());
  for (std::size_t member = 0; member < members(); ++member) {
    for (const auto& [name, owner] : plan.owners) {
      const std::optional<std::size_t> number = parts[owner].index->find_parameter(name);
      if (number && shards_weights()) continue;
      views_[member][name] = join(member, name, [&](std::size_t part) {
        const ModelState& state = at(member, part);
        return number ? state.read_only_views[*number] : pass_input(state, name).value;
      });
    }
  }
}

Tensor ModelGrid::join(std::size_t member, const std::string& name,
                       const std::function<Tensor(std::size_t part)>& part_in) const {
  const std::size_t owner = plan.owners.at(name);
  Tensors each;
  for (std::size_t i = 0; i < plan.tensor_workers; ++i) each.push_back(part_in(owner + i));
  const auto like = split_like.find(name);
  return join_parts(stage_group(member, owner), like != split_like.end() ? like->second : Tensor(),
                    std::move(each));
}

Tensors ModelGrid::master_weights(std::size_t member) const {
  const bool gathers = shards_weights() || (is_sharded() && settings.compute != DType::f32);
  return joined_masters(member, gathers ? std::optional(DType::f32) : std::nullopt);
}

NamedTensors ModelGrid::named_weights(std::size_t member) const {
  NamedTensors all = views_[member];
  const Tensors gathered = shards_weights() ? joined_masters(member, settings.compute) : Tensors{};
  for (std::size_t i = 0; i < gathered.size(); ++i) all[names_[i]] = gathered[i];
  return all;
}

Tensors ModelGrid::joined_masters(std::size_t member, std::optional<DType> gathered) const {
  std::vector<NamedTensors> by_part;
  for (const ModelPart& part : parts) {
    const ModelState& copy = part.copies[member];
    NamedTensors& named = by_part.emplace_back();
    if (gathered) {
      read_column({&part, 1}, 0, member, [&](std::size_t parameter, const Tensors& values) {
        const FlatIndex::Entry& entry = part.index->parameters[parameter];
        const Tensor& own = named[entry.name] = cast(values[0], *gathered);
        if (shards_weights() && !entry.treatment.frozen) trained.add_copy(own);
      });
      continue;
    }
    for (const FlatIndex::Entry& entry : part.index->parameters)
      named[entry.name] = entry.view(is_sharded() ? copy.compute : copy.master);
  }
  Tensors listed;
  for (const std::string& name : names_) {
    const auto part_in = [&](std::size_t part) { return by_part[part].at(name); };
    listed.push_back(read_only(join(member, name, part_in), trainers_weight));
  }
  return listed;
}

}  // namespace troupe::detail
