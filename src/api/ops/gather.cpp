// Checks and sends the ops that index along any axis.
#include <numeric>

#include <troupe/troupe.hpp>

#include "api/grad/traced_op.hpp"
#include "api/ops/group_rules.hpp"
#include "api/ops/indexing.hpp"

namespace troupe {

using detail::any_on_group;
using detail::around_axis;
using detail::axes_of;
using detail::Backward;
using detail::Call;
using detail::if_defined;
using detail::Index;
using detail::Lineup;
using detail::or_on_group;
using detail::PartsCall;

namespace {

// `indices` has the result's shape. The caller does the tracing.
Tensor send_gather(const char* name, const Tensor& x, int axis, const Tensor& indices,
                   const Into& out) {
  const Call call(name, {&x, &indices}, {&out});
  const Shape folded = around_axis(indices.shape(), axis);
  const detail::Output y =
      call.output(call.result(out, indices.shape(), x.dtype()), folded, Call::Form::contiguous);
  if (indices.count() != 0) {
    call.run(detail::op::GatherAlong{},
             {y.target, call.input(x, around_axis(x.shape(), axis), Call::Form::strided),
              call.input(indices, folded, Call::Form::strided)},
             /*index_limit=*/x.size(axis));
  }
  return call.finish(y);
}

// The corner of `x` that has the shape of `indices`, but for the axis that is `spared`.
Tensor corner_for(const Call& call, Tensor x, const Tensor& indices, int spared, const char* what) {
  call.require_indices(indices);
  if (indices.rank() != x.rank())
    call.reject("the indices need as many axes as {}; for a vector, use index_select", what);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == spared || indices.size(axis) == x.size(axis)) continue;
    if (indices.size(axis) > x.size(axis))
      call.reject("along axis {}, the indices are longer than {}", axis, what);
    x = slice(x, axis, 0, indices.size(axis));
  }
  return x;
}

// A vector, as an axis of a tensor of this rank.
Tensor along_axis(const Tensor& vector, int axis, int rank) {
  Shape shape{vector.count()};
  while (axis + shape.rank() < rank) shape.push_back(1);
  return reshape(vector, shape);
}

// Each index times the stride. To look that up checks the index against its own axis.
Tensor checked_offsets(const char* name, const Tensor& indices, Index size, Index stride) {
  return detail::gather_rows_as(name, indices.group().arange(size) * stride, indices);
}

// The axes [first, last) go to the front.
Tensor axes_first(const Tensor& x, int first, int last) {
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), order.begin() + first, order.begin() + last);
  return permute(x, order);
}

/// Several indices, as one into their axes when those are merged.
struct MergedIndex {
  MergedIndex(const char* name, const Tensor& x, const Tensors& indices, int given_axis) {
    std::vector<const Tensor*> operands{&x};
    for (const Tensor& each : indices) operands.push_back(&each);
    const Call call(name, operands, or_on_group);
    first = call.axis(given_axis, x.rank());
    last = first + static_cast<int>(indices.size());
    if (indices.empty() || last > x.rank())
      call.reject("there are {} indices; give 1 to {}", indices.size(), x.rank() - first);
    for (int axis = first; axis < last; ++axis) {
      const Tensor& given = indices[axis - first];
      call.require_indices(given);
      if (axis > first && !detail::broadcast_shapes(places.shape(), given.shape()))
        call.reject("the indices do not broadcast together");
      const Index size = x.size(axis);
      const Tensor wide = cast(given, DType::i64);
      Tensor own = where(logical_and(wide < 0, wide >= -size), wide + size, wide);
      if (indices.size() > 1)
        own = checked_offsets(name, own, size, axes_of(x.shape(), axis + 1, last).count());
      places = axis == first ? own : places + own;
    }
    merged = in_place_of_axes(x.shape(), {axes_of(x.shape(), first, last).count()});
    picked = in_place_of_axes(x.shape(), places.shape());
  }

  Shape in_place_of_axes(const Shape& whole, const Shape& middle) const {
    Shape shape = axes_of(whole, 0, first);
    for (const Index size : middle) shape.push_back(size);
    for (const Index size : axes_of(whole, last, whole.rank())) shape.push_back(size);
    return shape;
  }

  int first, last;
  Tensor places;
  /// Of `x`, and of what the indices pick from it.
  Shape merged, picked;
};

Tensor select_anywhere(const char* name, const Tensor& x, int axis, const Tensor& indices,
                       const Into& out) {
  if (axis == 0) return detail::gather_rows_as(name, x, indices, out);
  if (!any_on_group(x, indices, out)) return detail::index_select_as(name, x, axis, indices, out);
  return PartsCall(name, {Lineup(x).needing(axis), Lineup::all_whole(indices)},
                   {Lineup(out).needing(axis)})
      .run(out, [&](const auto& part) {
        return detail::index_select_as(name, part(x), axis, part(indices), part(out));
      });
}

}  // namespace

Tensor detail::index_select_as(const char* name, const Tensor& x, int axis, const Tensor& indices,
                               const Into& out) {
  if (is_tracing()) {
    return traced(
        name, {x}, out, {{indices}}, [&] { return index_select_as(name, x, axis, indices, out); },
        [axis](Backward& back) {
          const auto [total, adds] = back.room(0);
          scatter_add_rows_(transpose(adds ? total : fill_(total, 0), 0, axis), back.nearby(0),
                            transpose(back.output_gradient(), 0, axis));
        });
  }
  Shape shape = x.shape();
  shape[axis] = indices.count();
  return send_gather(name, x, axis, broadcast_to(along_axis(indices, axis, x.rank()), shape), out);
}

Tensor index_select(const Tensor& x, int axis, const Tensor& indices, const Into& out) {
  const Call call("index_select", {&x, &indices, if_defined(out)}, or_on_group);
  call.require_indices(indices);
  if (indices.rank() > 1) call.reject("the indices must be a vector; for more axes, use index_by");
  return select_anywhere(call.name(), x, call.axis(axis, x.rank()),
                         reshape(indices, {indices.count()}), out);
}

Tensor gather(const Tensor& x, int axis, const Tensor& indices, const Into& out) {
  const Call call("gather", {&x, &indices, if_defined(out)}, or_on_group);
  axis = call.axis(axis, x.rank());
  const Tensor table = corner_for(call, x, indices, axis, "the tensor");
  if (any_on_group(x, indices, out)) {
    return PartsCall("gather", {Lineup(table).needing(axis), Lineup(indices).needing(axis)},
                     {Lineup(out).needing(axis)})
        .run(out,
             [&](const auto& part) { return gather(part(table), axis, part(indices), part(out)); });
  }
  const auto send = [&] { return send_gather("gather", table, axis, indices, out); };
  if (!detail::is_tracing()) return send();
  return detail::traced("gather", {table}, out, {{indices}}, send, [axis](Backward& back) {
    const Tensor& dy = back.output_gradient();
    const Tensor zeros = broadcast_to(dy.worker().zeros({}, dy.dtype()), back.shape(0));
    back.give(0, scatter_add(zeros, axis, back.nearby(0), dy));
  });
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& values,
                   const Into& out) {
  const Call call("scatter_add", {&x, &indices, &values, if_defined(out)}, or_on_group);
  axis = call.axis(axis, x.rank());
  call.require_same_type(x, values);
  const Shape corner = corner_for(call, x, indices, axis, "the tensor").shape();
  const Tensor terms = corner_for(call, values, indices, -1, "the values");
  if (any_on_group(x, indices, values, out)) {
    if (corner != x.shape()) {
      const Tensor y = clone(x), reached = corner_for(call, y, indices, axis, "the tensor");
      scatter_add(reached, axis, indices, terms, into(reached));
      return deliver(call, y, out);
    }
    return PartsCall("scatter_add",
                     {Lineup(x).needing(axis), Lineup(indices).needing(axis),
                      Lineup(terms).needing(axis)},
                     {Lineup(out).needing(axis)})
        .run(out, [&](const auto& part) {
          return scatter_add(part(x), axis, part(indices), part(terms), part(out));
        });
  }
  const Tensor y = clone(x);
  Tensor places = checked_offsets(call.name(), indices, y.size(axis), y.stride(axis));
  for (int other = 0; other < y.rank(); ++other) {
    if (other == axis) continue;
    places += along_axis(places.worker().arange(0, indices.size(other)) * y.stride(other), other,
                         y.rank());
  }
  detail::scatter_rows_as(call.name(), /*adds=*/true, reshape(y, {y.count()}), places, terms);
  return deliver(call, y, out);
}

Tensor index_by(const Tensor& x, const Tensors& indices, int axis, const Into& out) {
  const MergedIndex index("index_by", x, indices, axis);
  const Call call("index_by", {&x, if_defined(out)}, or_on_group);
  const Tensor table = reshape_or_copy(x, index.merged);
  if (index.first == 0) return detail::gather_rows_as(call.name(), table, index.places, out);
  const Tensor places = reshape_or_copy(index.places, {index.places.count()});
  return deliver(
      call, reshape(select_anywhere(call.name(), table, index.first, places, {}), index.picked),
      out);
}

Tensor index_put_(const Tensor& x, const Tensors& indices, const Value& values, int axis) {
  const MergedIndex index("index_put_", x, indices, axis);
  const Call call("index_put_", {&x, values.tensor()}, or_on_group);
  const Tensor given = values.tensor() != nullptr ? *values.tensor()
                                                  : x.group().full({}, values.scalar(), x.dtype());
  if (detail::broadcast_shapes(given.shape(), index.picked) != index.picked)
    call.reject("the values do not broadcast to {}", to_string(index.picked));
  const Tensor rows =
      axes_first(broadcast_to(given, index.picked), index.first, index.first + index.places.rank());
  const bool is_in_place = indices.size() == 1 || x.is_contiguous();
  const Tensor target = is_in_place ? x : clone(x);
  detail::scatter_rows_as(call.name(), /*adds=*/false,
                          axes_first(reshape(target, index.merged), index.first, index.first + 1),
                          index.places, rows);
  return is_in_place ? x : copy_(x, target);
}

}  // namespace troupe
