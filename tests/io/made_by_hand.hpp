// The bytes of files, with any header.
#pragma once

#include <cstdint>
#include <string>

namespace troupe::test {

inline std::string safetensors_with(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 1);
}

inline std::string npy_with(const std::string& header, std::size_t data_bytes) {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header +
         std::string(data_bytes, 1);
}

}  // namespace troupe::test
