// The parts of the module, and what they share.
#pragma once

#include <algorithm>

#include "casters.hpp"

namespace troupe::python {

using namespace nb::literals;

// In the order in which they are called. A default argument's type must be bound before it.
void bind_errors(nb::module_& module);
void bind_values(nb::module_& module);
void bind_future(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_worker(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_group(nb::module_& module);
void bind_distributed(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_elementwise(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_networks(nb::module_& module);
void bind_images(nb::module_& module);
void bind_programs(nb::module_& module);
void bind_schedule(nb::module_& module);
void bind_pipeline(nb::module_& module);
void bind_update_rules(nb::module_& module);
void bind_loader(nb::module_& module);
void bind_optimizer(nb::module_& module);
void bind_data_parallel(nb::module_& module);
void bind_server(nb::module_& module);
void bind_generation(nb::module_& module);
void bind_files(nb::module_& module);
void bind_imported_model(nb::module_& module);

/// For `bind_generation`, between the classes that it needs and that need it.
void bind_language_model(nb::module_& module);

/// For `bind_ops`.
void bind_reductions(nb::module_& module);

// For the class `Tensor`.
void bind_indexing(nb::class_<Tensor>& tensor);
/// Lets `write` change the tensor, or if that is an index's copy, what it stands for. Returns the
/// result of an operator such as `+=`.
nb::object update_in_place(nb::pointer_and_handle<Tensor> x,
                           const std::function<void(const Tensor&)>& write);
void bind_dlpack(nb::module_& module, nb::class_<Tensor>& tensor);

/// While the result lives, closing the worker's runtime leaves its memory alone.
std::shared_ptr<void> keep_memory_of(const Worker& worker);

/// With the GIL. Lets each server that uses one of these workers answer its queue.
void drain_servers_on(const std::vector<Worker>& workers);

/// It takes no number in the place of a member, so `zeros(4, 8)` is an error.
inline auto enum_argument(const char* name) { return nb::arg(name).noconvert(); }

inline auto optional_argument(const char* name) { return nb::arg(name) = nb::none(); }

using MaybeTensor = std::optional<Tensor>;
inline Tensor or_undefined(const MaybeTensor& tensor) { return tensor.value_or(Tensor()); }

/// Where C++ takes a group, and converts a worker to one.
using GroupOrWorker = std::variant<Group, Worker>;
inline Group group_of(const GroupOrWorker& place) {
  return std::visit([](const auto& each) { return Group(each); }, place);
}

using WeightsOrDict = std::variant<Weights, NamedTensors>;
inline Weights weights_of(const WeightsOrDict& given) {
  return std::visit([](const auto& each) { return Weights(each); }, given);
}

using SplitOrAxis = std::variant<Split, int>;
using Splits = nb::typed<nb::dict, std::string, SplitOrAxis>;
inline Split split_of(const SplitOrAxis& given) {
  return std::visit([](const auto& each) { return Split(each); }, given);
}
inline std::optional<Split> split_of(const std::optional<SplitOrAxis>& given) {
  return given ? std::optional(split_of(*given)) : std::nullopt;
}

template <class T>
using OneOrSeveral = std::variant<T, std::vector<T>>;
template <class T>
std::vector<T> listed(const OneOrSeveral<T>& given) {
  return given.index() == 0 ? std::vector{std::get<0>(given)} : std::get<1>(given);
}

/// For an option that PyTorch takes as text. `names` are in the order of the enum.
template <class Enum>
Enum named(const char* op, const std::string& given, std::initializer_list<const char*> names) {
  const auto* found = std::find(names.begin(), names.end(), given);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string text = op + (": there is no \"" + given + "\"; use one of");
  for (const char* name : names) text += std::string(" \"") + name + '"';
  throw Error(ErrorCode::invalid_argument, text);
}

/// For a worker or a group.
template <class Place>
Tensor python_range(const Place& self, Scalar start, std::optional<Scalar> stop, Scalar step,
                    DType type) {
  return stop ? self.arange(start, *stop, step, type) : self.arange(0, start, step, type);
}

// These go through the object's properties.
nb::str show_fields(nb::handle object);
nb::iterator iterate_fields(nb::handle object);

/// A struct that troupe gives back.
template <class T>
nb::class_<T> record_class(nb::handle scope, const char* name, const char* about) {
  nb::class_<T> type(scope, name, about);
  type.def("__repr__", show_fields);
  return type;
}

/// For a field that is a tensor. A reference would keep the struct's other tensors alive.
inline constexpr auto copied = nb::rv_policy::copy;

/// One that can also be unpacked, as `loss, gradient = cross_entropy(...)`.
template <class T>
nb::class_<T> tuple_class(nb::handle scope, const char* name, const char* about) {
  return record_class<T>(scope, name, about)
      .def(
          "__getitem__",
          [](nb::handle self, nb::handle at) -> nb::object {
            return nb::tuple(iterate_fields(self)).attr("__getitem__")(at);
          },
          nb::sig("def __getitem__(self, at: int, /) -> typing.Any"))
      .def("__iter__", iterate_fields,
           nb::sig("def __iter__(self) -> collections.abc.Iterator[typing.Any]"));
}

}  // namespace troupe::python
