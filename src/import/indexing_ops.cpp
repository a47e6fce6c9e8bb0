// ATen's ops that take tensors of indices.
#include <algorithm>
#include <numeric>

#include "import/op_table.hpp"

namespace troupe::detail {
namespace {

/// x[:, i, j]. If slices lie between the indices, their axes come first, as in NumPy.
struct IndexedAxes {
  IndexedAxes(const Tensor& x, const Tensors& given) : view(x) {
    std::vector<int> order(x.rank());
    std::iota(order.begin(), order.end(), 0);
    const auto is_indexed = [&](int axis) {
      return std::cmp_less(axis, given.size()) && given[axis].defined();
    };
    std::ranges::copy_if(given, std::back_inserter(indices), &Tensor::defined);
    std::ranges::sort(order, {}, [&](int axis) { return std::pair(!is_indexed(axis), axis); });
    const auto count = std::ranges::count_if(order, is_indexed);
    if (count == 0 || count != std::ssize(indices))
      refuse_exported("the indices do not fit the axes");
    if (order[count - 1] - order[0] + 1 == count) {
      first = order[0];
    } else {
      view = permute(x, order);
    }
  }

  Tensor view;
  Tensors indices;
  int first = 0;
};

OpResults indexed(const OpCall& c) {
  const IndexedAxes x(c.tensor(), c.tensors("indices"));
  return index_by(x.view, x.indices, x.first);
}

OpResults with_values_put(const OpCall& c) {
  const Tensor whole = clone(c.typed()), values = c.typed("values");
  const IndexedAxes x(whole, c.tensors("indices"));
  if (x.indices[0].dtype() == DType::boolean) {
    Tensor mask = x.indices[0];
    while (mask.rank() + x.first < whole.rank()) mask = unsqueeze(mask, -1);
    const Tensor value = reshape(values, {});
    return where(mask, c.flag("accumulate") ? whole + value : value, whole);
  }
  if (!c.flag("accumulate")) {
    index_put_(x.view, x.indices, values, x.first);
    return whole;
  }
  // Each element's own number says where its terms go.
  const IndexedAxes numbers(reshape(c.group.arange(whole.count()), whole.shape()),
                            c.tensors("indices"));
  const Tensor places = index_by(numbers.view, numbers.indices, numbers.first);
  scatter_add_rows_(reshape(whole, {-1}), places, broadcast_to(values, places.shape()));
  return whole;
}

// What a mask selects has a size that depends on its values. It can only be overwritten.
const char* unless_sizes_are_known(const ExportedStep& step,
                                   const std::vector<ExportedValue>& values) {
  int indices = 0, masks = 0;
  if (const Argument* all = step.find("indices")) {
    all->for_each_value([&](ValueId each) {
      ++indices;
      masks += values[each].type == DType::boolean || values[each].type == DType::u8 ? 1 : 0;
    });
  }
  const std::optional<ValueId> put = step.value("values");
  const bool fills =
      put && indices == 1 &&
      std::ranges::all_of(values[*put].sizes, [](const auto& size) { return size.is(1); });
  return masks == 0 || fills ? nullptr : "a bool mask";
}

OpResults looked_up(const OpCall& c) {
  const Tensor &ids = c.tensor("indices"), rows = gather_rows(c.tensor("weight"), ids);
  const std::int64_t padding = c.integer("padding_idx", -1);
  if (padding < 0) return rows;
  return where(unsqueeze(ids == padding, -1), stop_gradient(rows), rows);
}

Tensor part_for(const Tensor& x, const Tensor& indices) {
  Tensor part = x;
  for (int axis = 0; axis < indices.rank(); ++axis) part = slice(part, axis, 0, indices.size(axis));
  return part;
}

OpResults scattered(const OpCall& c) {
  const Tensor &indices = c.tensor("index"), whole = clone(c.typed());
  Tensors places;
  for (int axis = 0; axis < indices.rank(); ++axis) {
    Tensor line = axis == c.axis() ? indices : c.group.arange(indices.size(axis));
    while (axis != c.axis() && line.rank() < indices.rank() - axis) line = unsqueeze(line, -1);
    places.push_back(line);
  }
  return index_put_(whole, places,
                    c.has("src") ? Value(part_for(c.typed("src"), indices)) : c.operand("value"));
}

OpResults with_slices_changed(const OpCall& c) {
  const Tensor whole = clone(c.typed()), indices = reshape_or_copy(c.tensor("index"), {-1});
  if (c.step.op != "index_add")
    return index_put_(whole, {indices}, c.operand(c.has("source") ? "source" : "value"), c.axis());
  scatter_add_rows_(transpose(whole, 0, c.axis()), indices,
                    transpose(c.typed("source") * c.scalar("alpha", 1), 0, c.axis()));
  return whole;
}

OpResults taken_along(const OpCall& c) {
  if (!c.has("dim"))
    return index_select(reshape_or_copy(c.tensor(), {-1}), 0,
                        reshape_or_copy(c.tensor("indices"), {-1}));
  const Tensor &x = c.tensor(), &indices = c.tensor("indices");
  Shape of_x = x.shape(), of_indices = indices.shape();
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != c.axis())
      of_x[axis] = of_indices[axis] = x.size(axis) == 1 ? indices.size(axis) : x.size(axis);
  }
  return gather(broadcast_to(x, of_x), c.axis(), broadcast_to(indices, of_indices));
}

}  // namespace

std::vector<AtenOp> indexing_ops() {
  constexpr auto never = AtenOp::Views::never;
  // clang-format off
  return {
    {"embedding", "weight indices padding_idx sparse scale_grad_by_freq", looked_up, never,
     [](const ExportedStep& step, const auto&) { return step.number("scale_grad_by_freq").value_or(0) != 0 ? "scale_grad_by_freq" : nullptr; }},
    {"index _unsafe_index", "self indices", indexed, never, unless_sizes_are_known},
    {"index_put", "self indices values accumulate", with_values_put, never, unless_sizes_are_known},
    {"index_select", "self dim index", TROUPE_GIVES(index_select(c.tensor(), c.axis(), reshape_or_copy(c.tensor("index"), {-1})))},
    {"index_copy index_fill index_add", "self dim index source value alpha", with_slices_changed},
    {"gather", "self dim index sparse_grad", TROUPE_GIVES(gather(c.tensor(), c.axis(), c.tensor("index")))},
    {"take_along_dim", "self indices dim", taken_along},
    {"scatter", "self dim index src value", scattered},
    {"scatter_add", "self dim index src", TROUPE_GIVES(scatter_add(c.typed(), c.axis(), c.tensor("index"), c.typed("src")))},
    {"one_hot", "self num_classes", TROUPE_GIVES(one_hot(c.tensor(), c.integer("num_classes"))), never,
     [](const ExportedStep& step, const auto&) { return step.find("num_classes") == nullptr || step.number("num_classes").value_or(0) < 0 ? "no num_classes" : nullptr; }},
  };
  // clang-format on
}

}  // namespace troupe::detail
