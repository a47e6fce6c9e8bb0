// A product's bias and activation as element-wise ops, for when BLAS cannot do them itself.
#pragma once

#include <array>
#include <span>

#include "kernels/formulas.hpp"
#include "kernels/map_plan.hpp"

namespace troupe::detail {

/// Calls `run` with the plan of each step. `bias` may be null.
template <class Run>
void for_each_epilogue_step(op::Epilogue epilogue, const View& out, const View* bias,
                            const Run& run) {
  using kernels::Formulas;
  namespace formula = kernels::formula;
  if (bias != nullptr) {
    View rows = *bias;
    rows.layout = {.shape = out.layout.shape, .strides = {0, 0, 1}};
    run(kernels::plan_map({.formula = Formulas::id<formula::Add>(), .type = out.type},
                          std::array{out, out, rows}));
  }
  if (epilogue != op::Epilogue::none) {
    const auto id = epilogue == op::Epilogue::relu ? Formulas::id<formula::Relu>()
                                                   : Formulas::id<formula::Gelu>();
    run(kernels::plan_map({.formula = id, .type = out.type}, std::array{out, out}));
  }
}

}  // namespace troupe::detail
