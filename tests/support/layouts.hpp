// One model, trained on any layout. Each process of the group makes the same calls.
#pragma once

#include "support/collectives.hpp"

namespace troupe::test {

/// Four layers. The first and the last share a weight, one is frozen, and some labels are ignored.
DataParallel layered_trainer(const Group& group, DataParallelOptions layout = {});
/// The same rows for every layout.
Batch layered_batch(const DataParallel& trainer, int step, int rows);
/// Steps from `first` to before `end`, of which one is accumulated. Some have fewer rows than there
/// are replicas or micro-batches.
void train_layered(DataParallel& trainer, int first = 0, int end = 5);

/// For a step after one that has failed on the device. It throws if the host knows of that by then.
void step_after_failure(DataParallel& trainer, const Batch& batch, double rate);

/// Every array but the generators, to rounding, or with 0, exactly.
testing::AssertionResult same_state(const NamedArrays& got, const NamedArrays& wanted,
                                    double tolerance = 2e-4);

/// It needs rows, and the norm, of whole parameters.
UpdateRule rule_of_whole_parameters();

/// Each schedule, sharded and not, against one worker: the state, the metrics and an evaluation.
/// `layout` has the rest of the options.
void check_layout(const Group& group, const DataParallelOptions& layout,
                  const std::vector<AnySchedule>& schedules = {
                      PipelineSchedule::gpipe, PipelineSchedule::one_forward_one_backward});
/// As a user might write one: micro-batches from the last to the first, some backward passes in
/// halves, and those second halves at the very end.
Schedule odd_schedule(int stages, int micro_batches);
/// Bad steps change nothing, wherever they go wrong.
void check_bad_steps_on(const Group& group, const DataParallelOptions& layout);
/// With `fp8`, sharded weights go in 8 bits wherever that serves, and give plain replicas' results.
void check_float8_gathers(const Group& group);

inline constexpr int deep_layers = 24;
inline constexpr std::int64_t deep_width = 128;
/// A bucket for each layer. The parameters are listed out of order, and the first is used last too.
DataParallel deep_trainer(const Group& group, DataParallelOptions options,
                          const std::function<void(const Tensor&)>& halfway = {});
void take_deep_steps(DataParallel& trainer, int count);
/// No worker of the world ever holds much more than its share of that model.
void check_memory_with_sharded_weights(const Runtime& runtime, bool recorded);

}  // namespace troupe::test
