// Brings a reduction into the form [outer, length, inner].
#include <algorithm>
#include <cmath>
#include <numeric>

#include <troupe/ops/copy.hpp>
#include <troupe/ops/reduce.hpp>
#include <troupe/ops/views.hpp>

#include "api/ops/group_rules.hpp"
#include "api/ops/map.hpp"
#include "api/ops/reduce_gradients.hpp"

namespace troupe {

using detail::Call;
using detail::Index;
using detail::Layout;
using detail::op::Reduction;

namespace {

struct Folding {
  Shape result;
  Shape folded;
};

Folding geometry_of(const Call& call, const Shape& shape, std::optional<Axis> axis) {
  if (!axis) return {{}, {1, shape.count(), 1}};
  const int reduced = call.axis(axis->index, shape.rank());
  Folding geometry{{}, detail::around_axis(shape, reduced)};
  for (int i = 0; i < shape.rank(); ++i) {
    if (i != reduced || axis->kept) geometry.result.push_back(i == reduced ? 1 : shape[i]);
  }
  return geometry;
}

// A view that has adjacent elements along inner or, if inner is 1, along length. Undefined if there
// is none.
Tensor folded_view(const Tensor& x, const Shape& folded) {
  const std::optional<Layout> layout = detail::layout_of(x).reshaped(folded);
  if (!layout) return {};
  const auto fits = [](const Layout& form) { return form.strides[form.shape[2] > 1 ? 2 : 1] == 1; };
  if (fits(*layout)) return detail::view_of(x, *layout);
  // If outer or inner is 1, the two can trade places. That turns a transposed matrix back.
  const Layout turned{{folded[2], folded[1], folded[0]},
                      {layout->strides[2], layout->strides[1], layout->strides[0]},
                      layout->offset};
  return (folded[0] == 1 || folded[2] == 1) && fits(turned) ? detail::view_of(x, turned) : Tensor();
}

struct FoldedInput {
  Tensor view;
  /// The order in which the kernel writes the result's axes. Empty for their own.
  std::vector<int> order;
};

// A permuted tensor is reduced in the order of its memory, which saves copying it.
FoldedInput folded_input(const Call& call, const Tensor& x, std::optional<Axis> axis,
                         bool may_reorder) {
  const Shape folded = geometry_of(call, x.shape(), axis).folded;
  if (Tensor view = folded_view(x, folded); view.defined()) return {std::move(view), {}};
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int each) { return std::pair(-x.stride(each), each); });
  const int reduced = axis ? call.axis(axis->index, x.rank()) : -1;
  if (axis) axis->index = static_cast<int>(std::ranges::find(order, reduced) - order.begin());
  const Tensor sorted = permute(x, order);
  Tensor view =
      may_reorder ? folded_view(sorted, geometry_of(call, sorted.shape(), axis).folded) : Tensor();
  if (!view.defined()) {
    return {detail::view_of(call.input(x, x.shape(), Call::Form::contiguous),
                            Layout::row_major(folded, x.is_contiguous() ? x.offset() : 0)),
            {}};
  }
  if (!axis) return {std::move(view), {}};
  if (!axis->kept) {
    std::erase(order, reduced);
    for (int& each : order) each -= each > reduced ? 1 : 0;
  }
  return {std::move(view), std::move(order)};
}

Folding checked_reduction(const Call& call, Reduction kind, const Tensor& x,
                          std::optional<Axis> axis) {
  if (kind == Reduction::mean || kind == Reduction::norm) call.require_floating(x);
  const Folding folding = geometry_of(call, x.shape(), axis);
  if (folding.folded[1] == 0 && (kind == Reduction::min || kind == Reduction::max))
    call.reject("there are no elements to choose from");
  return folding;
}

int checked_top_axis(const Call& call, const Tensor& x, Index k, int axis) {
  axis = call.axis(axis, x.rank());
  if (k < 0 || k > x.size(axis)) call.reject("k is {}; use 0 to {}", k, x.size(axis));
  return axis;
}

Index rows_reduced(const Tensor& x, std::optional<Axis> axis) {
  return x.rank() > 0 && (!axis || axis->index % x.rank() == 0) ? x.size(0) : 0;
}

// Each result that is wanted has an `Into`.
Ranked reduce(const char* name, Reduction kind, const Tensor& x, std::optional<Axis> axis,
              const Into* values, const Into* positions) {
  const Into none;
  if (detail::any_on_group(x, values, positions)) {
    const Call call(name,
                    {&x, detail::if_defined(values != nullptr ? *values : none),
                     detail::if_defined(positions != nullptr ? *positions : none)},
                    detail::or_on_group);
    checked_reduction(call, kind, x, axis);
    return reduce_on_group(call, kind, std::bind_front(reduce, name, kind), x, axis, values,
                           positions);
  }
  if (detail::is_tracing()) {
    const bool chooses = kind == Reduction::min || kind == Reduction::max,
               is_norm = kind == Reduction::norm;
    detail::TracedOp op(name, {values != nullptr ? x : Tensor()},
                        {(values != nullptr ? *values : none).tensor(),
                         (positions != nullptr ? *positions : none).tensor()},
                        {is_norm ? x : Tensor()});
    if (chooses && op.is_traced() && positions == nullptr) positions = &none;
    Ranked results = reduce(name, kind, x, axis, values, positions);
    op.note_reduced_rows(rows_reduced(x, axis));
    op.finish({results.values}, {is_norm ? results.values : results.positions},
              [=](detail::Backward& back) { detail::reduce_backward(back, kind, axis); });
    return results;
  }
  const Call call(name, {&x},
                  {values != nullptr ? values : &none, positions != nullptr ? positions : &none});
  const auto [shape, folded] = checked_reduction(call, kind, x, axis);
  const bool counts = kind == Reduction::sum && !is_floating(x.dtype());
  Ranked results;
  if (values != nullptr)
    results.values = call.total(*values, shape, counts ? DType::i64 : x.dtype());
  if (positions != nullptr) results.positions = call.result(*positions, shape, DType::i64);
  if (shape.count() == 0) return results;
  if (folded[1] == 0)
    return {detail::fill(call, results.values, kind == Reduction::mean ? NAN : 0), {}};

  // Over everything, a position counts in row-major order.
  const auto [input, order] =
      folded_input(call, x, axis, /*may_reorder=*/axis || positions == nullptr);
  std::array<detail::Output, 2> outputs;
  std::array<detail::OpTensor, 3> tensors;
  std::size_t count = 0;
  for (const Tensor* result : {&results.values, &results.positions}) {
    if (!result->defined()) continue;
    const Tensor ordered = order.empty() ? *result : permute(*result, order);
    outputs[count] = call.output(ordered, ordered.shape(), Call::Form::contiguous);
    tensors[count] = outputs[count].target;
    ++count;
  }
  tensors[count] = input;
  call.run(detail::op::Reduce{kind, values != nullptr, positions != nullptr},
           std::span(tensors).first(count + 1));
  for (const detail::Output& output : outputs) call.finish(output);
  return results;
}

Tensor values_of(const char* name, Reduction kind, const Tensor& x, std::optional<Axis> axis,
                 const Into& out) {
  return reduce(name, kind, x, axis, &out, nullptr).values;
}

// One axis after another, from the last on. The half types' sums stay in f32 until the end.
Tensor values_over(const char* name, Reduction kind, const Tensor& x, const Axes& axes,
                   const Into& out) {
  const std::span given = axes.indices();
  if (given.size() == 1)
    return values_of(name, kind, x, axes.kept ? keep(given[0]) : Axis(given[0]), out);
  const Call call(name, {&x, detail::if_defined(out)}, detail::or_on_group);
  const std::vector<int> reduced = call.distinct_axes(given, x.rank());
  const bool is_total = given.empty() || std::ssize(reduced) == x.rank();
  if (is_total && !axes.kept) return values_of(name, kind, x, {}, out);
  const bool widens =
      detail::is_half_type(x.dtype()) && kind != Reduction::min && kind != Reduction::max;
  Tensor y = widens && x.is_on_group() ? cast(x, DType::f32) : x;
  const auto into_wide = [&](const Shape& shape) {
    return widens && !x.is_on_group() ? into(x.worker().empty(shape)) : Into{};
  };
  if (is_total) y = values_of(name, kind, y, {}, into_wide({}));
  while (y.rank() < x.rank()) y = unsqueeze(y, 0);
  for (const int axis : is_total ? std::vector<int>() : reduced) {
    const Axis one = axes.kept ? keep(axis) : Axis(axis);
    y = values_of(name, kind, y, one, into_wide(geometry_of(call, y.shape(), one).result));
  }
  const bool stays_wide = out.tensor().defined() && out.tensor().dtype() == DType::f32;
  return deliver(call, widens && !stays_wide ? cast(y, x.dtype()) : y, out);
}

Tensor positions_of(const char* name, Reduction kind, const Tensor& x, std::optional<Axis> axis,
                    const Into& out) {
  return reduce(name, kind, x, axis, nullptr, &out).positions;
}

}  // namespace

Axes::Axes(std::span<const int> indices) : count_(indices.size()) {
  if (indices.empty() || indices.size() > indices_.size())
    throw Error(ErrorCode::invalid_argument,
                fmt::format("a reduction has {} axes; list 1 to 8, or leave them out", count_));
  std::ranges::copy(indices, indices_.begin());
}

// clang-format off
Tensor sum(const Tensor& x, const Axes& axis, const Into& out) { return values_over("sum", Reduction::sum, x, axis, out); }
Tensor sum(const Tensor& x, const Into& out) { return values_of("sum", Reduction::sum, x, {}, out); }
Tensor mean(const Tensor& x, const Axes& axis, const Into& out) { return values_over("mean", Reduction::mean, x, axis, out); }
Tensor mean(const Tensor& x, const Into& out) { return values_of("mean", Reduction::mean, x, {}, out); }
Tensor norm(const Tensor& x, const Axes& axis, const Into& out) { return values_over("norm", Reduction::norm, x, axis, out); }
Tensor norm(const Tensor& x, const Into& out) { return values_of("norm", Reduction::norm, x, {}, out); }
Tensor max(const Tensor& x, const Axes& axis, const Into& out) { return values_over("max", Reduction::max, x, axis, out); }
Tensor max(const Tensor& x, const Into& out) { return values_of("max", Reduction::max, x, {}, out); }
Tensor min(const Tensor& x, const Axes& axis, const Into& out) { return values_over("min", Reduction::min, x, axis, out); }
Tensor min(const Tensor& x, const Into& out) { return values_of("min", Reduction::min, x, {}, out); }
Tensor argmax(const Tensor& x, Axis axis, const Into& out) { return positions_of("argmax", Reduction::max, x, axis, out); }
Tensor argmax(const Tensor& x, const Into& out) { return positions_of("argmax", Reduction::max, x, {}, out); }
Tensor argmin(const Tensor& x, Axis axis, const Into& out) { return positions_of("argmin", Reduction::min, x, axis, out); }
Tensor argmin(const Tensor& x, const Into& out) { return positions_of("argmin", Reduction::min, x, {}, out); }
// clang-format on

Tensor cumsum(const Tensor& x, int axis, const Into& out) {
  if (detail::any_on_group(x, out)) {
    using detail::Lineup;
    return detail::PartsCall("cumsum", {Lineup(x).needing(axis)}, {Lineup(out).needing(axis)})
        .run(out, [&](const auto& part) { return cumsum(part(x), axis, part(out)); });
  }
  if (detail::is_tracing()) {
    return detail::traced(
        "cumsum", {x}, out, {}, [&] { return cumsum(x, axis, out); },
        [axis](detail::Backward& back) { detail::cumsum_backward(back, axis); });
  }
  const Call call("cumsum", {&x}, {&out});
  const Shape folded = geometry_of(call, x.shape(), axis).folded;
  call.require_arithmetic(x);
  const DType type = is_floating(x.dtype()) ? x.dtype() : DType::i64;
  const detail::Output sums =
      call.output(call.total(out, x.shape(), type), folded, Call::Form::contiguous);
  if (x.count() == 0) return sums.result;
  const Tensor terms = x.dtype() == type ? x : call.make(x.shape(), type);
  if (x.dtype() != type) call.copy(terms, x);
  call.run(detail::op::Cumsum{}, {sums.target, call.input(terms, folded, Call::Form::contiguous)});
  return call.finish(sums);
}

Ranked max_with_position(const Tensor& x, Axis axis, const Into& values, const Into& positions) {
  return reduce("max_with_position", Reduction::max, x, axis, &values, &positions);
}

Ranked top_k(const Tensor& x, Index k, int axis, const Into& values, const Into& positions) {
  if (detail::any_on_group(x, values, positions)) {
    const Call call("top_k", {&x, detail::if_defined(values), detail::if_defined(positions)},
                    detail::or_on_group);
    return top_k_on_group(call, x, k, checked_top_axis(call, x, k, axis), values, positions);
  }
  if (detail::is_tracing()) {
    detail::TracedOp op("top_k", {x}, {values.tensor(), positions.tensor()});
    Ranked results = top_k(x, k, axis, values, positions);
    op.finish({results.values}, {results.positions},
              [axis](detail::Backward& back) { detail::top_k_backward(back, axis); });
    return results;
  }
  const Call call("top_k", {&x}, {&values, &positions});
  axis = checked_top_axis(call, x, k, axis);
  Shape shape = x.shape();
  shape[axis] = k;
  Ranked results{call.result(values, shape, x.dtype()), call.result(positions, shape, DType::i64)};
  if (shape.count() == 0) return results;

  const auto as_output = [&](const Tensor& result) {
    return call.output(transpose(result, axis, -1), {shape.count() / k, k},
                       Call::Form::adjacent_columns);
  };
  const std::array outputs{as_output(results.values), as_output(results.positions)};
  const Tensor rows = call.input(transpose(x, axis, -1), {shape.count() / k, x.size(axis)},
                                 Call::Form::adjacent_columns);
  call.run(detail::op::TopK{}, {outputs[0].target, outputs[1].target, rows});
  for (const detail::Output& output : outputs) call.finish(output);
  return results;
}

}  // namespace troupe
