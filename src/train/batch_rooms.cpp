// Each input has a room, which grows to the largest that it has held.
#include "train/batch_rooms.hpp"

#include <troupe/troupe.hpp>

#include "api/internal.hpp"

namespace troupe::detail {

Tensors all_tensors_of(const Batch& batch) {
  Tensors all;
  for (const Tensors& shard : batch) all.insert(all.end(), shard.begin(), shard.end());
  return all;
}

Batch BatchRooms::prepare(const Batch& batch) {
  Batch prepared = batch;
  for (std::size_t member = 0; member < batch.size(); ++member) {
    for (std::size_t i = 0; i < batch[member].size(); ++i) {
      const Tensor& given = batch[member][i];
      const bool is_small = given.count() * size_of(given.dtype()) <= (1U << 20);
      if (given.count() == 0 || (is_small && given.is_contiguous() && !given.is_pinned())) continue;
      Tensor& room = rooms_[{member, i, given.dtype()}];
      // The model may have kept an earlier input.
      if (!room.defined() || room.count() < given.count() || is_shared(room))
        room = given.worker().empty({given.count()}, given.dtype());
      prepared[member][i] = copy_(reshape(slice(room, 0, 0, given.count()), given.shape()), given);
    }
  }
  return prepared;
}

}  // namespace troupe::detail
