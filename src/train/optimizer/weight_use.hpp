// Which weights a step's passes have reached. The update leaves the others alone.
#pragma once

#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

class WeightUse {
 public:
  /// The parts must outlive it. At first all weights count as used.
  explicit WeightUse(std::span<const ModelPart> parts);

  /// Before a step's first pass.
  void clear();
  void note(std::size_t part, std::size_t parameter) { used_[part][parameter] = 1; }
  /// Before an update's ops. From the first that leaves a weight out, each weight needs its own
  /// count of steps, which costs a few more kernels.
  void settle();
  bool counts_each = false;

  /// f32 [parameters], on the worker of one of the part's copies: 1 where a weight was used.
  Tensor flags(std::size_t part, const Worker& worker) const;
  /// Of all that decides the update's ops.
  std::uint64_t hash() const;

 private:
  std::span<const ModelPart> parts_;
  /// By part and parameter. Frozen ones count as used.
  std::vector<std::vector<std::uint8_t>> used_;
};

}  // namespace troupe::detail
