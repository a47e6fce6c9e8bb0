// Reductions on the host.
#include <vector>

#include "device/host/kernels.hpp"
#include "kernels/reducers.hpp"

namespace troupe::detail {
namespace {

template <class T, class Reducer>
void reduce_all(const Reducer& reducer) {
  const kernels::ReducePlan& plan = reducer.plan;
  std::vector<typename Reducer::State> states;
  for (Index outer = 0; outer < plan.outer; ++outer) {
    states.assign(plan.inner, reducer.start());
    for (Index position = 0; position < plan.length; ++position) {
      const T* x =
          static_cast<const T*>(plan.in) + (outer * plan.outer_stride) + (position * plan.step);
      for (Index i = 0; i < plan.inner; ++i) reducer.add(states[i], kernels::widen(x[i]), position);
    }
    for (Index i = 0; i < plan.inner; ++i) reducer.finish(states[i], (outer * plan.inner) + i);
  }
}

}  // namespace

void reduce_on_host(const op::Reduce& reduce, std::span<const View> views) {
  const kernels::ReducePlan plan(reduce, views);
  if (plan.kind == op::Reduction::norm)
    return kernels::with_floating(
        plan.type, [&]<class T>(T) { reduce_all<T>(kernels::NormReducer<double>{plan}); });
  kernels::with_number(plan.type, [&]<class T>(T) {
    // A long sum in one float would stop growing.
    using Total = std::conditional_t<std::is_integral_v<T>, Index, double>;
    if (plan.seeks_extreme()) {
      reduce_all<T>(kernels::ExtremeReducer<kernels::Wide<T>>{plan});
    } else {
      reduce_all<T>(kernels::SumReducer<Total>{plan});
    }
  });
}

}  // namespace troupe::detail
