// A model's state on a group: its parts across, and its replicas down.
#pragma once

#include "api/groups/agreement.hpp"
#include "train/optimizer/model_part.hpp"
#include "train/layouts/stage_plan.hpp"

namespace troupe::detail {

/// A *member* is one of this process's replicas.
struct ModelGrid {
  /// `seen` is as for a `StagePlan`.
  ModelGrid(Group group, const std::vector<std::vector<std::string>>& seen,
            const std::vector<Parameter>& parameters, const DataParallelOptions& options);

  std::size_t members() const { return parts[0].copies.size(); }
  const ModelState& at(std::size_t member, std::size_t part) const {
    return parts[part].copies[member];
  }
  /// The first worker of each replica.
  const Group& heads() const { return parts[0].group; }
  bool crosses_processes() const { return std::ssize(states) < everyone.size(); }
  bool is_sharded() const { return parts[0].is_sharded(); }
  bool shards_weights() const { return parts[0].index->shards_weights; }
  bool shards_across_processes() const { return shards_weights() && crosses_processes(); }
  /// No worker has the whole sum of the gradients, so they must decide on a step together.
  bool is_divided() const { return parts.size() > 1 || is_sharded(); }
  /// It holds nothing that the first replica does not.
  bool is_duplicate(const ModelState& state) const {
    return !is_sharded() && std::cmp_greater_equal(everyone.rank_of(state.worker), parts.size());
  }

  /// Of the stage that has this part.
  const Group& stage_group(std::size_t member, std::size_t part) const {
    return stage_groups_[((member * parts.size()) + part) / plan.tensor_workers];
  }
  /// A parameter or a buffer as the model sees it, from what each of its stage's parts has.
  Tensor join(std::size_t member, const std::string& name,
              const std::function<Tensor(std::size_t part)>& part_in) const;
  /// The buffers, and unless they are sharded, the compute weights, which are read-only.
  const NamedTensors& views(std::size_t member) const { return views_[member]; }
  /// See `DataParallel::weights`.
  Tensors master_weights(std::size_t member) const;
  /// The views, and a copy of any weights that are sharded.
  NamedTensors named_weights(std::size_t member) const;

  const Settings settings;
  const StagePlan plan;
  const Group everyone;
  /// As in `FlatCuts`.
  const NamedTensors split_like;
  const std::vector<ModelPart> parts;
  /// One for each of this process's workers, by rank.
  ModelStates states;
  TrainedTensors trained;

 private:
  /// Read-only. With a type, they are gathered from the shards into new tensors of that.
  Tensors joined_masters(std::size_t member, std::optional<DType> gathered) const;

  /// Of the parameters, as they were listed.
  std::vector<std::string> names_;
  std::vector<Group> stage_groups_;
  std::vector<NamedTensors> views_;
};

}  // namespace troupe::detail
