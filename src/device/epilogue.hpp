// What is merged into a product, as separate ops, for when BLAS cannot do it itself.
#pragma once

#include <array>
#include <span>
#include <vector>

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

/// Calls `run` with each op and its views.
template <class Run>
void for_each_merged_op(const op::MergedMatmul& merged, std::span<const View> views,
                        const Run& run) {
  using Kind = op::MergedMatmul::Kind;
  using kernels::Formulas;
  namespace formula = kernels::formula;
  const std::span<const View> own = merged.of_product(views);
  const View &out = own[0], &other = merged.other(views);
  if (merged.kind == Kind::keeps_gelu_input) {
    std::vector<View> plain(own.begin(), own.end());
    plain[0] = other;
    run(op::Matmul{merged.product.alpha, 0, merged.product.tf32}, plain);
    return run(op::Map{.formula = Formulas::id<formula::Gelu>(), .type = out.type},
               std::array{out, other});
  }
  run(merged.product, own);
  const auto id =
      merged.kind == Kind::adds ? Formulas::id<formula::Add>() : Formulas::id<formula::GeluGrad>();
  run(op::Map{.formula = id, .type = out.type}, std::array{out, out, other});
}

}  // namespace troupe::detail
