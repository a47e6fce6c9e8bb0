// A model's state on a group: its parts across, and its replicas down.
#pragma once

#include "api/groups/agreement.hpp"
#include "train/layouts/stage_plan.hpp"
#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

/// A *member* is a replica that has workers in this process.
struct ModelGrid {
  /// `seen` is as for a `StagePlan`.
  ModelGrid(Group group, const std::vector<std::vector<std::string>>& seen,
            const std::vector<Parameter>& parameters, const DataParallelOptions& options);

  std::size_t members() const { return replicas.size(); }
  /// Null if that is in another process.
  const ModelState* find(std::size_t member, std::size_t part) const {
    return parts[part].copy_for(replicas[member]);
  }
  const ModelState& at(std::size_t member, std::size_t part) const { return *find(member, part); }
  /// Its position among the `states`.
  std::size_t number_of(const ModelState& state) const { return numbers_.at(&state); }
  /// Among `everyone`.
  int rank_of(std::size_t member, std::size_t part) const {
    return (replicas[member] * plan.workers) + parts[part].first_rank;
  }
  /// The first worker of each replica.
  const Group& heads() const { return parts[0].group; }
  bool crosses_processes() const { return detail::crosses_processes(everyone); }
  bool is_sharded() const { return parts[0].is_sharded(); }
  bool shards_weights() const { return parts[0].index->shards_weights; }
  bool shards_across_processes() const { return shards_weights() && crosses_processes(); }

  /// Of the stage that has this part.
  const Group& stage_group(std::size_t member, std::size_t part) const {
    return stage_groups_[((member * parts.size()) + part) / plan.tensor_workers];
  }
  /// A parameter or a buffer as the model sees it, from what each of its stage's parts has.
  Tensor join(std::size_t member, const std::string& name,
              const std::function<Tensor(std::size_t part)>& part_in) const;
  /// Of its stages in this process: the buffers, and unless they are sharded, the compute weights,
  /// which are read-only.
  const NamedTensors& views(std::size_t member) const { return views_[member]; }
  /// See `DataParallel::weights`.
  Tensors master_weights(std::size_t member) const;
  /// The views, and a copy of any weights that are sharded.
  NamedTensors named_weights(std::size_t member) const;
  /// As the model sees them, from what each part has by name in its first copy here. A name that
  /// the stage's first part lacks is left out.
  NamedTensors joined(const std::vector<NamedTensors>& by_part, std::size_t member = 0) const;

  const Settings settings;
  const StagePlan plan;
  const Group everyone;
  /// Some replica has its stages in several processes.
  const bool spans_processes;
  /// By member, its number among all.
  const std::vector<int> replicas;
  /// As in `FlatCuts`.
  const NamedTensors split_like;
  const std::vector<ModelPart> parts;
  /// Those in this process, by member and then by part.
  const ModelStates states = copies_of(parts);
  TrainedTensors trained;
  /// Not all parameters are frozen.
  bool has_trained = false;

 private:
  /// With a type, they are gathered into new tensors, of that unless they have no master weights.
  NamedTensors joined_masters(std::size_t member, std::optional<DType> gathered) const;

  /// Of the parameters, as they were listed.
  std::vector<std::string> names_;
  std::map<const ModelState*, std::size_t> numbers_;
  std::vector<Group> stage_groups_;
  std::vector<NamedTensors> views_;
};

}  // namespace troupe::detail
