// The parameters that lie together on one worker of each replica.
#pragma once

#include <troupe/collectives.hpp>

#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// Every process of its group makes the same calls.
struct ModelPart {
  /// It starts with the initial values of the process of its rank 0. `cuts` has one shard, or one a
  /// rank.
  ModelPart(Group members, const Settings& settings, const std::vector<Parameter>& parameters,
            const std::vector<Parameter>& buffers, const FlatCuts& cuts = {});

  /// Null if that is in another process.
  const ModelState* copy_for(int replica) const;
  bool is_sharded() const { return index->shards > 1; }
  /// Gives every copy what rank 0's has, but for its shard, and makes what the model sees follow.
  void spread() const;
  /// Makes the compute weights follow the shards' master weights.
  void gather(bool with_frozen) const;
  /// For each copy, what it holds of a parameter's new values: those of rank 0's process.
  Tensors hand_out(std::size_t parameter, const Tensor& values) const;
  /// Overwrites the parameter with those.
  void set_weight(std::size_t parameter, const Tensors& given) const;

  Group group;
  /// Of the first replica's worker, among all of the model's.
  int first_rank = 0;
  std::shared_ptr<const FlatIndex> index;
  /// Those in this process, by rank. There are none if it has only other stages.
  std::vector<ModelState> copies;
};

/// The parts of each stage, by their `FlatIndex::tensor_rank`.
std::vector<std::span<const ModelPart>> stages_of(std::span<const ModelPart> parts);

/// Finds the parts that have the parameter, and waits for the values. If those have failed, it
/// throws and changes nothing.
void set_weight_in(std::span<const ModelPart> parts, std::string_view name, const Tensor& values);

/// Those in this process, by replica, and then by part.
ModelStates copies_of(std::span<const ModelPart> parts);

}  // namespace troupe::detail
