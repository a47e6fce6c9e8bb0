// Nothing here knows how the model will use a weight. It is gathered in both types, and the gather
// that nothing reads is left out of the step.
#include "train/layouts/float8_shards.hpp"

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {
namespace {

Tensor in_chunks(const Tensor& flat) { return reshape(flat, {-1, FlatIndex::chunk}); }

}  // namespace

Float8Shards::Float8Shards(const ModelPart& part) : part_(part) {
  const FlatIndex& index = *part.index;
  std::vector<std::size_t> matrices;
  for (std::size_t i = 0; i < index.parameters.size(); ++i) {
    if (index.parameters[i].has_float8_copy) matrices.push_back(i);
  }
  if (matrices.empty()) return;

  Tensors largest;
  for (const ModelState& copy : part.copies) {
    largest.push_back(copy.worker.zeros({std::ssize(matrices)}, DType::bf16));
    for (std::int64_t i = 0; i < std::ssize(matrices); ++i) {
      // Without the padding, where a rule may have left anything.
      const std::size_t column = index.weights_column(index.bucket_of(matrices[i]));
      const Span own = index.share_of(matrices[i], index.columns[column], copy.shard).in_column;
      if (own.size() != 0)
        copy_(select(largest.back(), 0, i),
              largest_magnitude(in_chunks(own.of(copy.compute_weights(column)))));
    }
  }
  part.group.all_reduce(largest, ReduceOp::max);

  for (std::size_t member = 0; member < part.copies.size(); ++member) {
    for (std::int64_t i = 0; i < std::ssize(matrices); ++i) {
      const std::size_t bucket = index.bucket_of(matrices[i]);
      const Tensor own = select(largest[member], 0, i);
      const Quantized piece =
          quantize_weights(in_chunks(part.copies[member].piece_of_weights(bucket)), own);
      pieces_[bucket].push_back({index.parameters[matrices[i]].shape.count(),
                                 reshape(piece.values, {-1}), piece.scale, own});
    }
  }
}

Float8Shards::Copies Float8Shards::gather(std::size_t bucket, const Tensors& wholes) const {
  const auto found = pieces_.find(bucket);
  if (found == pieces_.end()) return {};
  Copies copies;
  Tensors from, to;
  for (std::size_t member = 0; member < wholes.size(); ++member) {
    Float8Copy copy = found->second[member];
    to.push_back(wholes[member].worker().empty(wholes[member].shape(), copy.values.dtype()));
    from.push_back(std::exchange(copy.values, to.back()));
    copies.push_back(offer_float8_copy(wholes[member], std::move(copy)));
  }
  gather_weights(part_.group, from, to, /*floats=*/true);
  return copies;
}

}  // namespace troupe::detail
