// Reads IDX files, the format of MNIST and its relatives.
#pragma once

#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace example {

struct DataError : std::runtime_error {
  DataError(const std::filesystem::path& file, const std::string& cause)
      : std::runtime_error(file.string() + ": " + cause) {}
};

struct IdxFile {
  std::vector<std::int64_t> sizes;
  /// Unsigned bytes stay as they are. The format's other types become floats.
  std::variant<std::vector<std::uint8_t>, std::vector<float>> values;
};

/// Takes plain and gzipped files. Throws `DataError`.
IdxFile read_idx(const std::filesystem::path& file);

}  // namespace example
