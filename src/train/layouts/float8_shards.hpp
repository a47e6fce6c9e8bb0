// With `shard_weights` and `fp8`: the large matrices' shards in 8 bits, for one step.
#pragma once

#include "api/ops/float8_copy.hpp"
#include "train/optimizer/model_part.hpp"

namespace troupe::detail {

class Float8Shards {
 public:
  using Copies = std::vector<std::shared_ptr<const Float8Copy>>;

  /// It takes one collective, in which the shards agree on each matrix's scale. So the bits are
  /// those of a whole matrix.
  explicit Float8Shards(const ModelPart& part);

  /// Gathers the bucket in 8 bits too, if it is such a matrix. While the results live, products
  /// take them in the place of `wholes`, which has the bucket for each copy of the part.
  Copies gather(std::size_t bucket, const Tensors& wholes) const;

 private:
  const ModelPart& part_;
  /// By bucket, and then by copy. Their values are only the shards' pieces.
  std::map<std::size_t, std::vector<Float8Copy>> pieces_;
};

}  // namespace troupe::detail
