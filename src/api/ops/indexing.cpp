// Checks and sends the ops that move whole rows. gather.cpp has those along any axis.
#include "api/ops/indexing.hpp"

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/channel_order.hpp"
#include "api/ops/group_rules.hpp"

namespace troupe {

using detail::any_on_group;
using detail::axes_of;
using detail::Backward;
using detail::Call;
using detail::Index;
using detail::Lineup;
using detail::or_on_group;
using detail::Output;
using detail::PartsCall;
using Form = Call::Form;

namespace {

// The shape of the rows of `table` that `indices` picks.
Shape picked_shape(const Call& call, const Tensor& table, const Tensor& indices) {
  call.require_indices(indices);
  call.axis(0, table.rank());
  if (indices.rank() + table.rank() - 1 > Shape::max_rank) {
    call.reject("the result would have more than 8 axes; merge some with reshape");
  }
  Shape shape = indices.shape();
  for (const Index size : axes_of(table.shape(), 1, table.rank())) shape.push_back(size);
  return shape;
}

Index row_length(const Tensor& table) { return axes_of(table.shape(), 1, table.rank()).count(); }

void require_matrix(const Call& call, const Tensor& x) {
  if (x.rank() != 2) call.reject("it needs a matrix, with one frame in each row; use reshape");
}

void give_rows(Backward& back, const Tensor& indices, const Tensor& rows) {
  const auto [table, adds] = back.room(0);
  scatter_add_rows_(adds ? table : fill_(table, 0), indices, rows);
}

void scatter_backward(Backward& back, bool adds) {
  const Tensor &dy = back.output_gradient(), indices = back.nearby(0);
  const Worker worker = dy.worker();
  Tensor rows = gather_rows(dy, indices);
  if (adds) {
    back.give(0, dy);
    return back.give(1, rows);
  }
  if (back.wants(0))
    back.give(0, scatter_rows_(clone(dy), indices, worker.zeros(rows.shape(), rows.dtype())));
  if (!back.wants(1)) return;
  // Of repeated indices, only the last has counted.
  const Tensor numbers = reshape(worker.arange(0, indices.count(), 1, DType::i64), indices.shape());
  const Tensor last = scatter_rows_(worker.zeros({dy.size(0)}, DType::i64), indices, numbers);
  Tensor counted = gather_rows(last, indices) == numbers;
  while (counted.rank() < rows.rank()) counted = unsqueeze(counted, -1);
  back.give(1, where(counted, rows, 0));
}

void expand_frames_backward(Backward& back, Index context) {
  const Index count = back.shape(0)[0];
  const Worker worker = back.output_gradient().worker();
  const Tensor frames = clamp(unsqueeze(worker.arange(0, count, 1, DType::i64), 1) +
                                  worker.arange(-context, context + 1, 1, DType::i64),
                              0, count - 1);
  give_rows(back, frames,
            detail::reshaped(back.output_gradient(), {count, frames.size(1), back.shape(0)[1]}));
}

Tensor traced_concatenate(const Tensors& parts, int axis, const Into& out) {
  detail::TracedOp op("concatenate", parts, {out.tensor()});
  Tensor whole = concatenate(parts, axis, out);
  std::vector<Index> sizes;
  for (const Tensor& part : parts) sizes.push_back(part.size(axis));
  op.finish({whole}, {}, [axis, sizes = std::move(sizes)](Backward& back) {
    const Tensors output_gradients = split(back.output_gradient(), sizes, axis);
    for (std::size_t i = 0; i < output_gradients.size(); ++i) back.give(i, output_gradients[i]);
  });
  return whole;
}

Shape joined_shape(const Call& call, const Tensors& parts, int axis) {
  Shape shape = parts[0].shape();
  Index length = 0;
  for (const Tensor& part : parts) {
    call.require_same_type(parts[0], part);
    shape[axis] = part.shape()[axis];
    if (part.shape() != shape) {
      call.reject("the shapes {} and {} may differ only along axis {}", to_string(parts[0].shape()),
                  to_string(part.shape()), axis);
    }
    if (__builtin_add_overflow(length, shape[axis], &length))
      call.reject("the joined size overflows");
  }
  shape[axis] = length;
  return shape;
}

std::vector<const Tensor*> addresses_of(const Tensors& parts) {
  if (parts.empty())
    throw Error(ErrorCode::invalid_argument, "concatenate: give at least one tensor");
  std::vector<const Tensor*> inputs;
  inputs.reserve(parts.size());
  for (const Tensor& part : parts) inputs.push_back(&part);
  return inputs;
}

Tensor concatenate_with_channels_last(const Tensors& parts, int axis) {
  const Call call("concatenate", addresses_of(parts));
  axis = call.axis(axis, parts[0].rank());
  joined_shape(call, parts, axis);
  Tensors views;
  for (const Tensor& part : parts) views.push_back(detail::channels_to_end(part));
  return detail::channels_to_front(concatenate(views, axis == 0 ? 0 : axis == 1 ? -1 : axis - 1));
}

}  // namespace

Tensor detail::scatter_rows_as(const char* name, bool adds, const Tensor& table,
                               const Tensor& indices, const Tensor& rows) {
  if (any_on_group(table, indices, rows)) {
    const Call call(name, {&table, &indices, &rows}, or_on_group);
    call.require_shape(rows, picked_shape(call, table, indices), "the rows");
    scatter_rows_on_group(call, adds, table, indices, rows);
    return table;
  }
  if (detail::is_tracing()) {
    detail::TracedOp op(name, {table, rows}, {table}, {indices});
    op.finish({scatter_rows_as(name, adds, table, indices, rows)}, {},
              [adds](Backward& back) { scatter_backward(back, adds); });
    return table;
  }
  const Call call(name, {&table, &indices, &rows});
  call.require_shape(rows, picked_shape(call, table, indices), "the rows");
  if (!adds || !detail::holds_sums_of(table.dtype(), rows.dtype()))
    call.require_same_type(table, rows);
  call.require_writable(table);
  if (adds && table.dtype() == DType::boolean)
    call.reject("there is no arithmetic on bool; convert with cast");
  if (indices.count() == 0) return table;

  const Shape folded{table.size(0), row_length(table)};
  const bool overlaps = detail::may_overlap(table, rows);
  const Tensor source = overlaps ? call.make(rows.shape(), rows.dtype()) : rows;
  if (overlaps) call.copy(source, rows);
  const Tensor target = call.input(table, folded, Form::adjacent_columns);
  call.run(detail::op::ScatterRows{adds},
           {target, call.input(source, {indices.count(), folded[1]}, Form::adjacent_columns),
            call.input(indices, {indices.count()}, Form::strided)},
           /*index_limit=*/folded[0]);
  return call.finish({table, target, /*staged=*/!detail::may_overlap(table, target)});
}

Tensor detail::gather_rows_as(const char* name, const Tensor& table, const Tensor& indices,
                              const Into& out) {
  if (any_on_group(table, indices, out)) {
    const Call call(name, {&table, &indices, detail::if_defined(out)}, or_on_group);
    picked_shape(call, table, indices);
    return gather_rows_on_group(call, table, indices, out);
  }
  if (detail::is_tracing()) {
    return detail::traced(
        name, {table}, out, {{indices}}, [&] { return gather_rows_as(name, table, indices, out); },
        [](Backward& back) { give_rows(back, back.nearby(0), back.output_gradient()); });
  }
  const Call call(name, {&table, &indices}, {&out});
  const Tensor result = call.result(out, picked_shape(call, table, indices), table.dtype());
  const Output rows =
      call.output(result, {indices.count(), row_length(table)}, Form::adjacent_columns);
  if (indices.count() != 0) {
    call.run(
        detail::op::GatherRows{},
        {rows.target, call.input(table, {table.size(0), row_length(table)}, Form::adjacent_columns),
         call.input(indices, {indices.count()}, Form::strided)},
        /*index_limit=*/table.size(0));
  }
  return call.finish(rows);
}

Tensor gather_rows(const Tensor& table, const Tensor& indices, const Into& out) {
  return detail::gather_rows_as("gather_rows", table, indices, out);
}

Tensor scatter_rows_(const Tensor& table, const Tensor& indices, const Tensor& rows) {
  return detail::scatter_rows_as("scatter_rows_", false, table, indices, rows);
}

Tensor scatter_add_rows_(const Tensor& table, const Tensor& indices, const Tensor& rows) {
  return detail::scatter_rows_as("scatter_add_rows_", true, table, indices, rows);
}

Tensor one_hot(const Tensor& labels, Index classes, const Into& out) {
  if (any_on_group(labels, out)) {
    return PartsCall("one_hot", {labels}, {Lineup(out).needing(-1)})
        .run(out, [&](const auto& part) { return one_hot(part(labels), classes, part(out)); });
  }
  const Call call("one_hot", {&labels}, {&out});
  call.require_indices(labels);
  if (classes < 1) call.reject("there are {} classes; use 1 or more", classes);
  if (labels.rank() == Shape::max_rank)
    call.reject("the result would have more than 8 axes; merge some with reshape");
  Shape shape = labels.shape();
  shape.push_back(classes);
  const DType type = out.tensor().defined() ? out.tensor().dtype() : DType::f32;
  const Output rows =
      call.output(call.result(out, shape, type), {labels.count(), classes}, Form::contiguous);
  if (labels.count() != 0) {
    call.run(detail::op::OneHot{},
             {rows.target, call.input(labels, {labels.count()}, Form::strided)},
             /*index_limit=*/classes);
  }
  return call.finish(rows);
}

Tensor concatenate(const std::vector<Tensor>& parts, int axis, const Into& out) {
  if (any_on_group(parts, out)) {
    std::vector<const Tensor*> operands = addresses_of(parts);
    operands.push_back(detail::if_defined(out));
    const Call call("concatenate", operands, or_on_group);
    axis = call.axis(axis, parts[0].rank());
    joined_shape(call, parts, axis);
    return concatenate_on_group(call, parts, axis, out);
  }
  if (!out.tensor().defined() && !parts.empty() && detail::has_channels_last(parts[0]))
    return concatenate_with_channels_last(parts, axis);
  if (detail::is_tracing()) return traced_concatenate(parts, axis, out);
  const Call call("concatenate", addresses_of(parts), {&out});
  axis = call.axis(axis, parts[0].rank());
  const Shape shape = joined_shape(call, parts, axis);
  const Tensor result = call.result(out, shape, parts[0].dtype());
  const bool overlaps = call.overlaps_input(result);
  const Output whole{result, overlaps ? call.make(shape, result.dtype()) : result, overlaps};
  Index begin = 0;
  for (const Tensor& part : parts) {
    call.copy(slice(whole.target, axis, begin, begin + part.size(axis)), part);
    begin += part.size(axis);
  }
  return call.finish(whole);
}

Tensor expand_frames(const Tensor& x, Index context, const Into& out) {
  if (any_on_group(x, out)) {
    return PartsCall("expand_frames", {Lineup::all_whole(x)}, {Lineup::all_whole(out.tensor())})
        .run(out, [&](const auto& part) { return expand_frames(part(x), context, part(out)); });
  }
  if (detail::is_tracing()) {
    return detail::traced(
        "expand_frames", {x}, out, {}, [&] { return expand_frames(x, context, out); },
        [context](Backward& back) { expand_frames_backward(back, context); });
  }
  const Call call("expand_frames", {&x}, {&out});
  require_matrix(call, x);
  if (context < 0) call.reject("the context is {}; use 0 or more", context);
  call.bytes_of({x.size(0), context, x.size(1)}, x.dtype());
  const Shape shape{x.size(0), ((2 * context) + 1) * x.size(1)};
  const Output rows =
      call.output(call.result(out, shape, x.dtype()), shape, Form::adjacent_columns);
  if (x.count() == 0) return rows.result;
  call.run(detail::op::ExpandFrames{},
           {rows.target, call.input(x, x.shape(), Form::adjacent_columns)});
  return call.finish(rows);
}

Tensor rearrange_frames(const Tensor& x, Index step, const Into& out) {
  if (any_on_group(x, out)) {
    return PartsCall("rearrange_frames", {Lineup(x).needing(1)}, {Lineup(out).needing(1)})
        .run(out, [&](const auto& part) { return rearrange_frames(part(x), step, part(out)); });
  }
  if (detail::is_tracing()) {
    return detail::traced(
        "rearrange_frames", {x}, out, {}, [&] { return rearrange_frames(x, step, out); },
        [step](Backward& back) {
          rearrange_frames(back.output_gradient(), back.shape(0)[1] / step, back.into(0));
        });
  }
  const Call call("rearrange_frames", {&x}, {&out});
  require_matrix(call, x);
  if (step < 1 || x.size(1) % step != 0)
    call.reject("the step is {}; use a divisor of the row's length, {}", step, x.size(1));
  Tensor result = call.result(out, x.shape(), x.dtype());
  if (x.count() == 0) return result;
  const Index block = x.size(1) / step;
  const Output mixed = call.output(result, {x.size(0), block, step}, Form::strided);
  call.copy(mixed.target, transpose(reshape(x, {x.size(0), step, block})));
  return call.finish(mixed);
}

}  // namespace troupe
