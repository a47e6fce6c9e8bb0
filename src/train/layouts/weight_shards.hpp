// With `shard_weights`: the whole weights and gradients that one step's passes use for a while.
#pragma once

#include "pipeline/order.hpp"
#include "train/layouts/float8_shards.hpp"
#include "train/layouts/model_grid.hpp"
#include "train/traced_pass.hpp"

namespace troupe::detail {

/// Each pass gets new tensors, one for each bucket. It asks for all before it starts, and their
/// gradients are summed after it. Those collectives float, so where the ops are held, each tensor
/// lives only around its uses.
///
/// Across processes, all send the same collectives, whatever their rows and their models do: every
/// pass asks for all of its stage.
class WeightShards {
 public:
  /// For weights that are gathered once, and lent to a later stage.
  static constexpr int whole_step = -1;

  WeightShards(const ModelGrid& grid, std::vector<Pass> passes);

  /// Around all members' turns at each of the passes. After a backward pass, the sum of their
  /// gradients is added to each one's shard.
  void begin_pass();
  void end_pass();
  /// Across processes, these throw in all of them or in none. The second is for a process that has
  /// an exception of its own, and sends what the others are waiting for.
  void finish();
  void abandon();

  /// For a forward pass, with the place for the gradient of its backward pass.
  PassInput input(int micro_batch, std::size_t member, std::size_t part, std::size_t parameter);
  /// Before a backward pass, so that it does not keep the forward pass's weights alive.
  void gather_again(const Pass& pass, std::size_t member, Pullback& pullback);
  /// Once the parameter's gradient is written, this makes the padding after it zeros.
  void pad(int micro_batch, std::size_t member, std::size_t part, std::size_t parameter);
  /// Of the buckets that are not split.
  Tensors replicated_gradients(int micro_batch, std::size_t member, std::size_t part);

 private:
  /// By bucket and member. Those that nobody has asked for are empty, or undefined.
  using Buckets = std::vector<Tensors>;
  struct Round {
    Buckets forward, backward, gradients;
    Float8Shards::Copies float8_copies{};
  };

  bool is_evaluation() const { return !passes_.empty() && passes_.back().is_forward(); }
  Round& round(int micro_batch, std::size_t part);
  /// For each member.
  const Tensors& gathered(int micro_batch, Buckets Round::* direction, std::size_t part,
                          std::size_t bucket);
  const Tensor& gradient(int micro_batch, std::size_t member, std::size_t part, std::size_t bucket);
  void scatter(std::size_t part, Buckets gradients);

  const ModelGrid& grid_;
  std::vector<Pass> passes_;
  std::size_t begun_ = 0, ended_ = 0;
  /// Set across processes.
  std::optional<AgreedOrder> order_;
  /// By part. Empty in an evaluation, which stays in bf16.
  std::vector<Float8Shards> float8_;
  /// By micro-batch and part.
  std::map<std::pair<int, std::size_t>, Round> rounds_;
  /// By part, whether an earlier micro-batch has written its shards.
  std::vector<bool> has_sum_;
};

}  // namespace troupe::detail
