// Adjacent ranks make up a replica, so each part's group has every nth rank.
#include "train/model_grid.hpp"

#include <troupe/troupe.hpp>

namespace troupe::detail {
namespace {

void check_replicas(const Group& group, const Placement& placement) {
  require_of(trainer_name, !group.workers().empty(), "the group has no worker in this process");
  const auto size = static_cast<int>(placement.parts());
  require_of(trainer_name, group.size() % size == 0,
             "a replica of {} stage{}{} needs {} workers, but the group has {}, which is not a "
             "multiple of that",
             placement.stages.size(), placement.stages.size() == 1 ? "" : "s",
             std::ssize(placement.stages) < size ? ", with `split`," : "", size, group.size());
  std::map<int, int> here;
  for (const Worker& worker : group.workers()) ++here[group.rank_of(worker) / size];
  for (const auto& [replica, workers] : here) {
    require_of(trainer_name, workers == size,
               "ranks {} to {} make up one replica, but are in several processes; give each "
               "process a multiple of {} workers",
               replica * size, ((replica + 1) * size) - 1, size);
  }
}

std::vector<ModelPart> parts_of(const Group& group, const Settings& settings,
                                const Placement& placement,
                                const std::vector<Parameter>& parameters,
                                const DataParallelOptions& options) {
  check_replicas(group, placement);
  const auto count = static_cast<int>(placement.parts());
  const FlatCuts cuts{options.shard_optimizer ? group.size() / count : 1, options.bucket_bytes};
  std::vector<ModelPart> parts;
  for (int part = 0; part < count; ++part) {
    std::vector<int> ranks;
    for (int rank = part; rank < group.size(); rank += count) ranks.push_back(rank);
    parts.emplace_back(count == 1 ? group : group.subgroup(ranks), settings,
                       placement.share_of(part, parameters),
                       placement.share_of(part, options.buffers), cuts);
  }
  return parts;
}

}  // namespace

ModelGrid::ModelGrid(Group group, const std::vector<std::vector<std::string>>& seen,
                     const std::vector<Parameter>& parameters, const DataParallelOptions& options)
    : settings(
          trainer_name, parameters,
          {options.optimizer, options.compute, options.clip_norm, options.groups, options.buffers}),
      placement(seen, parameters, options),
      everyone(std::move(group)),
      parts(parts_of(everyone, settings, placement, parameters, options)) {
  for (std::size_t member = 0; member < members(); ++member) {
    for (const ModelPart& part : parts) states.push_back(&part.copies[member]);
  }
  for (const Parameter& parameter : parameters) names_.push_back(parameter.name);
}

Tensors ModelGrid::master_weights(std::size_t member) const {
  NamedTensors named;
  for (const ModelPart& part : parts) {
    const ModelState& copy = part.copies[member];
    if (is_sharded() && settings.compute != DType::f32) {
      part.read(0, member, [&](const FlatLayout::Entry& entry, const Tensor& values) {
        named[entry.name] = clone(values);
      });
      continue;
    }
    for (const FlatLayout::Entry& entry : part.layout->parameters)
      named[entry.name] = entry.view(is_sharded() ? copy.compute : copy.master);
  }
  Tensors listed;
  for (const std::string& name : names_) listed.push_back(named.at(name));
  return listed;
}

std::vector<std::int64_t> ModelGrid::largest(const std::vector<std::int64_t>& numbers) const {
  if (!crosses_processes()) return numbers;
  Tensors each;
  for (const Worker& worker : heads().workers())
    each.push_back(worker.upload(numbers, {std::ssize(numbers)}));
  heads().all_reduce(each, ReduceOp::max);
  return each[0].download<std::int64_t>().get();
}

}  // namespace troupe::detail
