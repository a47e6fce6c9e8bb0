// ATen's views, and its ops that put elements in other places.
#include <algorithm>
#include <numeric>

#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

using Integers = std::vector<std::int64_t>;

// troupe's strides may differ from PyTorch's. A copy serves, unless something writes the memory.
Tensor viewed_as(const OpCall& c, const Integers& sizes) {
  const bool must_share = c.step.is_view && c.exported_result().is_written;
  return (must_share ? reshape : reshape_or_copy)(c.tensor(), Shape(sizes));
}

Integers sizes_of(const Tensor& x) { return {x.shape().begin(), x.shape().end()}; }

// With other sizes in the place of the axes from `first` to `last`.
Tensor with_axes_as(const OpCall& c, int first, int last, const Integers& own) {
  Integers sizes = sizes_of(c.tensor());
  if (sizes.empty()) sizes = {1};
  if (first > last) refuse_exported("the axes {} and {} are out of order", first, last);
  sizes.insert(sizes.erase(sizes.begin() + first, sizes.begin() + last + 1), own.begin(),
               own.end());
  return viewed_as(c, sizes);
}

OpResults flattened(const OpCall& c) {
  const int first = c.axis("start_dim", 0), last = c.axis("end_dim", -1);
  std::int64_t count = 1;
  for (int axis = first; axis <= last && axis < c.tensor().rank(); ++axis)
    count *= c.tensor().size(axis);
  return with_axes_as(c, first, last, {count});
}

// A dynamic size stays even when it is 1, since the later steps count on that axis.
OpResults squeezed(const OpCall& c) {
  Tensor x = c.tensor();
  const std::vector<int> named = c.axes("dim");
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (c.exported("self").sizes.at(axis).is(1) &&
        (!c.has("dim") || std::ranges::count(named, axis) != 0))
      x = squeeze(x, axis);
  }
  return x;
}

OpResults expanded(const OpCall& c) {
  const Tensor& x = c.tensor();
  Integers sizes = c.has("other") ? sizes_of(c.tensor("other")) : c.integers("size");
  for (int back = 1; back <= x.rank() && std::cmp_less_equal(back, sizes.size()); ++back) {
    if (sizes.end()[-back] == -1) sizes.end()[-back] = x.size(-back);
  }
  return Shape(sizes) == x.shape() ? x : broadcast_to(x, Shape(sizes));
}

// As Python's slices.
Tensor sliced_within(const Tensor& x, int axis, std::int64_t begin, std::int64_t end,
                     std::int64_t step = 1) {
  const std::int64_t size = x.size(axis);
  const auto within = [size](std::int64_t at) {
    return std::clamp<std::int64_t>(at < 0 ? at + size : at, 0, size);
  };
  return slice(x, axis, within(begin), std::max(within(begin), within(end)), step);
}

Tensor slice_of(const OpCall& c, const Tensor& x) {
  return sliced_within(x, c.axis("dim", 0), c.integer("start", 0),
                       c.integer("end", std::numeric_limits<std::int64_t>::max()),
                       c.integer("step", 1));
}

Tensor selection_of(const OpCall& c, const Tensor& x) {
  const std::int64_t index = c.integer("index");
  return select(x, c.axis(), index < 0 ? index + x.size(c.axis()) : index);
}

template <Tensor (*Part)(const OpCall&, const Tensor&)>
OpResults with_part_replaced(const OpCall& c) {
  const Tensor whole = clone(c.typed());
  copy_(Part(c, whole), c.tensor("src"));
  return whole;
}

OpResults narrowed(const OpCall& c) {
  const Tensor rest =
      sliced_within(c.tensor(), c.axis(), c.integer("start"), c.tensor().size(c.axis()));
  return slice(rest, c.axis(), 0, c.integer("length"));
}

// As many as the graph has.
OpResults cut_up(const OpCall& c) {
  const Tensor& x = c.tensor();
  const int axis = c.axis("dim", 0);
  const Integers given = c.integers(c.has("split_sizes") ? "split_sizes" : "split_size");
  if (c.has("split_sizes") || given.size() > 1) return split(x, given, axis);
  const std::int64_t size = x.size(axis),
                     each = c.has("chunks")
                                ? ((size - 1) / std::max<std::int64_t>(c.integer("chunks"), 1)) + 1
                            : given.empty() ? 1
                                            : std::clamp<std::int64_t>(given[0], 0, size);
  Tensors parts;
  for (std::int64_t begin = 0; parts.size() < c.step.results.size(); begin += each)
    parts.push_back(c.step.op == "unbind" ? select(x, axis, begin)
                                          : sliced_within(x, axis, begin, begin + each));
  return parts;
}

OpResults moved(const OpCall& c) {
  const std::vector<int> from = c.axes("source"), to = c.axes("destination");
  std::vector<int> order(c.tensor().rank(), -1);
  for (std::size_t i = 0; i < from.size() && i < to.size(); ++i) order.at(to[i]) = from[i];
  int next = 0;
  for (int& axis : order) {
    for (; axis < 0; ++next) axis = std::ranges::count(from, next) == 0 ? next : -1;
  }
  return permute(c.tensor(), order);
}

OpResults reversed_axes(const OpCall& c) {
  std::vector<int> order(c.tensor().rank());
  std::iota(order.rbegin(), order.rend(), 0);
  return permute(c.tensor(), order);
}

// ATen passes over a vector with no elements, whatever the others' shapes.
OpResults joined(const OpCall& c) {
  Tensors parts;
  const bool stacks = c.step.op == "stack";
  for (const Tensor& part : c.tensors("tensors")) {
    if (stacks || part.shape() != Shape{0}) parts.push_back(OpCall::converted(part, c.type()));
  }
  if (parts.empty()) return c.tensors("tensors")[0];
  const int axis = OpCall::axis_within(c.integer("dim", 0), parts[0].rank() + (stacks ? 1 : 0));
  return stacks ? stack(parts, axis) : parts.size() == 1 ? parts[0] : concatenate(parts, axis);
}

OpResults tiled(const OpCall& c) {
  Integers counts = c.integers("dims");
  while (std::ssize(counts) < c.tensor().rank()) counts.insert(counts.begin(), 1);
  return repeat(c.tensor(), counts);
}

OpResults interleaved(const OpCall& c) {
  const Tensor x = c.has("dim") ? c.tensor() : reshape_or_copy(c.tensor(), {-1});
  const int axis = c.has("dim") ? c.axis() : 0;
  Integers sizes = sizes_of(x), stretched = sizes;
  stretched.insert(stretched.begin() + axis + 1, c.integer("repeats"));
  const Tensor copies = clone(broadcast_to(unsqueeze(x, axis + 1), Shape(stretched)));
  sizes[axis] *= c.integer("repeats");
  return reshape(copies, Shape(sizes));
}

OpResults padded(const OpCall& c) {
  const std::string_view mode = c.text("mode", c.step.op);
  const Integers amounts = c.integers(c.has("pad") ? "pad" : "padding");
  if (std::ranges::count(amounts, 0) == std::ssize(amounts)) return c.tensor();
  if (mode != "circular") {
    return pad(c.tensor(), amounts,
               mode.starts_with("refl")   ? Padding::reflect
               : mode.starts_with("repl") ? Padding::replicate
                                          : Padding::constant,
               c.has("value") ? c.operand("value").scalar() : 0);
  }
  Tensor x = c.tensor();
  for (int axis = -1; std::cmp_less_equal(-2 * axis, amounts.size()); --axis) {
    const std::int64_t size = x.size(axis), before = amounts[(-2 * axis) - 2],
                       after = amounts[(-2 * axis) - 1];
    x = concatenate({slice(x, axis, size - std::clamp<std::int64_t>(before, -1, size + 1), size), x,
                     slice(x, axis, 0, after)},
                    axis);
  }
  return x;
}

// Each window becomes a further, last axis.
OpResults windows_of(const OpCall& c) {
  const int axis = c.axis("dimension");
  const std::int64_t size = c.integer("size"), length = c.tensor().size(axis);
  if (size < 1 || size > length) refuse_exported("no window of {} fits", size);
  if (c.exported_result().is_written)
    refuse_exported("its windows are written, or their tensor is");
  Tensors taps;
  for (std::int64_t tap = 0; tap < size; ++tap)
    taps.push_back(slice(c.tensor(), axis, tap, length - size + tap + 1, c.integer("step")));
  return stack(taps, -1);
}

OpResults differences(const OpCall& c) {
  const int axis = c.axis("dim", -1);
  Tensors parts;
  for (const char* name : {"prepend", "self", "append"}) {
    if (c.has(name)) parts.push_back(c.typed(name));
  }
  Tensor x = concatenate(parts, axis);
  for (std::int64_t left = c.integer("n", 1); left > 0 && x.size(axis) > 0; --left) {
    const Tensor later = slice(x, axis, 1, x.size(axis)),
                 earlier = slice(x, axis, 0, x.size(axis) - 1);
    x = x.dtype() == DType::boolean ? later != earlier : later - earlier;
  }
  return x;
}

OpResults grid_of(const OpCall& c) {
  const Tensors lines = c.tensors("tensors");
  const bool swaps = c.text("indexing") == "xy" && lines.size() > 1;
  Shape shape;
  for (const Tensor& line : lines) shape.push_back(line.count());
  Tensors grids;
  for (const Tensor& line : lines) {
    Shape own(Integers(lines.size(), 1));
    own[static_cast<int>(grids.size())] = line.count();
    const Tensor grid = broadcast_to(reshape(line, own), shape);
    grids.push_back(swaps ? transpose(grid, 0, 1) : grid);
  }
  return grids;
}

OpResults broadcast_together(const OpCall& c) {
  Tensors all = c.tensors("tensors");
  Integers sizes(c.exported_result().sizes.size(), 1);
  for (const Tensor& each : all) {
    for (int back = 1; back <= each.rank() && std::cmp_less_equal(back, sizes.size()); ++back) {
      if (each.size(-back) != 1) sizes.end()[-back] = each.size(-back);
    }
  }
  for (Tensor& each : all) each = broadcast_to(each, Shape(sizes));
  return all;
}

}  // namespace

std::vector<AtenOp> view_ops() {
  using enum AtenOp::Views;
  // clang-format off
  return {
    {"view _unsafe_view", "self size", TROUPE_GIVES(viewed_as(c, c.integers("size"))), always},
    {"view_as", "self other", TROUPE_GIVES(viewed_as(c, sizes_of(c.tensor("other")))), always},
    {"reshape", "self shape", TROUPE_GIVES(viewed_as(c, c.integers("shape"))), if_it_can},
    {"reshape_as", "self other", TROUPE_GIVES(viewed_as(c, sizes_of(c.tensor("other")))), if_it_can},
    {"flatten ravel", "self start_dim end_dim", flattened, if_it_can},
    {"unflatten", "self dim sizes", TROUPE_GIVES(with_axes_as(c, c.axis(), c.axis(), c.integers("sizes"))), always},
    {"squeeze", "self dim", squeezed, always},
    {"unsqueeze", "self dim", TROUPE_GIVES(unsqueeze(c.tensor(), OpCall::axis_within(c.integer("dim"), c.tensor().rank() + 1))), always},
    {"expand expand_as broadcast_to", "self size other implicit", expanded, always},
    {"permute", "self dims", TROUPE_GIVES(permute(c.tensor(), c.axes("dims"))), always},
    {"transpose swapdims", "self dim0 dim1", TROUPE_GIVES(transpose(c.tensor(), c.axis("dim0"), c.axis("dim1"))), always},
    {"swapaxes", "self axis0 axis1", TROUPE_GIVES(transpose(c.tensor(), c.axis("axis0"), c.axis("axis1"))), always},
    {"mT", "self", TROUPE_GIVES(transpose(c.tensor())), always},
    {"t numpy_T", "self", reversed_axes, always},
    {"movedim moveaxis", "self source destination", moved, always},
    {"slice", "self dim start end step", TROUPE_GIVES(slice_of(c, c.tensor())), always},
    {"narrow", "self dim start length", narrowed, always},
    {"select", "self dim index", TROUPE_GIVES(selection_of(c, c.tensor())), always},
    {"split split_with_sizes chunk unbind unsafe_split unsafe_chunk", "self split_size split_sizes chunks dim", cut_up, always},

    {"slice_scatter", "self src dim start end step", with_part_replaced<slice_of>},
    {"select_scatter", "self src dim index", with_part_replaced<selection_of>},
    {"cat concat concatenate stack", "tensors dim", joined},
    {"repeat", "self repeats", TROUPE_GIVES(repeat(c.tensor(), c.integers("repeats")))},
    {"tile", "self dims", tiled},
    {"repeat_interleave", "self repeats dim output_size", interleaved, never,
     [](const ExportedStep& step, const auto& values) { const auto counts = step.value("repeats"); return counts && values[*counts].is_tensor ? "a tensor of counts" : nullptr; }},
    {"flip", "self dims", TROUPE_GIVES(flip(c.tensor(), c.axes("dims")))},
    {"roll", "self shifts dims", TROUPE_GIVES(roll(c.tensor(), c.integers("shifts"), c.axes("dims")))},
    {"tril", "self diagonal", TROUPE_GIVES(tril(c.tensor(), c.integer("diagonal", 0)))},
    {"triu", "self diagonal", TROUPE_GIVES(triu(c.tensor(), c.integer("diagonal", 0)))},
    {"pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", "self pad padding mode value", padded},
    {"unfold", "self dimension size step", windows_of, always},
    {"diff", "self n dim prepend append", differences},
    {"meshgrid", "tensors indexing", grid_of},
    {"broadcast_tensors", "tensors", broadcast_together},
  };
  // clang-format on
}

}  // namespace troupe::detail
