// Reading numbers, shapes and lists of tensors from Python objects.
#include "casters.hpp"

namespace troupe::python {

std::optional<Shape> load_shape(nb::handle object) {
  std::vector<std::int64_t> sizes(1);
  if (!nb::try_cast(object, sizes[0], /*convert=*/PyIndex_Check(object.ptr()) != 0) &&
      !nb::try_cast(object, sizes))
    return std::nullopt;
  return Shape(sizes);
}

std::optional<Scalar> load_scalar(nb::handle object) {
  if (PyFloat_Check(object.ptr()) != 0) return PyFloat_AS_DOUBLE(object.ptr());
  if (PyLong_Check(object.ptr()) == 0)
    return is_numpy_scalar(object) ? load_scalar(object.attr("item")()) : std::nullopt;
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0 ? Scalar(integer) : Scalar(nb::cast<double>(object));
}

std::optional<Tensors> load_tensors(nb::handle object) {
  if (const Tensor* tensor = as_tensor(object)) return Tensors{*tensor};
  if (!is_list_or_tuple(object)) return std::nullopt;
  Tensors tensors;
  for (const nb::handle each : object) {
    const Tensor* tensor = as_tensor(each);
    if (tensor == nullptr && !each.is_none()) return std::nullopt;
    tensors.push_back(tensor != nullptr ? *tensor : Tensor());
  }
  return tensors;
}

std::optional<std::vector<Parameter>> load_parameters(nb::handle object) {
  if (!nb::isinstance<nb::dict>(object)) return std::nullopt;
  std::vector<Parameter> parameters;
  for (const auto [name, initial] : nb::borrow<nb::dict>(object))
    parameters.push_back({nb::cast<std::string>(name),
                          is_numpy_array(initial) ? InitialValues(to_host_array(initial))
                                                  : InitialValues(nb::cast<Tensor>(initial))});
  return parameters;
}

Losses to_losses(const Held& function, nb::handle result) {
  if (const Tensor* values = as_tensor(result)) return *values;
  if (nb::isinstance<Losses>(result)) return nb::cast<Losses>(result);
  if (nb::isinstance<CrossEntropy>(result)) reject_result(function, result, "that one's `.loss`");
  if (!is_list_or_tuple(result)) reject_result(function, result, "a tensor, or Losses");
  throw Error(
      ErrorCode::invalid_argument,
      "DataParallel: the model has returned a sequence; return one tensor of losses, with any "
      "further ones added to them, or to give a count, return Losses(losses, count=...)");
}

void reject_result(const Held& function, nb::handle result, const char* wanted) {
  const nb::handle given = function.get();
  const nb::object callable =
      PyWeakref_CheckRef(given.ptr()) ? nb::object(given().attr("func")) : nb::borrow(given);
  throw nb::type_error(
      nb::str("{} has returned {}; it must return {}")
          .format(nb::getattr(callable, "__qualname__", callable), nb::inst_name(result), wanted)
          .c_str());
}

}  // namespace troupe::python
