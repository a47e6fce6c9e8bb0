// The element-wise kernel that takes any types and any strides.
#include "kernels/cuda/common.cuh"
#include "kernels/formulas.hpp"

namespace troupe::detail::kernels {
namespace {

template <class W>
__global__ void __launch_bounds__(block_threads) map_strided(const __grid_constant__ MapPlan plan) {
  follow_predecessor();
  Index rest = global_thread();
  if (rest >= plan.count) return;

  constexpr int arguments = op::Map::max_arguments;
  Index out_at = 0;
  std::array<Index, arguments> in_at{};
  for (int axis = 0; axis < plan.rank; ++axis) {
    const Index outer = axis + 1 < plan.rank ? rest / plan.sizes[axis] : 0;
    const Index position = rest - (outer * plan.sizes[axis]);
    rest = outer;
    out_at += position * plan.out.strides[axis];
#pragma unroll
    for (int i = 0; i < arguments; ++i) in_at[i] += position * plan.in[i].strides[axis];
  }

  std::array<W, arguments> x;
#pragma unroll
  for (int i = 0; i < arguments; ++i) {
    const MapPlan::Slot& slot = plan.in[i];
    x[i] = slot.data != nullptr ? load<W>(slot.data, slot.type, in_at[i])
                                : constant_as<W>(slot.constant);
  }
  W result = 0;
  Formulas::with(plan.formula, [&](auto formula) {
    using F = decltype(formula);
    if constexpr (defined_for<F, W>) result = evaluate<F>(x[0], x[1], x[2], x[3]);
  });
  store(plan.out.data, plan.out.type, out_at, result);
}

}  // namespace

void launch_map(Queue& queue, const MapPlan& plan) {
  if (try_vector_map(queue, plan)) return;
  with_wide(plan.type, [&]<class W>(W) {
    launch_kernel(queue, map_strided<W>, {blocks_for(plan.count, block_threads), block_threads},
                  plan);
  });
}

const void* some_strided_map() { return reinterpret_cast<const void*>(map_strided<float>); }

}  // namespace troupe::detail::kernels
