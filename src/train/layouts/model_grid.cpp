// Adjacent ranks make up a replica, so each part's group has every nth rank.
#include "train/layouts/model_grid.hpp"

#include <numeric>

#include <fmt/ranges.h>

#include <troupe/troupe.hpp>

#include "api/distributed/shares.hpp"
#include "api/internal.hpp"
#include "train/layered_model.hpp"
#include "train/optimizer/columns.hpp"
#include "train/traced_pass.hpp"

namespace troupe::detail {
namespace {

// Returns whether any replica is in several processes.
bool check_replicas(const Group& group, const StagePlan& plan, const DataParallelOptions& options) {
  require_of(trainer_name, !group.workers().empty(), "the group has no worker in this process");
  const int size = plan.workers, of_stage = options.tensor_workers;
  require_of(trainer_name, group.size() % size == 0,
             "a replica of {} stage{}{} needs {} workers, but the group has {}, which is not a "
             "multiple of that",
             options.stages, options.stages == 1 ? "" : "s",
             of_stage > 1 ? fmt::format(" of {} tensor_workers", of_stage) : "", size,
             group.size());
  // The last of the runs of so many ranks that is only partly here.
  const auto last_divided = [&](int length) {
    std::map<int, int> here;
    for (const Worker& worker : group.workers()) ++here[group.rank_of(worker) / length];
    std::erase_if(here, [&](const auto& each) { return each.second == length; });
    return here.empty() ? -1 : here.rbegin()->first;
  };
  const std::vector<std::int64_t> divided =
      largest_in(trainer_name, group, {last_divided(of_stage), last_divided(size)});
  require_of(trainer_name, divided[0] < 0,
             "ranks {} to {} make up one stage, but are in several processes; give each process a "
             "multiple of {} workers",
             divided[0] * of_stage, ((divided[0] + 1) * of_stage) - 1, of_stage);
  require_of(trainer_name, divided[1] < 0 || !options.shard_weights || group.size() == size,
             "shard_weights needs each replica in one process; give each a multiple of {} workers, "
             "or use shard_optimizer",
             size);
  return divided[1] >= 0;
}

std::vector<int> replicas_here(const Group& group, const StagePlan& plan) {
  std::set<int> numbers;
  for (const Worker& worker : group.workers()) numbers.insert(group.rank_of(worker) / plan.workers);
  return {numbers.begin(), numbers.end()};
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
                        const DataParallelOptions& options, bool spans_processes) {
  std::string groups, owners;
  for (const Parameter& each : parameters) {
    const Treatment own = settings.treatment_of(each.name);
    if (own != settings.usual())
      groups += fmt::format("{} {} {} {} {}; ", each.name, own.weight_decay, own.rate_factor,
                            own.frozen ? to_string(each.initial.dtype()) : "trained",
                            describe_rule(settings.rules[own.rule]));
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
       {"the optimiser's options",
        fmt::format("{}, {}", settings.description(), fmt::join(settings.numbers(), ", "))},
       {"the compute type", std::string(to_string(settings.compute))},
       {"their groups of parameters", groups},
       {"bucket_bytes", std::to_string(options.bucket_bytes)},
       {"shard_optimizer or shard_weights",
        fmt::format("{}, {}", options.shard_optimizer, options.shard_weights)},
       {"fp8 or fp8_least_size", std::to_string(options.fp8 ? options.fp8_least_size : 0)},
       {"whole_batch", fmt::to_string(options.whole_batch)},
       {"micro_batches or the schedule",
        options.shard_weights || spans_processes ? MicroBatching(options).description() : ""},
       {"how their weights are distributed", splits},
       {"which worker holds each weight", owners}});
}

Group stage_from(const Group& group, const StagePlan& plan, int first_rank) {
  std::vector<int> ranks(plan.tensor_workers);
  std::iota(ranks.begin(), ranks.end(), first_rank);
  return group.subgroup(ranks);
}

Group first_stage_here(const ModelGrid& grid) {
  return stage_from(grid.everyone, grid.plan, grid.everyone.rank_of(grid.everyone.workers()[0]));
}

// They are never used, so they take no memory. It compares the processes' models first.
NamedTensors placed_like(const ModelGrid& grid, const std::vector<Parameter>& parameters,
                         const DataParallelOptions& options) {
  const StagePlan& plan = grid.plan;
  if (grid.crosses_processes())
    require_same_model(grid.everyone, grid.settings, plan, parameters, options,
                       grid.spans_processes);
  const Group stage = first_stage_here(grid);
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
  const int count = plan.workers;
  FlatCuts cuts{options.shard_optimizer || options.shard_weights ? group.size() / count : 1,
                options.bucket_bytes, 0, grid.split_like, options.shard_weights};
  if (options.fp8) cuts.float8_least_size = options.fp8_least_size;
  std::vector<ModelPart> parts;
  for (int part = 0; std::cmp_less(part, plan.parts()); ++part) {
    std::vector<int> ranks;
    for (int rank = part % count; rank < group.size(); rank += count) ranks.push_back(rank);
    cuts.tensor_rank = part % plan.tensor_workers;
    const std::size_t stage = part / plan.tensor_workers;
    parts
        .emplace_back(count == 1 ? group : group.subgroup(ranks), grid.settings, weights[stage],
                      buffers[stage], cuts)
        .first_rank = ranks[0];
  }
  return parts;
}

}  // namespace

ModelGrid::ModelGrid(Group group, const std::vector<std::vector<std::string>>& seen,
                     const std::vector<Parameter>& parameters, const DataParallelOptions& options)
    : settings(trainer_name, parameters,
               {options.optimizer, options.compute, options.clip_norm, options.groups,
                options.buffers, options.average_decay}),
      plan(seen, parameters, options),
      everyone(std::move(group)),
      spans_processes(check_replicas(everyone, plan, options)),
      replicas(replicas_here(everyone, plan)),
      split_like(placed_like(*this, parameters, options)),
      parts(make_parts(*this, parameters, options)) {
  for (const ModelState* state : states) numbers_.emplace(state, numbers_.size());
  for (const Parameter& parameter : parameters) names_.push_back(parameter.name);
  has_trained = std::ranges::any_of(
      parts, [](const ModelPart& part) { return !part.index->sections.empty(); });
  note_trained(trained, states, parameters, settings);
  views_.resize(members());
  for (std::size_t member = 0; member < members(); ++member) {
    for (const StagePlan::Stage& stage : plan.stages)
      stage_groups_.push_back(stage_from(everyone, plan, rank_of(member, stage.first_part)));
    for (const auto& [name, owner] : plan.owners) {
      const std::optional<std::size_t> number = parts[owner].index->find_parameter(name);
      if (find(member, owner) == nullptr || (number && shards_weights())) continue;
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

NamedTensors ModelGrid::joined(const std::vector<NamedTensors>& by_part, std::size_t member) const {
  NamedTensors all;
  for (const auto& [name, owner] : plan.owners) {
    if (!by_part[owner].contains(name)) continue;
    if (!spans_processes) {
      all[name] = join(member, name, [&](std::size_t part) { return by_part[part].at(name); });
      continue;
    }
    Tensors each;
    for (std::size_t i = 0; i < plan.tensor_workers; ++i) {
      const FlatIndex& index = *parts[owner + i].index;
      const Tensor& own = by_part[owner + i].at(name);
      const std::int64_t type = largest_in(trainer_name, everyone,
                                           {own.defined() ? static_cast<int>(own.dtype()) : 0})[0];
      each.push_back(fetch_to_all(everyone, parts[owner + i], index.entry_named(name).shape,
                                  static_cast<DType>(type), own)[i]);
    }
    const auto like = split_like.find(name);
    all[name] = join_parts(first_stage_here(*this),
                           like != split_like.end() ? like->second : Tensor(), std::move(each));
  }
  return all;
}

Tensors ModelGrid::master_weights(std::size_t member) const {
  const bool gathers =
      spans_processes || shards_weights() || (is_sharded() && settings.compute != DType::f32);
  const NamedTensors all =
      joined_masters(member, gathers ? std::optional(DType::f32) : std::nullopt);
  Tensors listed;
  for (const std::string& name : names_) listed.push_back(all.at(name));
  return listed;
}

NamedTensors ModelGrid::named_weights(std::size_t member) const {
  if (!shards_weights() && !spans_processes) return views_[member];
  NamedTensors all = joined_masters(member, settings.compute);
  std::vector<NamedTensors> buffers(parts.size());
  for (std::size_t part = 0; spans_processes && part < parts.size(); ++part) {
    for (std::size_t i = 0; i < parts[part].index->buffers.size(); ++i)
      buffers[part][parts[part].index->buffers[i].name] =
          parts[part].copies.empty() ? Tensor() : parts[part].copies[0].buffer_views[i];
  }
  for (const auto& [name, copy] : joined(buffers))
    all[name] = read_only(copy, "a copy of a buffer; write the trainer's `buffer`");
  all.insert(views_[member].begin(), views_[member].end());
  return all;
}

NamedTensors ModelGrid::joined_masters(std::size_t member, std::optional<DType> gathered) const {
  std::vector<NamedTensors> by_part;
  for (const ModelPart& part : parts) {
    NamedTensors& named = by_part.emplace_back();
    const auto add_copy = [&](std::size_t parameter, const Tensors& values) {
      const FlatIndex::Entry& entry = part.index->parameters[parameter];
      Tensor& own = named[entry.name];
      if (values[0].defined())
        own =
            cast(values[0], entry.type == DType::f32 ? gathered.value_or(entry.type) : entry.type);
      if (shards_weights() && !entry.treatment.frozen) trained.add_copy(own);
    };
    if (gathered) {
      for (const std::size_t column : {FlatIndex::master_column, FlatIndex::frozen_column})
        read_column({&part, 1}, column, spans_processes ? 0 : member, add_copy);
      continue;
    }
    const ModelState& copy = part.copies[member];
    for (std::size_t i = 0; i < part.index->parameters.size(); ++i) {
      const FlatIndex::Entry& entry = part.index->parameters[i];
      named[entry.name] =
          is_sharded() || entry.type != DType::f32 ? copy.weight_views[i] : entry.view(copy.master);
    }
  }
  NamedTensors all = joined(by_part, member);
  for (auto& [name, weight] : all) weight = read_only(weight, trainers_weight);
  return all;
}

}  // namespace troupe::detail
