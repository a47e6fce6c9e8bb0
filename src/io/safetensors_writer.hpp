// Writing a safetensors file an array at a time, in any order.
#pragma once

#include <array>
#include <string_view>

#include <troupe/files.hpp>

#include "io/file.hpp"

namespace troupe::detail {

inline constexpr std::size_t max_safetensors_header = std::size_t{16} << 20;
inline constexpr std::string_view metadata_key = "__metadata__";
/// By `DType`.
inline constexpr std::array<std::string_view, 12> safetensors_types{
    "BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2"};

/// The type and the shape of each array, by name.
using ArrayForms = std::map<std::string, std::pair<DType, Shape>>;

template <class Named>
ArrayForms forms_of(const Named& named) {
  ArrayForms forms;
  for (const auto& [name, values] : named) forms[name] = {values.dtype(), values.shape()};
  return forms;
}

/// The file that is there stays until `commit`, which follows a `put` of every array.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::string& path, const ArrayForms& forms, const Metadata& metadata);

  void put(const std::string& name, const HostArray& array);
  void put(const std::string& name, const Tensor& tensor);
  void commit() { file_.commit(); }

 private:
  /// Among the values, which follow the header.
  std::map<std::string, std::uint64_t> offsets_;
  std::string header_;
  OutputFile file_;
};

}  // namespace troupe::detail
