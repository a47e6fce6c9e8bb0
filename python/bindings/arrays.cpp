// NumPy does all the converting of strides, byte orders and types. Its narrow floats are
// ml_dtypes'.
#include "arrays.hpp"

#include <algorithm>

#include <nanobind/ndarray.h>

#include "casters.hpp"

namespace troupe::python {
namespace {

// In the order of `DType`.
constexpr std::array numpy_names{"bool",    "uint8",   "int8",          "int16",
                                 "int32",   "int64",   "float16",       "bfloat16",
                                 "float32", "float64", "float8_e4m3fn", "float8_e5m2"};

nb::module_ numpy() { return nb::module_::import_("numpy"); }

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

// NumPy lets integers wrap round, and floats overflow to infinity.
nb::object converted(const nb::object& given, DType type) {
  const nb::object wanted = numpy_type(type), own = given.attr("dtype");
  if (std::string_view("biuf").find(nb::cast<std::string>(own.attr("kind"))) == std::string::npos)
    type_of(given);
  const bool may_not_fit = type != DType::boolean &&
                           nb::cast<std::int64_t>(given.attr("size")) != 0 &&
                           !nb::cast<bool>(numpy().attr("can_cast")(own, wanted));
  if (may_not_fit) {
    const bool is_float = is_floating(type) || is_float8(type);
    const nb::object counted =
        is_float ? numpy().attr("where")(numpy().attr("isfinite")(given), given, 0) : given;
    const nb::object limits =
        nb::module_::import_("ml_dtypes").attr(is_float ? "finfo" : "iinfo")(wanted);
    for (const char* end : {"min", "max"}) {
      const nb::object value = counted.attr(end)().attr("item")();
      // A float is cut off towards zero, or rounded to the largest.
      const bool fits = is_float
                            ? std::abs(nb::cast<double>(value)) <
                                  nb::cast<double>(nb::float_(limits.attr("max"))) *
                                      (1 + (nb::cast<double>(nb::float_(limits.attr("eps"))) / 4))
                            : limits.attr("min") - nb::int_(1) < value &&
                                  value < limits.attr("max") + nb::int_(1);
      if (!fits)
        throw Error(ErrorCode::invalid_argument,
                    nb::str("upload: {} does not fit in {}; use a wider type")
                        .format(value, to_string(type))
                        .c_str());
    }
  }
  return numpy().attr("asarray")(given, wanted);
}

}  // namespace

nb::object numpy_type(DType type) {
  if (type == DType::bf16 || is_float8(type)) nb::module_::import_("ml_dtypes");
  return numpy().attr("dtype")(numpy_names.at(static_cast<std::size_t>(type)));
}

nb::object as_array(nb::handle values) { return numpy().attr("asarray")(values); }

std::pair<Shape, DType> form_of(nb::handle array) {
  return {Shape(nb::cast<std::vector<std::int64_t>>(array.attr("shape"))), type_of(array)};
}

HostArray to_host_array(nb::handle array, std::optional<DType> type) {
  const nb::object given = type ? converted(as_array(array), *type) : as_array(array);
  return to_host_array(given, form_of(given));
}

HostArray to_host_array(nb::handle array, const std::pair<Shape, DType>& form) {
  using namespace nb::literals;
  const auto& [shape, own] = form;
  const nb::object dense = numpy().attr("asarray")(array, numpy_type(own), "order"_a = "C");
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
  for (const nb::handle each : as_list(arrays)) copies.push_back(to_host_array(each).unshared());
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
