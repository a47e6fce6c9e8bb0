// The numbers at the start of a gradient: the sums and counts of the losses and the metrics.
#pragma once

#include "api/grad/pullback.hpp"
#include "api/send/model_watch.hpp"
#include "train/metric_names.hpp"
#include "train/optimizer/model_state.hpp"

namespace troupe::detail {

/// The sizes of the first axes of a shard's tensors, with 0 for a scalar.
using RowCounts = std::vector<std::int64_t>;
RowCounts row_counts(const Tensors& shard);

/// What one call of a model adds to one of a header's tallies.
struct Tally {
  std::int64_t number;
  Tensor values;
  Value count;
};

/// For losses that come with no count. If a `cross_entropy` of the model's call ignores a label or
/// weighs them, this gives what its mean divides by. It throws if the losses are not that op's own.
std::optional<Value> count_of_uneven(const ModelWatch& watch, const Tensor& losses);
/// These throw if values have no count, unless they may be one for each item of these rows. A mean
/// or a sum would make the result depend on how the batch is shared out.
Tally tally_of_metric(const ModelWatch& watch, MetricNames& names, const std::string& name,
                      const Metric& metric, const RowCounts& rows);
/// That of the pass's losses, and then those of the metrics.
std::vector<Tally> tallies_of(const ModelWatch& watch, const Pullback& pass, const Losses& outcome,
                              const RowCounts& rows, MetricNames& names);

/// Before the first of a step's tallies.
void clear_metrics(const Tensor& header, const MetricNames& names);
/// These write, or add to what is there, as a metric's always do. They throw if a model has given
/// something unfit.
void put_sum(const Tensor& header, std::int64_t tally, const Tensor& values, bool adds = false);
void put_count(const Tensor& header, std::int64_t tally, const Value& items, bool adds = false);
/// Makes the loss fail if the latch has. So an earlier failure reaches a process that has not kept
/// it, such as one whose model threw.
void put_latch(const ModelState& copy);

}  // namespace troupe::detail
