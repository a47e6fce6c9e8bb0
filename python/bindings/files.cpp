// safetensors and NumPy files, token files, and checkpoints.
#include "bindings.hpp"

namespace troupe::python {
namespace {

using Path = std::filesystem::path;

template <class Trainer>
void bind_checkpoints(nb::module_& module) {
  module.def(
      "save_checkpoint",
      [](const Path& path, const Trainer& trainer, const Loader* loader,
         const std::optional<Metadata>& metadata, bool frozen_weights) {
        save_checkpoint(path, trainer, loader, metadata.value_or(Metadata{}), {frozen_weights});
      },
      "path"_a, "trainer"_a, "loader"_a = nb::none(), "metadata"_a = nb::none(), nb::kw_only(),
      "frozen_weights"_a = true, unlocked,
      "Its state, and the loader's position. Every process calls it.");
  module.def(
      "load_checkpoint",
      [](const Path& path, Trainer& trainer, Loader* loader) {
        return load_checkpoint(path, trainer, loader);
      },
      "path"_a, "trainer"_a, "loader"_a = nb::none(), unlocked,
      "Returns the metadata. If the file does not fit, it raises and changes nothing.");
}

// Tensors pass through the host in pieces, unless there are arrays among them.
void save_named(const Path& path, const std::map<std::string, ArrayLike>& values,
                const std::optional<Metadata>& metadata) {
  const auto save = [&](const auto& named) {
    const Unlocked while_writing;
    save_safetensors(path, named, metadata.value_or(Metadata{}));
  };
  NamedTensors tensors;
  for (const auto& [name, value] : values) {
    if (const Tensor* tensor = as_tensor(value)) tensors[name] = *tensor;
  }
  tensors.size() == values.size() ? save(tensors) : save(to_named_arrays(values));
}

void open_tokens(TokenFile* self, const Path& path, nb::handle dtype) {
  std::optional<TokenType> type;
  if (!dtype.is_none()) {
    // In the order of `TokenType`.
    constexpr std::array<std::string_view, 8> codes{"|u1", "<u2", "<u4", "<u8",
                                                    "|i1", "<i2", "<i4", "<i8"};
    const nb::object given = nb::isinstance<DType>(dtype)
                                 ? numpy_type(nb::cast<DType>(dtype))
                                 : nb::module_::import_("numpy").attr("dtype")(dtype);
    const auto* const code = std::ranges::find(codes, nb::cast<std::string>(given.attr("str")));
    if (code == codes.end())
      throw Error(ErrorCode::invalid_argument,
                  nb::str("TokenFile: the type is {}; ids are integers, with the low byte first")
                      .format(given)
                      .c_str());
    type = static_cast<TokenType>(code - codes.begin());
  }
  const Unlocked while_reading;
  new (self) TokenFile(path, type);
}

void save_one(const Path& path, const ArrayLike& value) {
  const auto save = [&](const auto& values) {
    const Unlocked while_writing;
    save_npy(path, values);
  };
  as_tensor(value) != nullptr ? save(*as_tensor(value)) : save(to_host_array(value));
}

}  // namespace

void bind_files(nb::module_& module) {
  using File = SafetensorsFile;
  nb::class_<File>(module, "SafetensorsFile",
                   "An open file, or an index of several. Only the header is read at first.")
      .def(
          "__init__", [](File* self, const Path& path) { new (self) File(path); }, "path"_a,
          unlocked)
      .def_prop_ro("metadata", &File::metadata)
      .def("names", &File::names, "Sorted.")
      .def("shape", &File::shape, "name"_a, "Of what `read` gives.")
      .def("dtype", &File::dtype, "name"_a, "Of what `read` gives.")
      .def("read", nb::overload_cast<const std::string&>(&File::read, nb::const_), "name"_a,
           unlocked, "Into an array.")
      .def("read", nb::overload_cast<const std::string&, const Worker&>(&File::read, nb::const_),
           "name"_a, "worker"_a, unlocked, "Into a tensor.")
      .def(
          "read",
          [](const File& self, const std::string& name, const Group& group,
             const std::optional<SplitOrAxis>& split) {
            return self.read(name, group, split_of(split));
          },
          "name"_a, "group"_a, "split"_a = nb::none(), unlocked,
          "Into a tensor on a group, replicated or split. The host never holds the whole.")
      .def("read_all", &File::read_all, unlocked, "Into arrays, by name.");
  nb::class_<TokenFile>(module, "TokenFile",
                        "Token ids in an .npy file, a file of llm.c's or a raw one, of any size.")
      .def("__init__", open_tokens, "path"_a, "dtype"_a = nb::none(),
           nb::sig("def __init__(self, path: str | os.PathLike[str], dtype: numpy.typing.DTypeLike "
                   "| DType | None = None) -> None"),
           "`dtype` is that of a raw file's ids, such as `numpy.uint32`. By default they are u16.")
      .def_prop_ro("size", &TokenFile::size)
      .def("read", &TokenFile::read, "first"_a, "count"_a, unlocked, "As a vector of int32.");
  module
      .def("save_safetensors", save_named, "path"_a, "values"_a, "metadata"_a = nb::none(),
           "Saves tensors or arrays by name. If it fails, the previous file stays whole.")
      .def("save_npy", save_one, "path"_a, "values"_a, "Saves a tensor or an array.")
      .def(
          "load_npy", [](const Path& path) { return load_npy(path); }, "path"_a, unlocked,
          "Into an array.")
      .def(
          "load_npy", [](const Path& path, const Worker& worker) { return load_npy(path, worker); },
          "path"_a, "worker"_a, unlocked, "Into a tensor.")
      .def(
          "map_npy", [](const Path& path) { return map_npy(path); }, "path"_a, unlocked,
          "An array whose pages are read as they are used.");
  bind_checkpoints<DataParallel>(module);
  bind_checkpoints<Optimizer>(module);
}

}  // namespace troupe::python
