// An array's values in a file, moved in pieces.
#pragma once

#include <optional>

#include <troupe/worker.hpp>

#include "io/file.hpp"

namespace troupe::detail {

struct StoredArray {
  /// Empty if the sizes overflow.
  std::optional<std::uint64_t> bytes() const;
  HostArray read(const InputFile& file) const;
  Tensor read(const InputFile& file, const Worker& worker) const;

  Shape shape{};
  DType type = DType::f32;
  std::uint64_t offset = 0;
  bool big_endian = false;
  /// The first axis varies fastest.
  bool fortran_order = false;
};

/// In row-major order.
void write_values(OutputFile& file, const HostArray& array);
void write_values(OutputFile& file, const Tensor& tensor);

}  // namespace troupe::detail
