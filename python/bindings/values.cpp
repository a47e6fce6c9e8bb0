// Enumerations, distributions, and the structs that describe devices.
#include "bindings.hpp"

namespace troupe::python {
namespace {

std::vector<std::pair<nb::object, nb::object>> fields_of(nb::handle object) {
  std::vector<std::pair<nb::object, nb::object>> fields;
  for (const nb::handle name : object.type().attr("__dict__")) {
    if (nb::isinstance(object.type().attr(name), nb::builtins()["property"]))
      fields.emplace_back(nb::borrow(name), object.attr(name));
  }
  return fields;
}

template <class T>
void bind_distribution(nb::module_& module, const char* name, const char* about, const char* first,
                       double T::* field) {
  record_class<T>(module, name, about)
      .def(nb::init<double>(), nb::arg(first) = T{}.*field)
      .def_rw(first, field);
}

template <class T>
void bind_distribution(nb::module_& module, const char* name, const char* about, const char* first,
                       double T::* field, const char* second, double T::* other) {
  record_class<T>(module, name, about)
      .def(nb::init<double, double>(), nb::arg(first) = T{}.*field, nb::arg(second) = T{}.*other)
      .def_rw(first, field)
      .def_rw(second, other);
}

void bind_random(nb::module_& module) {
  bind_distribution(module, "Uniform", "In [low, high).", "low", &Uniform::low, "high",
                    &Uniform::high);
  bind_distribution(module, "Normal", "The bell curve.", "mean", &Normal::mean, "stddev",
                    &Normal::stddev);
  bind_distribution(module, "LogNormal", "The exponential of a Normal.", "mean", &LogNormal::mean,
                    "stddev", &LogNormal::stddev);
  bind_distribution(module, "Cauchy", "It has heavy tails, and no mean.", "median", &Cauchy::median,
                    "scale", &Cauchy::scale);
  bind_distribution(module, "Bernoulli", "1 with probability p, else 0.", "p", &Bernoulli::p);
  bind_distribution(module, "Exponential", "Its mean is 1 / rate.", "rate", &Exponential::rate);
  bind_distribution(module, "Geometric", "The trials up to the first success: 1, 2, ...", "p",
                    &Geometric::p);
  record_class<Generator>(module, "Generator",
                          "A position in a random sequence. A draw advances it.")
      .def(nb::init<std::uint64_t, std::uint64_t, std::uint64_t>(), "seed"_a = 0,
           "subsequence"_a = 0, "offset"_a = 0)
      .def(
          "__eq__", [](const Generator& a, const Generator& b) { return a == b; },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__copy__", [](const Generator& self) { return self; })
      .def_rw("seed", &Generator::seed)
      .def_rw("subsequence", &Generator::subsequence)
      .def_rw("offset", &Generator::offset);
}

void bind_reports(nb::module_& module) {
  using Device = DeviceProperties;
  record_class<Device>(module, "DeviceProperties", "What a GPU is and can do.")
      .def_ro("name", &Device::name)
      .def_ro("compute_major", &Device::compute_major)
      .def_ro("compute_minor", &Device::compute_minor)
      .def_ro("sm_count", &Device::sm_count)
      .def_ro("clock_khz", &Device::clock_khz)
      .def_ro("warp_size", &Device::warp_size)
      .def_ro("max_threads_per_block", &Device::max_threads_per_block)
      .def_ro("registers_per_block", &Device::registers_per_block)
      .def_ro("shared_memory_per_block", &Device::shared_memory_per_block)
      .def_ro("global_memory", &Device::global_memory)
      .def_ro("constant_memory", &Device::constant_memory)
      .def_ro("max_pitch", &Device::max_pitch)
      .def_ro("max_texture_1d", &Device::max_texture_1d)
      .def_ro("max_texture_1d_linear", &Device::max_texture_1d_linear)
      .def_ro("texture_alignment", &Device::texture_alignment)
      .def_ro("pci_domain", &Device::pci_domain)
      .def_ro("pci_bus", &Device::pci_bus)
      .def_ro("pci_device", &Device::pci_device)
      .def_ro("compute_mode", &Device::compute_mode)
      .def_ro("integrated", &Device::integrated)
      .def_ro("can_map_host_memory", &Device::can_map_host_memory)
      .def_ro("copies_overlap_compute", &Device::copies_overlap_compute)
      .def_ro("kernels_time_out", &Device::kernels_time_out);
  record_class<MemoryInfo>(module, "MemoryInfo",
                           "In bytes. `free` and `total` are of the whole device.")
      .def_ro("free", &MemoryInfo::free)
      .def_ro("total", &MemoryInfo::total)
      .def_ro("in_use", &MemoryInfo::in_use)
      .def_ro("cached", &MemoryInfo::cached)
      .def_ro("pinned", &MemoryInfo::pinned)
      .def_ro("peak", &MemoryInfo::peak)
      .def_ro("peak_scratch", &MemoryInfo::peak_scratch);
  record_class<OpTime>(module, "OpTime", "Device time spent in the ops of one name.")
      .def_ro("name", &OpTime::name)
      .def_ro("calls", &OpTime::calls)
      .def_ro("seconds", &OpTime::seconds);
  record_class<ClearedError>(module, "ClearedError",
                             "The first failure, and whether the data is as it was before it.")
      .def_ro("error", &ClearedError::error)
      .def_ro("intact", &ClearedError::intact);
}

}  // namespace

nb::str show_fields(nb::handle object) {
  nb::list parts;
  for (const auto& [name, value] : fields_of(object))
    parts.append(nb::str("{}={!r}").format(name, value));
  return nb::str("{}({})").format(object.type().attr("__name__"),
                                  nb::str(", ").attr("join")(parts));
}

nb::iterator iterate_fields(nb::handle object) {
  nb::list values;
  for (const auto& [name, value] : fields_of(object)) values.append(value);
  return nb::iter(values);
}

void bind_values(nb::module_& module) {
  nb::enum_<DType>(module, "DType",
                   "The type of a tensor's elements. They are also `troupe.f32` and so on.")
      .value("boolean", DType::boolean)
      .value("u8", DType::u8)
      .value("i8", DType::i8)
      .value("i16", DType::i16)
      .value("i32", DType::i32)
      .value("i64", DType::i64)
      .value("f16", DType::f16)
      .value("bf16", DType::bf16)
      .value("f32", DType::f32)
      .value("f64", DType::f64)
      .value("e4m3", DType::e4m3)
      .value("e5m2", DType::e5m2)
      .export_values();
  nb::enum_<Backend>(module, "Backend",
                     "`automatic` is CUDA if there is a GPU, and the host if not.")
      .value("automatic", Backend::automatic)
      .value("cuda", Backend::cuda)
      .value("host", Backend::host);
  bind_random(module);
  bind_reports(module);
}

}  // namespace troupe::python
