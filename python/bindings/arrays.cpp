// NumPy does all the converting of strides, byte orders and types. Its bf16 is that of ml_dtypes.
#include "arrays.hpp"

#include <algorithm>

#include <nanobind/ndarray.h>

#include "casters.hpp"

namespace troupe::python {
namespace {

// In the order of `DType`.
constexpr std::array numpy_names{"bool",  "uint8",   "int8",     "int16",   "int32",
                                 "int64", "float16", "bfloat16", "float32", "float64"};

nb::module_ numpy() { return nb::module_::import_("numpy"); }

nb::object numpy_type(DType type) {
  if (type == DType::bf16) nb::module_::import_("ml_dtypes");
  return numpy().attr("dtype")(numpy_names.at(static_cast<std::size_t>(type)));
}

DType type_of(nb::handle array) {
  const auto name = nb::cast<std::string>(array.attr("dtype").attr("type").attr("__name__"));
  // Two C types may have 64 bits.
  const auto* const found = std::ranges::find(numpy_names, name == "longlong" ? "int64" : name);
  if (found != numpy_names.end()) return static_cast<DType>(found - numpy_names.begin());
  if (name == "object_")
    throw Error(ErrorCode::invalid_argument,
                "an array must hold numbers, not None or other objects");
  throw Error(ErrorCode::invalid_argument,
              "troupe has no type like NumPy's " + name + "; convert the array with astype");
}

}  // namespace

HostArray to_host_array(nb::handle array, std::optional<DType> type) {
  using namespace nb::literals;
  const nb::object as_array = numpy().attr("asarray");
  const nb::object given = type ? as_array(array, numpy_type(*type)) : as_array(array);
  const DType own = type_of(given);
  const nb::object dense = as_array(given, numpy_type(own), "order"_a = "C");
  const Shape shape(nb::cast<std::vector<std::int64_t>>(dense.attr("shape")));
  Py_buffer buffer;
  if (PyObject_GetBuffer(dense.ptr(), &buffer, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::shared_ptr<void> data(hold(dense), buffer.buf);
  PyBuffer_Release(&buffer);
  return {data, shape, own};
}

nb::object as_list(nb::handle arrays) {
  if (is_list_or_tuple(arrays)) return nb::borrow(arrays);
  return nb::make_tuple(arrays);
}

HostArrays to_host_arrays(nb::handle arrays) {
  HostArrays copies;
  for (const nb::handle each : as_list(arrays)) {
    const HostArray shared = to_host_array(each);
    std::ranges::copy(shared.bytes(),
                      copies.emplace_back(shared.shape(), shared.dtype()).bytes().begin());
  }
  return copies;
}

NamedArrays to_named_arrays(const std::map<std::string, ArrayLike>& arrays) {
  NamedArrays named;
  for (const auto& [name, array] : arrays) named[name] = to_host_array(array);
  return named;
}

nb::object to_numpy(const HostArray& array) {
  const nb::object type = numpy_type(array.dtype());
  if (array.bytes().empty()) return numpy().attr("empty")(array.shape(), type);
  const nb::capsule owner(new HostArray(array),
                          [](void* copy) noexcept { delete static_cast<HostArray*>(copy); });
  const nb::ndarray<nb::numpy, std::uint8_t> bytes(array.bytes().data(), {array.bytes().size()},
                                                   owner);
  return numpy().attr("ndarray")(array.shape(), type, bytes);
}

bool is_numpy_array(nb::handle object) { return nb::isinstance(object, numpy().attr("ndarray")); }

bool is_numpy_scalar(nb::handle object) {
  return nb::isinstance(object, numpy().attr("generic")) &&
         !nb::isinstance(object, numpy().attr("longdouble"));
}

}  // namespace troupe::python
