// Checking what a model returns, and summing it in f32.
#include "train/header.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "train/layouts/stage_plan.hpp"

namespace troupe::detail {
namespace {

void require_one_for_each_item(const Pullback& pass, const Tensors& inputs) {
  const Tensor& losses = pass.outputs[0];
  const std::int64_t count = losses.count(), rows = inputs[0].size(0);
  const bool fits = losses.rank() != 0 && std::ranges::any_of(inputs, [&](const Tensor& input) {
                      const std::int64_t own = input.rank() == 0 ? 0 : input.size(0);
                      if (own == 0 || count == 0) return count == 0;
                      // Packed sequences have one start more than there are of them, and pairs have
                      // one loss each.
                      const bool is_one_fewer = count == own - 1 && (count > 1 || own != rows);
                      return count % own == 0 || is_one_fewer || (count > 1 && own % count == 0);
                    });
  const bool has_lost_rows = fits && rows > 1 && std::ranges::count(losses.shape(), rows) == 0 &&
                             pass.is_reduced_over(rows);
  require_of(
      trainer_name, fits && !has_lost_rows,
      "for {} rows, the model returns {}, so the mean over all shards is unknown; return a loss "
      "for each item, and not their mean, or else Losses with their sum and their count",
      rows, count == 1 ? "one number" : "losses of the shape " + to_string(losses.shape()));
}

}  // namespace

std::optional<Value> count_of_uneven(const ModelWatch& watch, const Tensor& losses) {
  if (watch.uneven_losses.empty() || !losses.defined()) return std::nullopt;
  for (const auto& [loss, ignored, is_mean, count] : watch.uneven_losses) {
    if (!is_mean && loss.count() == losses.count() &&
        (is_empty_here(loss) || is_same_memory(loss, losses)))
      return count();
  }
  const std::optional<std::int64_t> ignored = watch.uneven_losses[0].ignored;
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format(
          "{}: the model's cross_entropy {}, and the model returns something else than "
          "the loss of each item, so the number of items is unknown; return Losses with a count, "
          "such as {}, or call set_count{}",
          trainer_name,
          ignored ? fmt::format("ignores the label {}", *ignored) : "weighs the classes",
          ignored ? fmt::format("sum(labels != {})", *ignored) : "the sum of the labels' weights",
          watch.uneven_losses[0].is_mean ? ", or give cross_entropy the reduction none" : ""));
}

Value count_of_items(const ModelWatch& watch, const Pullback& pass,
                     const std::optional<Value>& given, const Tensors& inputs) {
  require_of(trainer_name,
             !given || given->tensor() == nullptr || !pass.is_traced(*given->tensor()),
             "the count depends on the weights, but would get no gradient; add a further loss to "
             "the losses, or give the count a stop_gradient");
  const std::optional<Value> count = given ? given : count_of_uneven(watch, pass.outputs[0]);
  if (count) return *count;
  require_one_for_each_item(pass, inputs);
  return pass.outputs[0].count();
}

void put_losses(const ModelState& copy, const Tensor& losses, bool adds) {
  require_of(trainer_name,
             losses.defined() && !losses.is_on_group() && losses.worker() == copy.worker,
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
