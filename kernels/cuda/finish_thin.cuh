// The last step of an `op::ThinProducts`, in either of its kernels.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/formulas.hpp"

namespace troupe::detail::kernels {

/// The values have their bias. The others are a gate's second products, or else what is to be
/// added.
template <std::size_t N>
__device__ __forceinline__ void finish_thin(op::Epilogue epilogue, bool gates,
                                            std::array<float, N>& values,
                                            const std::array<float, N>& others) {
  const auto change_each = [&](const auto& change) {
#pragma unroll
    for (std::size_t i = 0; i < N; ++i) values[i] = change(values[i], others[i]);
  };
  if (gates)
    return change_each(
        [](float x, float other) { return x * quick_reciprocal(1 + exponential(-x)) * other; });
  if (epilogue == op::Epilogue::relu)
    change_each([](float x, float /*other*/) { return formula::Relu::apply(x); });
  if (epilogue == op::Epilogue::gelu)
    change_each([](float x, float /*other*/) { return formula::Gelu::apply(x); });
  change_each([](float x, float other) { return x + other; });
}

}  // namespace troupe::detail::kernels
