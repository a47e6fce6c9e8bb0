// NumPy's arrays stand for `HostArray`s.
#pragma once

#include <troupe/server.hpp>

#include "interpreter.hpp"

namespace troupe::python {

inline bool is_anything(nb::handle /*object*/) { return true; }

/// Whatever `numpy.asarray` takes.
class ArrayLike : public nb::object {
  NB_OBJECT_DEFAULT(ArrayLike, object, "numpy.typing.ArrayLike", is_anything)
};

/// It shares the memory if that is laid out as it needs, and keeps it alive.
HostArray to_host_array(nb::handle array, std::optional<DType> type = std::nullopt);
/// Copies, of a list of arrays or of one NumPy array.
HostArrays to_host_arrays(nb::handle arrays);
NamedArrays to_named_arrays(const std::map<std::string, ArrayLike>& arrays);
/// It shares the memory, and keeps it alive.
nb::object to_numpy(const HostArray& array);
bool is_numpy_scalar(nb::handle object);

}  // namespace troupe::python
