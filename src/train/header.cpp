// Checking what a model returns, and summing it in f32.
#include "train/header.hpp"

#include <troupe/troupe.hpp>

#include "train/placement.hpp"

namespace troupe::detail {

void put_losses(const ModelState& copy, const Tensor& losses, bool adds) {
  require_of(trainer_name, losses.defined() && losses.worker() == copy.worker,
             "the model must return its losses, on its replica's worker");
  const Tensor place = select(copy.gradient, 0, 0);
  const Tensor wide = losses.dtype() == DType::f32 ? losses : cast(losses, DType::f32);
  adds ? add_(place, sum(wide)) : sum(wide, into(place));
}

void put_count(const ModelState& copy, const Value& items, bool adds) {
  const Tensor place = select(copy.gradient, 0, 1);
  if (const Tensor* tensor = items.tensor()) {
    require_of(trainer_name, tensor->count() == 1,
               "the count has the shape {}; give one number, such as a sum",
               to_string(tensor->shape()));
    const Tensor written = copy_(adds ? empty_like(place) : place, reshape(*tensor, {}));
    if (adds) add_(place, written);
    return;
  }
  const double count = items.scalar().real();
  require_of(trainer_name, count >= 0 && count < 1e30,
             "the count is {}; it must be finite, and not negative", count);
  adds ? add_(place, count) : fill_(place, count);
}

void put_latch(const ModelState& copy) { add_(select(copy.gradient, 0, 0), copy.latch); }

}  // namespace troupe::detail
