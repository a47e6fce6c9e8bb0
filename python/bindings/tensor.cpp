// The class `Tensor`, with Python's operators.
#include <numeric>

#include "future.hpp"

namespace troupe::python {
namespace {

nb::object download_now(const Tensor& x) {
  return to_numpy(send_and_await([&] { return x.download(); }));
}

nb::object item_of(const Tensor& x) {
  if (x.count() == 1)
    return to_numpy(send_and_await([&] { return stop_gradient(x).download(); })).attr("item")();
  throw Error(ErrorCode::invalid_argument,
              "item: it needs a tensor of one element, not " + to_string(x.shape()));
}

std::string show(const Tensor& x) {
  try {
    const Future<Tensors> ready = [&] {
      const Unlocked while_sending;
      return when_ready({x});
    }();
    poll([&](Seconds moment) { return ready.wait_for(moment); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the text says why it has no values.
  }
  const Unlocked while_waiting;
  return to_string(x);
}

using Binary = Tensor (*)(const Value&, const Value&, const Into&);

// Left to Python, `x == array` would just be False.
nb::object refuse_array(const Tensor& /*x*/, nb::handle other) {
  if (is_numpy_array(other) || is_list_or_tuple(other))
    throw nb::type_error("an operator cannot mix a tensor and an array; upload the array first");
  return nb::borrow(Py_NotImplemented);
}

// Python calls a reflected method on the operand to the right.
void bind_operator(nb::class_<Tensor>& tensor, const std::string& name, Binary op,
                   bool reflected = false) {
  const std::string method = (reflected ? "__r" : "__") + name + "__";
  const auto apply = [op, reflected](const Tensor& self, const Value& other) {
    return reflected ? op(other, self, {}) : op(self, other, {});
  };
  tensor.def(method.c_str(), apply, nb::is_operator(), unlocked)
      .def(method.c_str(), refuse_array, nb::is_operator());
}

void bind_arithmetic(nb::class_<Tensor>& tensor, const std::string& name, Binary op) {
  bind_operator(tensor, name, op);
  bind_operator(tensor, name, op, /*reflected=*/true);
  tensor.def(
      ("__i" + name + "__").c_str(),
      [op](nb::pointer_and_handle<Tensor> a, const Value& b) {
        return nb::borrow<nb::typed<nb::object, Tensor>>(update_in_place(a, [&](const Tensor& x) {
          const Unlocked while_sending;
          op(x, b, into(x));
        }));
      },
      nb::is_operator());
}

void bind_operators(nb::class_<Tensor>& tensor) {
  for (const auto& [name, op] : std::map<std::string, Binary>{{"add", add},
                                                              {"sub", sub},
                                                              {"mul", mul},
                                                              {"truediv", div},
                                                              {"floordiv", floor_divide},
                                                              {"mod", remainder},
                                                              {"pow", pow}})
    bind_arithmetic(tensor, name, op);
  for (const auto& [name, op] : std::map<std::string, Binary>{{"eq", equal},
                                                              {"ne", not_equal},
                                                              {"lt", less},
                                                              {"le", less_equal},
                                                              {"gt", greater},
                                                              {"ge", greater_equal}})
    bind_operator(tensor, name, op);
  tensor
      .def(
          "__matmul__", [](const Tensor& a, const Tensor& b) { return matmul(a, b); },
          nb::is_operator(), unlocked)
      .def(
          "__and__", [](const Tensor& a, const Tensor& b) { return logical_and(a, b); },
          nb::is_operator(), unlocked)
      .def(
          "__or__", [](const Tensor& a, const Tensor& b) { return logical_or(a, b); },
          nb::is_operator(), unlocked)
      .def(
          "__invert__", [](const Tensor& x) { return logical_not(x); }, unlocked)
      .def(
          "__neg__", [](const Tensor& x) { return neg(x); }, unlocked)
      .def(
          "__abs__", [](const Tensor& x) { return abs(x); }, unlocked)
      .def("__bool__", [](const Tensor& x) { return nb::bool_(item_of(x)); })
      .def("__int__", [](const Tensor& x) { return nb::int_(item_of(x)); })
      .def("__float__", [](const Tensor& x) { return nb::float_(item_of(x)); });
  // So that `numpy.float32(2) * x` is left to troupe.
  tensor.attr("__array_ufunc__") = nb::none();
}

}  // namespace

void bind_tensor(nb::module_& module) {
  using Array = nb::typed<nb::object, HostArray>;
  nb::class_<Tensor> tensor(
      module, "Tensor",
      "An array on one worker, or on a group. Ops on it return at once, and views share its data.");
  tensor.def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("rank", &Tensor::rank, "The number of axes.")
      .def_prop_ro("count", &Tensor::count, "The number of elements.")
      .def_prop_ro("offset", &Tensor::offset, "Of the first element in its storage, in elements.")
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("worker", &Tensor::worker)
      .def_prop_ro("is_contiguous", &Tensor::is_contiguous, "Row-major with no gaps.")
      .def_prop_ro("is_pinned", &Tensor::is_pinned,
                   "In pinned host memory, rather than on the device.")
      .def("as_read_only", &Tensor::as_read_only, "A view that ops refuse to write.")
      .def_prop_ro("is_read_only", &Tensor::is_read_only,
                   "Ops refuse to write it, as they do a trainer's weights.")
      .def_prop_ro(
          "T",
          [](const Tensor& x) {
            std::vector<int> axes(x.rank());
            std::iota(axes.rbegin(), axes.rend(), 0);
            return permute(x, axes);
          },
          "A view with the axes reversed.")
      .def("size", &Tensor::size, "axis"_a,
           "A negative axis counts from the end, here and in every op.")
      .def("size", &Tensor::shape, "The shape.")
      .def("stride", &Tensor::stride, "axis"_a, "In elements.")
      .def("to", &Tensor::to, "worker"_a, unlocked,
           "A new copy on that worker, even if it is this tensor's own.")
      .def(
          "to",
          [](const Tensor& x, DType type) { return x.dtype() == type ? x : troupe::cast(x, type); },
          enum_argument("dtype"), unlocked, "It is not copied if it has that type.")
      .def(
          "download", [](const Tensor& x) { return x.download(); }, unlocked,
          "Starts a copy into a new NumPy array.")
      .def(
          "numpy", [](const Tensor& x) { return Array(download_now(x)); },
          "Waits for the values, and returns a copy.")
      .def("item", item_of, nb::sig("def item(self) -> typing.Any"),
           "Waits for its one element, and returns that as a number.")
      .def("clear_error", &Tensor::clear_error, unlocked,
           "Removes the marks of failures, so that ops use it again.")
      .def(
          "__array__",
          [](const Tensor& x, nb::handle type, std::optional<bool> copy) {
            if (copy == false)
              throw nb::value_error("this takes a copy; numpy.from_dlpack does not");
            return Array(nb::module_::import_("numpy").attr("asarray")(download_now(x), type));
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__repr__", show);
  bind_operators(tensor);
  bind_indexing(tensor);
  bind_dlpack(module, tensor);
  module.def("when_ready", when_ready, "tensors"_a, unlocked,
             "Gives the tensors back once the work so far that writes them has finished.");
}

}  // namespace troupe::python
