// Indexing, as PyTorch has it. troupe has no negative strides, so a negative step reverses a copy.
#include <numeric>
#include <unordered_map>

#include "arrays.hpp"
#include "bindings.hpp"

namespace troupe::python {
namespace {

struct Indexed {
  Tensor view;
  /// Its axes that are meant backwards.
  std::vector<int> reversed{};
  /// Tensors that index its axes, and those axes.
  Tensors indices{};
  std::vector<int> axes{};
};

bool is_mask(nb::handle part) {
  const Tensor* tensor = as_tensor(part);
  return tensor != nullptr && tensor->dtype() == DType::boolean;
}

// Of a list or an array, and None for any other part of an index.
nb::object array_in(nb::handle part) {
  if (nb::isinstance<nb::int_>(part) || nb::isinstance<nb::slice>(part)) return nb::none();
  return is_numpy_array(part) || is_list_or_tuple(part) ? as_array(part) : nb::none();
}

int axes_taken_by(nb::handle part) {
  if (part.is_none() || part.is(Py_Ellipsis)) return 0;
  if (is_mask(part))
    throw nb::index_error(
        "a tensor is a mask only in x[mask] = value, since what it picks has a size that only the "
        "device knows; use masked_fill or where, or index by mask.numpy(), which waits");
  const nb::object array = array_in(part);
  if (array.is_none()) return 1;
  const auto [shape, type] = form_of(array);
  return type == DType::boolean ? shape.rank() : 1;
}

void require_within(std::int64_t at, std::int64_t size) {
  if (at < -size || at >= size)
    throw nb::index_error(
        nb::str("index {} is outside an axis of size {}").format(at, size).c_str());
}

// A mask stands for the positions at which it is true.
void add_array(Indexed& indexed, int& axis, const nb::object& array) {
  const auto [shape, type] = form_of(array);
  if ((is_floating(type) || is_float8(type)) && shape.count() > 0)
    throw nb::index_error("indices must be integers");
  for (int i = 0; type == DType::boolean && i < shape.rank(); ++i) {
    if (shape[i] != indexed.view.size(axis + i))
      throw nb::index_error(nb::str("a mask of {} does not fit the shape {}")
                                .format(shape, indexed.view.shape())
                                .c_str());
  }
  const nb::object all = type == DType::boolean ? array.attr("nonzero")() : nb::make_tuple(array);
  for (const nb::handle each : all) {
    const HostArray places = to_host_array(each, DType::i64);
    for (const std::int64_t at : places.values<std::int64_t>())
      require_within(at, indexed.view.size(axis));
    const Unlocked while_sending;
    indexed.indices.push_back(replicate(places, indexed.view.group()));
    indexed.axes.push_back(axis++);
  }
}

Indexed apply_index(const Tensor& x, nb::handle index) {
  const nb::tuple parts =
      nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  int taken = 0, ellipses = 0;
  for (const nb::handle part : parts) {
    taken += axes_taken_by(part);
    ellipses += part.is(Py_Ellipsis) ? 1 : 0;
  }
  if (ellipses > 1) throw nb::index_error("an index can have only one ellipsis");
  if (taken > x.rank())
    throw nb::index_error(
        nb::str("{} indices are too many for the shape {}").format(taken, x.shape()).c_str());

  Indexed result{x};
  Tensor& view = result.view;
  int axis = 0;
  for (const nb::handle part : parts) {
    if (part.is(Py_Ellipsis)) {
      axis += x.rank() - taken;
    } else if (part.is_none()) {
      view = unsqueeze(view, axis++);
    } else if (nb::isinstance<nb::slice>(part)) {
      const auto [start, stop, step, length] = nb::borrow<nb::slice>(part).compute(view.size(axis));
      const auto count = static_cast<std::int64_t>(length);
      const std::int64_t last = start + ((count - 1) * step);
      if (step < 0 && count > 1) result.reversed.push_back(axis);
      view = count == 0 ? slice(view, axis, 0, 0)
                        : slice(view, axis, std::min(start, last), std::max(start, last) + 1,
                                count == 1 ? 1 : std::abs(step));
      ++axis;
    } else if (PyIndex_Check(part.ptr()) != 0 && !nb::isinstance<nb::bool_>(part) &&
               !nb::hasattr(part, "__len__")) {
      const std::int64_t at = PyNumber_AsSsize_t(part.ptr(), nullptr), size = view.size(axis);
      require_within(at, size);
      view = select(view, axis, at < 0 ? at + size : at);
    } else if (const Tensor* tensor = as_tensor(part)) {
      result.indices.push_back(*tensor);
      result.axes.push_back(axis++);
    } else if (const nb::object array = array_in(part); !array.is_none()) {
      add_array(result, axis, array);
    } else {
      throw nb::index_error(
          "an index takes integers, slices, None, ..., tensors, lists and arrays");
    }
  }
  return result;
}

// Indexed axes that are not side by side go to the front. Returns the first one.
int bring_together(Indexed& part) {
  const std::vector<int>& axes = part.axes;
  if (axes.back() - axes.front() + 1 == std::ssize(axes)) return axes.front();
  std::vector<int> order(part.view.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int axis) { return std::pair(std::ranges::count(axes, axis) == 0, axis); });
  part.view = permute(part.view, order);
  return 0;
}

Tensor read_part(Indexed part) {
  const Unlocked while_sending;
  if (!part.reversed.empty()) part.view = flip(part.view, part.reversed);
  if (part.indices.empty()) return part.view;
  const int first = bring_together(part);
  return index_by(part.view, part.indices, first);
}

/// Where NumPy or PyTorch would give a view, troupe may have to copy. This has what each such copy
/// stands for, while Python holds it.
auto& copies_for_views() {
  static auto* const all = new std::unordered_map<PyObject*, Indexed>;
  return *all;
}

nb::object copy_for_view(const Indexed& part) {
  nb::object copy = nb::cast(read_part(part).as_read_only());
  nb::keep_alive_obj(copy, nb::capsule(copy.ptr(), [](void* key) noexcept {
                       static_cast<void>(copies_for_views().extract(static_cast<PyObject*>(key)));
                     }));
  copies_for_views()[copy.ptr()] = part;
  return copy;
}

nb::typed<nb::object, Tensor> get_item(const Tensor& x, nb::handle index) {
  Indexed part = apply_index(x, index);
  if (part.indices.empty() && part.reversed.empty()) return nb::cast(std::move(part.view));
  if (std::ranges::any_of(part.indices, [](const Tensor& each) { return each.rank() > 0; }))
    return nb::cast(read_part(std::move(part)));
  // The caller may go on to change its own.
  for (Tensor& each : part.indices) {
    const Unlocked while_sending;
    each = clone(each);
  }
  return copy_for_view(part);
}

void set_where(const Tensor& x, Tensor mask, const Value& value) {
  if (mask.rank() > x.rank() ||
      !std::equal(mask.shape().begin(), mask.shape().end(), x.shape().begin()))
    throw nb::index_error(
        nb::str("a mask of {} does not fit the shape {}").format(mask.shape(), x.shape()).c_str());
  if (value.tensor() != nullptr && value.tensor()->rank() > x.rank() - mask.rank())
    throw nb::index_error("a mask takes one value for all that it picks; use where");
  const Unlocked while_sending;
  while (mask.rank() < x.rank()) mask = unsqueeze(mask, -1);
  masked_fill(x, mask, value, into(x));
}

void write_part(Indexed part, const Value& value) {
  if (!part.indices.empty() && !part.reversed.empty())
    throw nb::index_error("to write by indices, use slices with positive steps");
  const Unlocked while_sending;
  if (!part.indices.empty()) {
    const int first = bring_together(part);
    index_put_(part.view, part.indices, value, first);
  } else if (value.tensor() == nullptr) {
    fill_(part.view, value.scalar());
  } else {
    copy_(part.view, part.reversed.empty()
                         ? *value.tensor()
                         : flip(broadcast_to(*value.tensor(), part.view.shape()), part.reversed));
  }
}

void set_item(const Tensor& x, nb::handle index, const Value& value) {
  is_mask(index) ? set_where(x, *as_tensor(index), value)
                 : write_part(apply_index(x, index), value);
}

std::int64_t length_of(const Tensor& x) {
  if (x.rank() == 0) throw nb::type_error("a tensor with no axes has no length");
  return x.size(0);
}

}  // namespace

nb::object update_in_place(nb::pointer_and_handle<Tensor> x,
                           const std::function<void(const Tensor&)>& write) {
  const auto found = copies_for_views().find(x.h.ptr());
  if (found == copies_for_views().end()) {
    write(*x.p);
    return nb::borrow(x.h);
  }
  const Indexed part = found->second;
  const Tensor values = read_part(part);
  write(values);
  write_part(part, values);
  return copy_for_view(part);
}

void bind_indexing(nb::class_<Tensor>& tensor) {
  tensor
      .def("__getitem__", get_item, "index"_a.none(),
           "A view, as in NumPy. With a negative step, a tensor or a list, it is a copy.")
      .def("__setitem__", set_item, "index"_a.none(), "value"_a)
      .def("__len__", length_of)
      .def("__iter__", [](const Tensor& x) {
        Tensors rows;
        for (std::int64_t row = 0; row < length_of(x); ++row) rows.push_back(select(x, 0, row));
        return nb::typed<nb::iterator, Tensor>(nb::iter(nb::cast(rows)));
      });
  // As a sequence, it would pass for a list of its rows, or for a shape.
  reinterpret_cast<PyTypeObject*>(tensor.ptr())->tp_as_sequence->sq_item = nullptr;
}

}  // namespace troupe::python
