// Checking what a model returns, and summing it in f32.
#include "train/header.hpp"

#include <algorithm>

#include <troupe/troupe.hpp>

#include "api/internal.hpp"
#include "train/layouts/stage_plan.hpp"

namespace troupe::detail {
namespace {

void require_one_for_each_item(const Pullback& pass, const RowCounts& inputs) {
  const Tensor& losses = pass.outputs[0];
  const std::int64_t count = losses.count(), rows = inputs[0];
  const bool fits = losses.rank() != 0 && std::ranges::any_of(inputs, [&](std::int64_t own) {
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

RowCounts row_counts(const Tensors& shard) {
  RowCounts rows;
  for (const Tensor& tensor : shard) rows.push_back(tensor.rank() == 0 ? 0 : tensor.size(0));
  return rows;
}

Tally tally_of_metric(const ModelWatch& watch, MetricNames& names, const std::string& name,
                      const Metric& metric, const RowCounts& rows) {
  const Tensor& values = metric.values;
  require_of(trainer_name, values.defined(), "the metric {} has no tensor", name);
  const auto has_items_of = [&](std::int64_t own) {
    return own != 0 && (values.size(0) % own == 0 || (own != rows[0] && values.size(0) == own - 1));
  };
  require_of(
      trainer_name, values.rank() != 0 && std::ranges::any_of(rows, has_items_of),
      "for {} rows, the metric {} has the shape {}, so its mean over all shards is unknown; give "
      "a value for each item, and not their mean or sum, or broadcast one number to the rows",
      rows[0], name, to_string(values.shape()));
  std::optional<Value> count = metric.count;
  for (const auto& [loss, ignored, is_mean, count_of_loss] : watch.uneven_losses) {
    if (!count && !is_mean && loss.count() == values.count() && is_same_memory(loss, values))
      count = count_of_loss();
  }
  for (const auto& [loss, ignored, is_mean, count_of_loss] : watch.uneven_losses) {
    require_of(trainer_name, count || !ignored || loss.count() != values.count(),
               "the metric {} has a value for each label, but some are ignored; give a Metric that "
               "has 0 there, and a count such as sum(labels != {})",
               name, ignored.value_or(0));
  }
  return {names.tally_of(name), values, count.value_or(values.count())};
}

std::vector<Tally> tallies_of(const ModelWatch& watch, const Pullback& pass, const Losses& outcome,
                              const RowCounts& rows, MetricNames& names) {
  const std::optional<Value>& given = outcome.count;
  require_of(trainer_name,
             !given || given->tensor() == nullptr || !pass.is_traced(*given->tensor()),
             "the count depends on the weights, but would get no gradient; add a further loss to "
             "the losses, or give the count a stop_gradient");
  const Tensor& losses = pass.outputs[0];
  const std::optional<Value> count = given ? given : count_of_uneven(watch, losses);
  if (!count) require_one_for_each_item(pass, rows);
  std::vector<Tally> tallies{{0, losses, count.value_or(losses.count())}};
  for (const auto& [name, metric] : outcome.metrics)
    tallies.push_back(tally_of_metric(watch, names, name, metric, rows));
  names.note_call();
  return tallies;
}

void clear_metrics(const Tensor& header, const MetricNames& names) {
  if (names.header_size() > 2) fill_(slice(header, 0, 2, names.header_size()), 0);
}

void put_sum(const Tensor& header, std::int64_t tally, const Tensor& values, bool adds) {
  require_of(
      trainer_name, values.defined() && !values.is_on_group() && values.worker() == header.worker(),
      "the model must return its {}, on its replica's worker", tally == 0 ? "losses" : "metrics");
  const Tensor place = select(header, 0, 2 * tally);
  const Tensor wide = values.dtype() == DType::f32 ? values : cast(values, DType::f32);
  adds || tally != 0 ? add_(place, sum(wide)) : sum(wide, into(place));
}

void put_count(const Tensor& header, std::int64_t tally, const Value& items, bool adds) {
  const Tensor place = select(header, 0, (2 * tally) + 1);
  adds = adds || tally != 0;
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
