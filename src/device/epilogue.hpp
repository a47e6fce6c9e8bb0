// What is merged into a product, as separate ops, for when BLAS cannot do it itself.
#pragma once

#include <array>
#include <span>
#include <utility>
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
  run(op::Matmul{merged.product.alpha, 0, merged.product.tf32}, own);
  const auto id =
      merged.kind == Kind::adds ? Formulas::id<formula::Add>() : Formulas::id<formula::GeluGrad>();
  run(op::Map{.formula = id, .type = out.type}, std::array{out, out, other});
  if (merged.product.epilogue == op::Epilogue::relu)
    run(op::Map{.formula = Formulas::id<formula::Relu>(), .type = out.type}, std::array{out, out});
}

/// For the norm's result, and for the second product of a gate.
inline std::size_t spare_bytes(const op::ThinProducts& products, std::span<const View> views) {
  const auto own = named(products, views);
  return (own.a->layout.count() + own.outs[0]->layout.count()) * size_of(own.a->type);
}

template <class Run>
void for_each_merged_op(const op::ThinProducts& products, std::span<const View> views,
                        std::byte* spare, const Run& run) {
  using kernels::Formulas;
  namespace formula = kernels::formula;
  const auto own = named(products, views);
  const auto take_spare = [&](View like) {
    like.data = std::exchange(spare, spare + (like.layout.count() * size_of(like.type)));
    like.layout = Layout::row_major(like.layout.shape);
    return like;
  };
  const auto as_rows = [](View view) {
    view.layout = {{view.size(1), view.size(2)}, {view.stride(1), 1}};
    return view;
  };
  const View a = products.normalises ? take_spare(*own.a) : *own.a, &out = *own.outs[0];
  if (products.normalises) {
    run(op::Norm{.epsilon = products.epsilon, .centres = false, .has_gain = true},
        std::array{as_rows(a), as_rows(*own.a), *own.gain});
  }
  const View second = take_spare(out);
  for (int i = 0; i < products.count; ++i) {
    std::vector parts{own.outs.at(i) != nullptr ? *own.outs.at(i) : second, a, *own.bs.at(i)};
    if (own.biases.at(i) != nullptr) parts.push_back(*own.biases.at(i));
    run(op::Matmul{.alpha = products.alpha, .epilogue = products.epilogue}, parts);
  }
  const auto map = [&](std::uint8_t id) { return op::Map{.formula = id, .type = out.type}; };
  if (own.added != nullptr)
    run(map(Formulas::id<formula::Add>()), std::array{out, out, *own.added});
  if (products.ending != op::ThinProducts::Ending::gates) return;
  run(map(Formulas::id<formula::Silu>()), std::array{out, out});
  run(map(Formulas::id<formula::Mul>()), std::array{out, out, second});
}

}  // namespace troupe::detail
