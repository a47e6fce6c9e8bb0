// How troupe's small types look in Python. Every file includes this, so that all agree.
#pragma once

#include <filesystem>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <troupe/troupe.hpp>

#include "arrays.hpp"

namespace troupe::python {

class Callable : public nb::object {
  NB_OBJECT_DEFAULT(Callable, object, "collections.abc.Callable[..., typing.Any]", PyCallable_Check)
};

/// An instance of `troupe.Error`.
nb::object to_exception(const Error& error);

// These give nothing for an object of another kind.
std::optional<Shape> load_shape(nb::handle object);
std::optional<Scalar> load_scalar(nb::handle object);
/// One tensor stands for a list of one, and None for an undefined tensor.
std::optional<Tensors> load_tensors(nb::handle object);
/// From a dict, in its order.
std::optional<std::vector<Parameter>> load_parameters(nb::handle object);

inline const Tensor* as_tensor(nb::handle object) {
  static const nb::handle type = nb::type<Tensor>();
  return object.type().is(type) && nb::inst_ready(object) ? nb::inst_ptr<Tensor>(object) : nullptr;
}

/// What nanobind needs of a caster, for one that has `load`, `dump` or both.
template <class T, class Caster>
struct Converted {
  using Value = T;
  template <class U>
  using Cast = nb::detail::movable_cast_t<U>;
  template <class U>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(nb::handle source, std::uint32_t /*flags*/,
                   nb::detail::cleanup_list* /*cleanup*/) noexcept {
    try {
      held = Caster::load(source);
    } catch (const std::exception&) {
      held.reset();
    }
    return held.has_value();
  }
  static nb::handle from_cpp(const T& value, nb::rv_policy /*policy*/,
                             nb::detail::cleanup_list* /*cleanup*/) noexcept {
    try {
      return Caster::dump(value).release();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return {};
  }
  // NOLINTBEGIN(bugprone-unchecked-optional-access): nanobind asks only after `from_python`.
  explicit operator T&() { return *held; }
  explicit operator T&&() { return std::move(*held); }
  // NOLINTEND(bugprone-unchecked-optional-access)

  std::optional<T> held;

 private:
  friend Caster;
  Converted() = default;
};

[[noreturn]] void reject_result(const Held& function, nb::handle result, const char* wanted);
/// From a tensor, or from `Losses`.
Losses to_losses(const Held& function, nb::handle result);

/// What a Python function has returned, as troupe needs it.
template <class T>
T result_as(const Held& function, nb::handle result) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (const Tensor* tensor = as_tensor(result)) return *tensor;
    reject_result(function, result, "a tensor");
  } else if constexpr (std::is_same_v<T, Tensors>) {
    if (std::optional<Tensors> tensors = load_tensors(result)) return std::move(*tensors);
    reject_result(function, result, "a tensor, or a list of them");
  } else if constexpr (std::is_same_v<T, Losses>) {
    return to_losses(function, result);
  } else if constexpr (std::is_same_v<T, LayerOutputs>) {
    if (nb::isinstance<Losses>(result)) return to_losses(function, result);
    return result_as<Tensors>(function, result);
  } else if constexpr (std::is_same_v<T, Updated>) {
    if (const Tensor* weights = as_tensor(result)) return {*weights};
    if (std::pair<Tensor, Tensors> both; nb::try_cast(result, both))
      return {both.first, both.second};
    reject_result(function, result, "the new weights, and a list of the new state");
  } else if constexpr (std::is_same_v<T, HostArrays>) {
    return to_host_arrays(result);
  }
}

/// A Python function as one that any thread but a worker's may call, copy and drop.
template <class Result, class... Arguments>
std::function<Result(Arguments...)> to_function(Held callable) {
  return [function = std::move(callable)](Arguments... arguments) -> Result {
    const Locked locked;
    try {
      return result_as<Result>(function,
                               call(function, nb::make_tuple<nb::rv_policy::copy>(arguments...)));
    } catch (const nb::python_error& error) {
      throw PythonException(error);
    }
  };
}

}  // namespace troupe::python

// NOLINTBEGIN(readability-identifier-naming): nanobind has chosen these names.
namespace nanobind::detail {

template <class T>
using troupe_caster = troupe::python::Converted<T, type_caster<T>>;

template <>
struct type_caster<troupe::Shape> : troupe_caster<troupe::Shape> {
  static constexpr auto Name = io_name("collections.abc.Sequence[int] | int", "tuple[int, ...]");
  static constexpr auto load = troupe::python::load_shape;
  static object dump(const troupe::Shape& shape) {
    return nanobind::tuple(cast(std::vector(shape.begin(), shape.end())));
  }
};

template <>
struct type_caster<std::filesystem::path> : troupe_caster<std::filesystem::path> {
  static constexpr auto Name = const_name("str | os.PathLike[str]");
  static std::filesystem::path load(handle source) {
    const bytes name(module_::import_("os").attr("fsencode")(source));
    return std::string(name.c_str(), name.size());
  }
};

template <>
struct type_caster<troupe::Scalar> : troupe_caster<troupe::Scalar> {
  static constexpr auto Name = const_name("float");
  static constexpr auto load = troupe::python::load_scalar;
};

template <>
struct type_caster<troupe::Value> : troupe_caster<troupe::Value> {
  static constexpr auto Name = const_name<troupe::Tensor>() + const_name(" | float");
  static std::optional<troupe::Value> load(handle source) {
    if (const troupe::Tensor* tensor = troupe::python::as_tensor(source)) return *tensor;
    return troupe::python::load_scalar(source);
  }
};

template <>
struct type_caster<troupe::Into> : troupe_caster<troupe::Into> {
  static constexpr auto Name = const_name<troupe::Tensor>();
  static std::optional<troupe::Into> load(handle source) {
    if (const troupe::Tensor* tensor = troupe::python::as_tensor(source)) return into(*tensor);
    return source.is_none() ? std::optional(troupe::Into()) : std::nullopt;
  }
};

template <>
struct type_caster<troupe::Tensors> : troupe_caster<troupe::Tensors> {
  static constexpr auto Name =
      io_name("collections.abc.Sequence[Tensor | None] | Tensor", "list[Tensor]");
  static constexpr auto load = troupe::python::load_tensors;
  static object dump(const troupe::Tensors& tensors) {
    list all;
    for (const troupe::Tensor& each : tensors) all.append(each.defined() ? cast(each) : none());
    return all;
  }
};

template <>
struct type_caster<std::vector<troupe::Parameter>> : troupe_caster<std::vector<troupe::Parameter>> {
  static constexpr auto Name =
      const_name("collections.abc.Mapping[str, Tensor | NDArray[typing.Any]]");
  static constexpr auto load = troupe::python::load_parameters;
};

template <>
struct type_caster<troupe::HostArray> : troupe_caster<troupe::HostArray> {
  static constexpr auto Name = const_name("NDArray[typing.Any]");
  static constexpr auto dump = troupe::python::to_numpy;
};

template <>
struct type_caster<troupe::Error> : troupe_caster<troupe::Error> {
  static constexpr auto Name = const_name("Error");
  static constexpr auto dump = troupe::python::to_exception;
};

// A function gets what troupe's own would return.
template <class T>
constexpr auto given_name() {
  if constexpr (std::is_same_v<std::decay_t<T>, troupe::Tensors>) {
    return const_name("list[Tensor]");
  } else {
    return make_caster<T>::Name;
  }
}
template <class T>
constexpr auto returned_name() {
  return make_caster<std::conditional_t<std::is_void_v<T>, object, T>>::Name;
}

template <class Result, class... Arguments>
struct type_caster<std::function<Result(Arguments...)>>
    : troupe_caster<std::function<Result(Arguments...)>> {
  using Function = std::function<Result(Arguments...)>;
  static constexpr auto Name = const_name("collections.abc.Callable[[") +
                               concat(given_name<Arguments>()...) + const_name("], ") +
                               returned_name<Result>() + const_name("]");
  static std::optional<Function> load(handle source) {
    if (source.is_none()) return Function();
    if (PyCallable_Check(source.ptr()) == 0) return std::nullopt;
    return troupe::python::to_function<Result, Arguments...>(troupe::python::hold(source));
  }
};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
